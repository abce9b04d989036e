"""Groups of parameters: as they are given to an optimizer, and as it then shows them."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import refopt
from mlx_backend.manifolds import spec_of
from mlx_backend.optimizers.hyperparameters import Hyperparameters, Number
from mlx_backend.optimizers.settings import Key, kind_in, with_plain_zeros
from refopt.groups import Predicate

Setter = Callable[[int, str, Any], None]


class Group(refopt.Group):
    """The parameters that `match` picks, and what is different for them. See `refopt.Group`.

    Each number may also be an array or a schedule. To change a setting later, assign it to the
    optimizer's own copy, as in `optimizer.groups[0].weight_decay = 0.1`.
    """

    def __init__(
        self,
        match: str | Sequence[str] | Predicate,
        rule: type | str | None = None,
        *,
        lr_scale: Number = 1.0,
        **settings: Any,
    ) -> None:
        is_plain = isinstance(lr_scale, int | float)
        settings = {name: spec_of(value) for name, value in settings.items()}
        super().__init__(match, rule, lr_scale=lr_scale if is_plain else 1, **settings)  # type: ignore[arg-type]
        if not is_plain:
            vars(self)["lr_scale"] = lr_scale  # the optimizer checks it

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"an optimizer copies its groups: set optimizer.groups[i].{name}")


class GroupSettings:
    """One of an optimizer's groups. Its rule's settings and `lr_scale` can be read and set.

    A setting that the group does not have itself reads as the optimizer's.
    """

    _hyperparameters: Hyperparameters
    _number: int

    def __init__(self, hyperparameters: Hyperparameters, number: int, set: Setter) -> None:
        vars(self).update(_hyperparameters=hyperparameters, _number=number, _set=set)

    @property
    def settings(self) -> Mapping[str, Any]:
        """The hyperparameters that the group has itself, as they were given."""
        own, schedules = self._group.settings, self._hyperparameters.schedules
        given = {}
        for name in own:
            value = getattr(self, name)
            entries = value if isinstance(value, tuple) else (value,)
            found = [schedules.get(Key(self._number, name, i), v) for i, v in enumerate(entries)]
            given[name] = tuple(found) if isinstance(value, tuple) else found[0]
        return MappingProxyType(given)

    @property
    def _group(self) -> refopt.Group:
        return self._hyperparameters.store.settings.groups[self._number]

    def _is_setting(self, name: str) -> bool:
        kind = kind_in(self._hyperparameters.store.settings, self._number)
        return name == "lr_scale" or name in kind.__dataclass_fields__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self._is_setting(name):
            return self._hyperparameters.get(self._number, name)
        return getattr(self._group, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not self._is_setting(name):
            raise AttributeError(f"the group has no setting {name!r} that can be changed")
        self._set(self._number, name, value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GroupSettings | refopt.Group) and all(
            getattr(self, name) == getattr(other, name) for name in refopt.Group.__annotations__
        )

    def __repr__(self) -> str:
        return repr(with_plain_zeros(self._hyperparameters.store.settings).groups[self._number])
