"""The state behind the dicts and lists of `mlx_backend.optimizers.state_view`."""

import abc
import weakref
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

from mlx_backend.optimizers.state_view import SET_ASIDE, StateDict, StateList
from refopt import RecordError
from refopt.trees import BRANCHES, child_path, children


class Source(abc.ABC):
    """The state behind a view. Its branches have paths, and the root's is "".

    In MLX, a branch that is replaced or removed keeps its values, and can be put back later. To
    do the same, a source knows which branches are still held, and sets those aside first.
    """

    def __init__(self) -> None:
        self._held: MutableMapping[str, Any] = weakref.WeakValueDictionary()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_held"}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, _held=weakref.WeakValueDictionary())

    @property
    @abc.abstractmethod
    def packed(self) -> Any:
        """The tree of all arrays, which is only ever changed in place."""

    @abc.abstractmethod
    def contents(self, path: str) -> dict[Any, Any]:
        """What a branch has, by key."""

    @abc.abstractmethod
    def is_list(self, path: str) -> bool:
        """Whether a branch is a list."""

    @abc.abstractmethod
    def paths_below(self, path: str) -> Iterable[str]:
        """The path and those of all branches below it."""

    @abc.abstractmethod
    def write(self, path: str, given: dict[Any, Any], removed: list[Any]) -> None:
        """Change some keys of a branch, all or nothing."""

    @abc.abstractmethod
    def recorded(self, path: str) -> Any:
        """A copy of a branch, as the reference's state."""

    @abc.abstractmethod
    def adopt(self, path: str, recorded: Any) -> None:
        """The inverse of `recorded`, all or nothing."""

    def replace(self, given: dict[Any, Any]) -> None:
        """Change the whole state, all or nothing."""
        self.write("", given, [key for key in self.contents("") if key not in given])

    def child(self, path: str, key: Any) -> str:
        """The path of a branch's child."""
        return child_path(path, key)

    def length(self, path: str) -> int:
        """How many places a branch that is a list has."""
        return len(self.contents(path))

    def value(self, path: str, key: Any) -> Any:
        """What a branch has under one key."""
        return self.contents(path)[key]

    def branch(self, path: str) -> Any:
        """The dict or list that shows a branch."""
        node = self._held.get(path)
        if node is None or self.is_list(path) != isinstance(node, list):
            node = (StateList.of if self.is_list(path) else StateDict)(self, path)
            self._held[path] = node
        return node

    def snapshot(self) -> Callable[[], None]:
        """A call that lets the branches which are held now be live again."""
        nodes = list(self._held.values())
        return lambda: self._put_back_each(nodes)

    def change(self, path: str, given: dict[Any, Any], removed: list[Any]) -> None:
        """`write`, after setting aside the branches that it replaces."""
        paths = [p for key in (*given, *removed) for p in self.paths_below(self.child(path, key))]
        self._setting_aside(paths, lambda: self.write(path, given, removed))
        self._put_back(given, path)

    def assign(self, state: Any) -> None:
        """`replace`, after setting aside all branches. None or an empty list is an empty state."""
        if not isinstance(state, Mapping) and state not in (None, [], ()):
            raise TypeError(f"an optimizer's state is a dict, got {type(state).__name__}")
        given = dict(state or {})
        if SET_ASIDE in given:
            raise RecordError(
                "this state was set aside by an assignment. Assign it to the optimizer, and then "
                "pass `optimizer.state` to the compiled function"
            )
        self._setting_aside(list(self._held), lambda: self.replace(given))
        self._put_back(state, "")

    def _setting_aside(self, paths: list[str], write: Callable[[], None]) -> None:
        nodes = [node for path in paths if (node := self._held.get(path)) is not None]
        try:
            for node in nodes:
                self._set_aside(node)
            write()
        except BaseException:
            self._put_back_each(nodes)
            raise

    def _put_back_each(self, nodes: list[Any]) -> None:
        for node in nodes:
            self._put_back(node, node.path)

    def _set_aside(self, node: Any) -> None:
        if self._owns(node) and node.is_live:
            for child in node.set_aside():
                self._set_aside(child)
            self._held.pop(node.path, None)

    def _put_back(self, tree: Any, path: str) -> None:
        """Let the branches in this tree, where it has them in their old places, be live again."""
        is_own = self._owns(tree)
        if is_own and tree.is_live:
            return
        for key, child in list(children(tree)) if isinstance(tree, BRANCHES) else ():
            self._put_back(child, self.child(path, key))
        if is_own and tree.path == path:
            tree.put_back()
            self._held[path] = tree

    def _owns(self, node: Any) -> bool:
        return isinstance(node, StateDict | StateList) and node.source is self
