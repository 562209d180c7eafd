"""What users see of the fits that `by=` gives."""

from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.base.arrays import Array, Floats, as_python
from betahat.base.display import frame
from betahat.base.errors import BetahatError, DataError, require_share, suggestion
from betahat.base.levels import label_text
from betahat.design import Unseen
from betahat.results.augment import augment
from betahat.results.fit import Fit, as_fit, one_fit_needed
from betahat.results.group_names import group_listing, group_names
from betahat.results.grouped import GroupedModel
from betahat.results.wald_tests import ratios_if_asked

if TYPE_CHECKING:
    import polars as pl


class GroupedFit(Fit):
    """A fit for each group of rows.

    ``fits["north"]`` is one group's ordinary fit; with several columns, ``fits["north", 2024]``.
    As with a dict, `len`, `in`, iteration, `keys`, `values` and `items` go over the groups that
    have a fit.

    Examples
    --------
    >>> import betahat as bh
    >>> fits = bh.ols("Sales ~ Price", "example:carseats", by="ShelveLoc")
    >>> {shelf: fit.nobs for shelf, fit in fits.items()}
    {'Bad': 96, 'Good': 85, 'Medium': 219}
    """

    _model: GroupedModel

    @property
    def by(self) -> list[str]:
        """The columns whose values make the groups."""
        return list(self._model.grouping.columns)

    @property
    def failures(self) -> "pl.DataFrame":
        """The groups that could not be fitted, each with its `reason`."""
        return self._typed(self._model.failure_columns())

    @property
    def warnings(self) -> "pl.DataFrame":
        """Each `warning` of each fit, such as of a collinear column or of separation."""
        return self._typed(self._model.warning_columns())

    def tidy(self, level: float = 0.95, *, exponentiate: bool = False) -> "pl.DataFrame":
        """Return every fit's coefficient table, with the group's columns first."""
        require_share("level", level)
        model = self._model
        pattern = model.alone[model.pattern]
        return frame(ratios_if_asked(pattern, model.tidy_columns(level), exponentiate))

    def glance(self) -> "pl.DataFrame":
        """Return a row of statistics for each fit, with the group's columns first."""
        return frame(self._model.glance_columns)

    def predict(self, data: object, *args: Any, **options: Any) -> Array:
        """Predict each row by its group's fit, with the options of that fit's own `predict`.

        A group that failed gets NaN. A new one is an unseen level.
        """
        return self._predictor.predict(data, *args, **options)

    def predict_proba(self, data: object, *, unseen: Unseen = None) -> Floats:
        """Return each row's probability of each of two classes, by its group's fit."""
        return np.asarray(self._predictor.predict_proba(data, unseen=unseen))

    def probability(self, data: object, *, unseen: Unseen = None) -> Floats:
        """Return each row's probability of the positive class, by its group's fit."""
        return np.asarray(self._predictor.probability(data, unseen=unseen))

    def augment(self, data: object, *, unseen: Unseen = None, prefix: str = "") -> Any:
        """Return the data with each row's prediction and any residuals, by its group's fit."""
        return augment(self._model, data, unseen, prefix)

    def predict_interval(self, *args: Any, **options: Any) -> "pl.DataFrame":
        """Refuse, since intervals come from one group's fit."""
        raise one_fit_needed("predict_interval")

    def keys(self) -> list[Any]:
        """List the groups that have a fit."""
        return group_names(self._model.grouping, self._model.fitted)

    def values(self) -> Iterator[Fit]:
        """Yield each group's fit."""
        return map(self._fit, self._model.fitted.tolist())

    def items(self) -> Iterator[tuple[Any, Fit]]:
        """Yield each group that has a fit, with that fit."""
        return zip(self, self.values(), strict=True)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self._model.fitted)

    def __contains__(self, name: object) -> bool:
        group = self._numbers.get(_text(name))
        return group is not None and group not in self._model.failures

    def __getitem__(self, name: Any) -> Fit:  # type: ignore[override]
        model = self._model
        if (group := self._numbers.get(wanted := _text(name))) is None:
            hint = (
                suggestion(wanted[0], (own[0] for own in self._numbers))
                if len(self.by) == 1 == len(wanted)
                else ""
            )
            known = group_listing(model.grouping, range(len(model.grouping)))
            raise DataError(f"There is no group {name!r}.{hint} The groups are {known}.")
        if group in model.failures:
            raise BetahatError(f"The group {name!r} could not be fitted: {model.failures[group]}")
        return self._fit(group)

    def __getattr__(self, name: str) -> Any:
        if name in ("classes", "positive"):
            return getattr(self._predictor, name)
        if (
            not name.startswith("_")
            and name not in self._statistics
            and name in dir(self._fit(self._model.pattern))
        ):
            raise AttributeError(str(one_fit_needed(name)))
        return super().__getattr__(name)

    @property
    def _predictor(self) -> Fit:
        return as_fit(self._model.predictor)

    @cached_property
    def _numbers(self) -> dict[tuple[str, ...], int]:
        grouping = self._model.grouping
        names = group_names(grouping, np.arange(len(grouping)))
        return {_text(name): group for group, name in enumerate(names)}

    def _fit(self, group: int) -> Fit:
        return as_fit(self._model.member(group))

    def _typed(self, columns: dict[str, Any]) -> "pl.DataFrame":
        """Make a frame of groups and messages, whose columns have their types even with no rows."""
        example = self._model.keyed([0], {list(columns)[-1]: [""]})
        return frame(columns).cast(frame(example).schema)


def _text(name: object) -> tuple[str, ...]:
    """Write a group's name so that 2, 2.0 and "2" are one group, as are a date and its text."""
    return tuple(map(_value_text, name if isinstance(name, tuple | list) else [name]))


def _value_text(value: Any) -> str:
    """Write a value as its column was read: a time in UTC, and a duration in days."""
    if isinstance(value, np.datetime64 | np.timedelta64):  # in nanoseconds, `item` gives an integer
        value = value.astype(f"{value.dtype.kind}8[us]")
    value = as_python(value)
    if isinstance(value, datetime) and value.tzinfo:
        value = value.astimezone(UTC).replace(tzinfo=None)
    if isinstance(value, date):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, timedelta):
        value = value / timedelta(days=1)
    return label_text(float(value) if isinstance(value, Decimal) else value)


as_fit.register(GroupedModel, GroupedFit)
