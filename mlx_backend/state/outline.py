"""How the parameters are nested, so that their states can be shown in a tree of the same form."""

from collections.abc import Iterator
from typing import Any

from refopt.trees import BRANCHES, Tree, child_path, children


class Outline:
    """The dicts and lists of the parameters' tree, by path. A parameter is a dict without keys.

    Attributes:
        children: For each path, the paths below it by key.
        seen: The paths that were in a real tree. The nesting of any other is a guess.
    """

    def __init__(self) -> None:
        self.children: dict[str, dict[Any, str]] = {"": {}}
        self.seen: set[str] = set()
        self._lists: set[str] = set()
        self._parents: dict[str, tuple[str, Any]] = {}

    def is_list(self, path: str) -> bool:
        """Whether the branch is a list. The root never is, since it also holds the counters."""
        return bool(path) and path in self._lists

    def add_tree(self, tree: Tree, path: str = "") -> None:
        """Take in the form of a tree of parameters or gradients."""
        self.seen.add(path)
        if isinstance(tree, BRANCHES):
            is_dict = isinstance(tree, dict)
            (self._lists.discard if is_dict else self._lists.add)(path)
            for key, child in children(tree):
                self.add_tree(child, self._add(path, key))

    def add_path(self, path: str) -> None:
        """Take in a path alone. As in `tree_unflatten`, a number is taken for a place in a list."""
        if path in self.children:
            return
        parent, _, key = path.rpartition(".")
        self.add_path(parent)
        is_number = key.isdecimal() and str(int(key)) == key
        if is_number and parent and (parent in self._lists or not self.children[parent]):
            self._lists.add(parent)
            self._add(parent, int(key))
        else:
            self._lists.discard(parent)
            self._add(parent, key)

    def _add(self, parent: str, key: Any) -> str:
        path = child_path(parent, key)
        if self._parents.get(path) != (parent, key):
            self._unlink(path)
            self._parents[path], self.children[parent][key] = (parent, key), path
            self.children.setdefault(path, {})
        return path

    def _unlink(self, path: str) -> None:
        if path in self._parents:
            parent, key = self._parents.pop(path)
            del self.children[parent][key]

    def below(self, path: str) -> Iterator[str]:
        """The path, if it is known, and all paths below it."""
        if path in self.children:
            yield path
            for child in self.children[path].values():
                yield from self.below(child)

    def remove(self, path: str) -> None:
        """Forget a branch other than the root."""
        for own in reversed(list(self.below(path))):
            self._unlink(own)
            self._lists.discard(own)
            del self.children[own]
