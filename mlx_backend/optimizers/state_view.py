"""Dicts, lists and arrays that show an optimizer's state, and pass every change on to it.

`mx.eval` and `mx.compile` read a dict's real entries, while Python code goes through its methods.
So each of these dicts has one real entry, which holds the optimizer's packed arrays, and its
methods show the tree that `mlx.optimizers` would have.
"""

import abc
import copy
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Self

import mlx.core as mx

from refopt import RecordError
from refopt.trees import child_path

PACKED = "packed"
SET_ASIDE = "set aside"

_real: Any = dict  # its methods reach the real entries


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

    def replace(self, given: dict[Any, Any]) -> None:
        """Change the whole state, all or nothing."""
        self.write("", given, [key for key in self.contents("") if key not in given])

    def child(self, path: str, key: Any) -> str:
        """The path of a branch's child."""
        return child_path(path, key)

    def value(self, path: str, key: Any) -> Any:
        """What a branch has under one key."""
        return self.contents(path)[key]

    def branch(self, path: str) -> Any:
        """The dict or list that shows a branch."""
        node = self._held.get(path)
        if node is None or self.is_list(path) != isinstance(node, list):
            node = self._held[path] = (StateList.of if self.is_list(path) else StateDict)(
                self, path
            )
        if isinstance(node, StateList):
            node.refresh()
        return node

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
            for node in nodes:
                self._put_back(node, node.path)
            raise

    def _set_aside(self, node: Any) -> None:
        if self._owns(node) and node.is_live:
            for child in node.set_aside():
                self._set_aside(child)
            self._held.pop(node.path, None)

    def _put_back(self, tree: Any, path: str) -> None:
        """Let the branches in this tree, where it has them in their old places, be live again."""
        is_own = self._owns(tree)
        if isinstance(tree, dict | list | tuple) and not (is_own and tree.is_live):  # type: ignore[union-attr]
            node: Any = tree
            for key, child in list(tree.items() if isinstance(tree, dict) else enumerate(tree)):
                self._put_back(child, self.child(path, key))
            if is_own and node.path == path:
                node.put_back()
                self._held[path] = node

    def _owns(self, node: Any) -> bool:
        return isinstance(node, StateDict | StateList) and node.source is self


class StateDict(MutableMapping[Any, Any], dict[Any, Any]):  # type: ignore[metaclass, misc]
    """A branch of an optimizer's state. A copy of it is a plain dict."""

    def __init__(self, source: Source, path: str) -> None:
        _real.__init__(self, {PACKED: source.packed})
        self.source, self.path = source, path
        self._kept: dict[Any, Any] | None = None

    @property
    def is_live(self) -> bool:
        """Whether it shows the optimizer's state, and has not been set aside."""
        return self._kept is None

    def set_aside(self) -> Iterable[Any]:
        """Keep the present values from now on, and return them."""
        self._kept = self.copy()
        _real.__setitem__(self, SET_ASIDE, True)  # a step that was compiled still needs PACKED
        return self._kept.values()

    def put_back(self) -> None:
        """Show the optimizer's state again."""
        self._kept = None
        self.give_to_mlx(self.source.packed)

    def give_to_mlx(self, packed: Any) -> None:
        """Make this what `mx.eval` and `mx.compile` find here."""
        _real.pop(self, SET_ASIDE, None)
        _real.__setitem__(self, PACKED, packed)

    def copy(self) -> dict[Any, Any]:
        return self.source.contents(self.path) if self._kept is None else dict(self._kept)

    def _change(self, given: dict[Any, Any], removed: list[Any]) -> None:
        if self._kept is None:
            self.source.change(self.path, given, removed)
        else:
            self._kept = {k: v for k, v in (self._kept | given).items() if k not in removed}

    def __getitem__(self, key: Any) -> Any:
        return self.source.value(self.path, key) if self._kept is None else self._kept[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._change({key: value}, [])

    def __delitem__(self, key: Any) -> None:
        self[key]
        self._change({}, [key])

    def update(self, *args: Any, **kwargs: Any) -> None:
        self._change(dict(*args, **kwargs), [])

    def clear(self) -> None:
        self._change({}, list(self))

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.copy())

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self.copy())

    def __len__(self) -> int:
        return len(self.copy())

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __or__(self, other: Any) -> Any:
        return self.copy() | dict(other)

    def __ror__(self, other: Any) -> Any:
        return dict(other) | self.copy()

    def __ior__(self, other: Any) -> Any:
        self.update(other)
        return self

    def __repr__(self) -> str:
        return repr(self.copy())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (self.copy(),)


def _passing_on(name: str) -> Callable[..., Any]:
    def edit(self: "StateList", *args: Any) -> Any:
        if not self.is_live:
            return getattr(list, name)(self, *args)
        old, new = list(self), list(self)
        result = getattr(new, name)(*args)
        given = {i: child for i, child in enumerate(new) if i >= len(old) or child is not old[i]}
        self.source.change(self.path, given, list(range(len(new), len(old))))
        self.refresh()
        return self if result is new else result

    return edit


class StateList(list[Any]):
    """A branch that is a list. `tree_map` calls its class, and must get a plain list."""

    source: Source
    path: str
    is_live: bool

    def __new__(cls, *args: Any) -> Any:
        return list(*args)

    @classmethod
    def of(cls, source: Source, path: str) -> "StateList":
        """The list at this path. It is empty until `refresh`."""
        node = list.__new__(cls)
        node.source, node.path, node.is_live = source, path, True
        return node

    def refresh(self) -> None:
        """Take in the branches that the state has now."""
        list.__setitem__(self, slice(None), self.source.contents(self.path).values())

    def set_aside(self) -> Iterable[Any]:
        """Pass no more changes on, and return the branches."""
        self.is_live = False
        return self

    def put_back(self) -> None:
        """Pass changes on again."""
        self.is_live = True

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (list(self),)


for _name in "__setitem__ __delitem__ __iadd__ append extend insert pop clear reverse".split():  # noqa: SIM905
    setattr(StateList, _name, _passing_on(_name))


class StateArray(mx.array):
    """An array of the state. An edit in place, such as `m[3] = 0`, reaches the optimizer."""

    on_edit: Callable[[mx.array], None]

    @classmethod
    def of(cls, array: mx.array, on_edit: Callable[[mx.array], None]) -> Self:
        """The same array. The constructor would copy its memory, where an assignment shares it."""
        shown = cls(mx.zeros_like(array))
        mx.array.__setitem__(shown, ..., array)
        shown.on_edit = on_edit
        return shown

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy, (self.astype(self.dtype),)


def _reporting(name: str) -> Callable[..., Any]:
    def edit(self: StateArray, *args: Any) -> Any:
        result = getattr(mx.array, name)(self, *args)
        self.on_edit(self)
        return result

    return edit


for _name in "setitem iadd isub imul itruediv ifloordiv imod ipow imatmul".split():  # noqa: SIM905
    setattr(StateArray, f"__{_name}__", _reporting(f"__{_name}__"))
