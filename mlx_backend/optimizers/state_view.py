"""Dicts, lists and arrays that show an optimizer's state, and pass every change on to it.

`mx.eval` and `mx.compile` read a dict's real entries, while Python code goes through its methods.
So each of these dicts has one real entry, which holds the optimizer's packed arrays, and its
methods show the tree that `mlx.optimizers` would have.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, MutableMapping, MutableSequence
from typing import TYPE_CHECKING, Any, Self

import mlx.core as mx

import refopt
from refopt.records.items import Precision
from refopt.records.summary import summary

if TYPE_CHECKING:
    from mlx_backend.optimizers.source import Source

PACKED = "packed"
SET_ASIDE = "set aside"

# Their methods reach the real entries.
_real: Any = dict
_real_list: Any = list


class StateDict(MutableMapping[Any, Any], dict[Any, Any]):  # type: ignore[metaclass, misc]
    """A branch of an optimizer's state. A copy of it is a plain dict."""

    def __init__(self, source: "Source", path: str) -> None:
        _real.__init__(self, {PACKED: source.packed})
        self.source, self.path = source, path
        self._kept: dict[Any, Any] | None = None

    @property
    def is_live(self) -> bool:
        """Whether it shows the optimizer's state, and has not been set aside."""
        return self._kept is None

    def set_aside(self, kept: dict[Any, Any] | None = None) -> Iterable[Any]:
        """Keep the present values from now on, or stand for another dict. Returns the values."""
        self._kept = self.entries() if kept is None else kept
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

    def entries(self) -> dict[Any, Any]:
        """A plain dict of its branches and arrays, which still show the optimizer's state."""
        return self.source.contents(self.path) if self._kept is None else dict(self._kept)

    def copy(self) -> dict[Any, Any]:
        """A plain tree that no step or edit of the optimizer reaches, and that reaches none."""
        return copy.deepcopy(self.entries())

    def recorded(self) -> Any:
        """A copy as the reference's state: an `OptimizerState`, or one parameter's `State`."""
        return self._live_source().recorded(self.path)

    def into_item(self, precision: Precision | None = None) -> Any:
        """The item of the reference's state. See `refopt.into_item`."""
        return refopt.into_item(self, precision)

    def from_item(self, item: Any) -> Self:
        """Take the values of an item, in place. If it does not fit, RecordError, and no change."""
        self._live_source().adopt(self.path, refopt.from_item(item))
        return self

    def _live_source(self) -> "Source":
        if not self.is_live:
            raise refopt.RecordError(
                "this state was set aside by an assignment. Read `optimizer.state` anew"
            )
        return self.source

    def _change(self, given: dict[Any, Any], removed: list[Any]) -> None:
        if self._kept is None:
            self.source.change(self.path, given, removed)
        else:
            self._kept.update(given)
            for key in removed:
                del self._kept[key]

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
        return self.entries().items()

    def values(self) -> Any:
        return self.entries().values()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.entries())

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self.entries())

    def __len__(self) -> int:
        return len(self.entries())

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __or__(self, other: Any) -> Any:
        return self.entries() | dict(other)

    def __ror__(self, other: Any) -> Any:
        return dict(other) | self.entries()

    def __ior__(self, other: Any) -> Any:
        self.update(other)
        return self

    def __repr__(self) -> str:
        return summary(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (self.entries(),)


class StateList(MutableSequence[Any], list[Any]):  # type: ignore[metaclass, misc]
    """A branch that is a list. `tree_map` calls its class, and must get a plain list."""

    source: "Source"
    path: str
    _kept: list[Any] | None

    def __new__(cls, *args: Any) -> Any:
        return list(*args)

    @classmethod
    def of(cls, source: "Source", path: str) -> "StateList":
        """The list at this path."""
        node = _real_list.__new__(cls)
        _real_list.append(node, source.packed)
        node.source, node.path, node._kept = source, path, None
        return node

    @property
    def is_live(self) -> bool:
        """Whether it shows the optimizer's state, and has not been set aside."""
        return self._kept is None

    def set_aside(self) -> Iterable[Any]:
        """Keep the present branches from now on, and return them."""
        self._kept = self.entries()
        return self._kept

    def put_back(self) -> None:
        """Show the optimizer's state again."""
        self._kept = None

    def entries(self) -> list[Any]:
        """A plain list of its branches, which still show the optimizer's state."""
        return list(self.source.contents(self.path).values() if self._kept is None else self._kept)

    def copy(self) -> list[Any]:
        """See `StateDict.copy`."""
        return copy.deepcopy(self.entries())

    def _edit(self, method: Callable[..., None], *args: Any) -> None:
        if self._kept is not None:
            method(self._kept, *args)
            return
        old = self.entries()
        method(new := list(old), *args)
        given = {i: child for i, child in enumerate(new) if i >= len(old) or child is not old[i]}
        self.source.change(self.path, given, list(range(len(new), len(old))))

    def __getitem__(self, place: Any) -> Any:
        if self._kept is None and not isinstance(place, slice):
            return self.source.value(self.path, range(len(self))[place])
        return self.entries()[place]

    def __setitem__(self, place: Any, value: Any) -> None:
        if self._kept is None and not isinstance(place, slice):
            self.source.change(self.path, {range(len(self))[place]: value}, [])
        else:
            self._edit(list.__setitem__, place, value)

    def __delitem__(self, place: Any) -> None:
        self._edit(list.__delitem__, place)

    def insert(self, place: Any, value: Any) -> None:
        self._edit(list.insert, place, value)

    def __len__(self) -> int:
        return self.source.length(self.path) if self._kept is None else len(self._kept)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.entries())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list) and self.entries() == list(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __add__(self, other: Any) -> Any:
        return [*self, *other]

    def __radd__(self, other: Any) -> Any:
        return [*other, *self]

    def __repr__(self) -> str:
        return summary(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (self.entries(),)


class StateArray(mx.array):
    """An array of the state. An edit in place, such as `m[3] = 0`, reaches the optimizer."""

    on_edit: Callable[[Any], None]
    origin: Any = None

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
