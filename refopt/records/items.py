"""Objects as plain items: dicts, lists, numbers, text and arrays, ready for CBOR."""

import copy
import dataclasses
import functools
from typing import Any, ClassVar, Literal, Self

import numpy as np

from refopt.arrays import Array, dtype_named
from refopt.records.summary import summary
from refopt.validation import conform, conform_fields

Precision = Literal["half", "full", "double"]

LEAVES = frozenset([type(None), bool, int, float, str, np.ndarray])


class RecordError(ValueError):
    """A record cannot be read, or does not fit what it is loaded into."""


class Recordable:
    """A dataclass that becomes an item, a dict of its fields and its "type", and back."""

    TYPES: ClassVar[dict[str, type["Recordable"]]] = {}
    SHOWN_IF_SET: ClassVar[tuple[str, ...]] = ()  # the fields that `repr` leaves out while None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        Recordable.TYPES.setdefault(cls.__name__, cls)
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]  # or `dataclass` writes its own

    def __post_init__(self) -> None:
        conform_fields(self)

    def __repr__(self) -> str:
        kind: Any = type(self)
        unused = {name for name in self.SHOWN_IF_SET if getattr(self, name) is None}
        shown = (f.name for f in dataclasses.fields(kind) if f.repr and f.name not in unused)
        fields = ", ".join(f"{name}={summary(getattr(self, name))}" for name in shown)
        return f"{kind.__qualname__}({fields})"

    def copy(self) -> Self:
        """An equal object that shares no array, dict or list with this one."""
        return copy.deepcopy(self)

    @classmethod
    def moment_orders(cls) -> dict[str, int]:
        """The fields to which a precision applies."""
        return {}

    def recorded_fields(self) -> dict[str, Any]:
        """What a record of this object holds."""
        kind: Any = type(self)
        return {name: getattr(self, name) for name in _field_names(kind)}

    def check_again(self) -> None:
        """Raise if the object has been changed into one that could not be constructed."""
        if not self.__dataclass_params__.frozen:  # type: ignore[attr-defined]
            self.__post_init__()

    @classmethod
    def from_fields(cls, **fields: Any) -> Self:
        """The inverse of `recorded_fields`."""
        return cls(**fields)

    def into_item(self, precision: Precision | None = None) -> dict[str, Any]:
        """See `refopt.into_item`."""
        return into_item(self, precision)

    @classmethod
    def from_item(cls, item: Any) -> Self:
        """See `refopt.from_item`. An item of another type is a RecordError."""
        value = from_item(item)
        if not isinstance(value, cls):
            raise RecordError(f"it holds {type(value).__name__}, not {cls.__name__}")
        return value


@functools.cache
def _field_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def into_item(value: Any, precision: Precision | None = None) -> Any:
    """A state, or dicts and lists of them, as a plain item.

    `precision` converts moments and nothing else: "double" to float64, "full" to float32 and
    "half" to bfloat16, whose range is float32's. By default no bit changes.
    """
    return _item(value, conform("precision", precision, Precision | None), False)


def loadable_item(value: Any, precision: Precision | None = None) -> Any:
    """`into_item`, except that it raises where `from_item` would not bring the value back."""
    return _item(value, conform("precision", precision, Precision | None), True)


def _item(value: Any, precision: Precision | None, strict: bool) -> Any:
    if hasattr(type(value), "recorded"):  # an object of another backend names its counterpart
        value = value.recorded()
    if isinstance(value, Recordable):
        return _object_item(value, precision, strict)
    if isinstance(value, dict):
        item = _entries(value, precision, strict)
        if strict and isinstance(value.get("type"), str):
            _check_is_an_object(item)
        return item
    if isinstance(value, (list, tuple)):
        return [v if type(v) in LEAVES else _item(v, precision, strict) for v in value]
    return value


def _check_is_an_object(item: dict[str, Any]) -> None:
    try:
        from_item(item)
    except RecordError as error:
        raise RecordError(
            f'a dict with the text {item["type"]!r:.60} under "type" would be read as an object '
            f"({error}): give the key another name"
        ) from None


def _entries(entries: dict[str, Any], precision: Precision | None, strict: bool) -> dict[str, Any]:
    return {k: v if type(v) in LEAVES else _item(v, precision, strict) for k, v in entries.items()}


def _object_item(value: Recordable, precision: Precision | None, strict: bool) -> dict[str, Any]:
    if strict:
        value.check_again()
    kind, fields = type(value), value.recorded_fields()
    if precision:
        for name, order in value.moment_orders().items():
            if isinstance(fields[name], np.ndarray):
                fields[name] = _with_precision(fields[name], order, precision)
    item = {"type": kind.__name__} | _entries(fields, precision, strict)
    if strict and (Recordable.TYPES[kind.__name__] is not kind or "type" in fields):
        from_item(item)  # another class will read it
    return item


def from_item(item: Any) -> Any:
    """The object that `into_item` made this item from. Raises RecordError if there is none."""
    if isinstance(item, list):
        return [entry if type(entry) in LEAVES else from_item(entry) for entry in item]
    if not isinstance(item, dict):
        return item
    fields = {k: entry if type(entry) in LEAVES else from_item(entry) for k, entry in item.items()}
    # A parameter may be called "type", but its value is never text.
    if not isinstance(fields.get("type"), str):
        return fields
    name = fields.pop("type")
    if name not in Recordable.TYPES:
        raise RecordError(
            f"unknown type {name!r:.60}. If it is of a rule of your own, import that rule first"
        )
    try:
        return Recordable.TYPES[name].from_fields(**fields)
    except (TypeError, ValueError, OverflowError) as error:
        raise RecordError(f"not a valid {name}: {error}") from None


def _with_precision(moment: Array, order: int, precision: Precision) -> Array:
    """Narrowing rounds second moments up and first moments toward zero.

    A resumed step is then never longer than it would have been, and a variance s − a² never
    shrinks. No finite value becomes infinite, and no second moment becomes zero.
    """
    import ml_dtypes  # here, for the reason given in `dtype_named`

    dtype = dtype_named({"half": "bfloat16", "full": "float32", "double": "float64"}[precision])
    if dtype.itemsize >= moment.itemsize:
        return moment.astype(dtype)
    limits = ml_dtypes.finfo(dtype)
    # Subnormal numbers count as zero on a GPU.
    smallest = np.where((order == 2) & (moment != 0), float(limits.smallest_normal), 0)
    magnitude = np.clip(abs(moment), smallest, float(limits.max))
    nearest = np.asarray(magnitude).astype(dtype)
    bits = nearest.view(f"u{dtype.itemsize}")
    bits = bits + (nearest < magnitude) if order == 2 else bits - (nearest > magnitude)
    rounded = np.copysign(np.asarray(bits).view(dtype).astype(float), moment)
    return np.where(np.isfinite(moment), rounded, moment).astype(dtype)
