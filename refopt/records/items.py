"""Objects as plain items: dicts, lists, numbers, text and arrays, ready for CBOR."""

import dataclasses
from typing import Any, ClassVar, Literal, Self

import numpy as np

from refopt.arrays import Array, dtype_named
from refopt.validation import conform, conform_fields

Precision = Literal["half", "full", "double"]


class RecordError(ValueError):
    """A record cannot be read, or does not fit what it is loaded into."""


class Recordable:
    """A dataclass that becomes an item, a dict of its fields and its "type", and back."""

    TYPES: ClassVar[dict[str, type["Recordable"]]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        Recordable.TYPES.setdefault(cls.__name__, cls)

    def __post_init__(self) -> None:
        conform_fields(self)

    @classmethod
    def moment_orders(cls) -> dict[str, int]:
        """The fields to which a precision applies."""
        return {}

    def recorded_fields(self) -> dict[str, Any]:
        """What a record of this object holds."""
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return {field.name: getattr(self, field.name) for field in fields}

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


def into_item(value: Any, precision: Precision | None = None) -> Any:
    """A state, or dicts and lists of them, as a plain item.

    `precision` converts moments and nothing else: "double" to float64, "full" to float32 and
    "half" to bfloat16, whose range is float32's. By default no bit changes.
    """
    if precision is not None:
        conform("precision", precision, Precision)
    if hasattr(type(value), "recorded"):  # an object of another backend names its counterpart
        value = value.recorded()
    if isinstance(value, Recordable):
        fields = value.recorded_fields()
        for name, order in value.moment_orders().items():
            if precision and isinstance(fields[name], np.ndarray):
                fields[name] = _with_precision(fields[name], order, precision)
        return {"type": type(value).__name__} | into_item(fields, precision)
    if isinstance(value, dict):
        return {key: into_item(entry, precision) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [into_item(entry, precision) for entry in value]
    return value


def from_item(item: Any) -> Any:
    """The object that `into_item` made this item from. Raises RecordError if there is none."""
    if isinstance(item, list):
        return [from_item(entry) for entry in item]
    if not isinstance(item, dict):
        return item
    fields = {key: from_item(entry) for key, entry in item.items()}
    # A parameter may be called "type", but its value is never text.
    if not isinstance(fields.get("type"), str):
        return fields
    name = fields.pop("type")
    if name not in Recordable.TYPES:
        raise RecordError(f"unknown type {name!r:.60}")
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
