"""Which adjusted means to compare two at a time."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from betahat.base.arrays import Bools, Ints
from betahat.base.errors import BetahatError, listing, quoted
from betahat.base.levels import Label, find_label
from betahat.inference.effects.average_predictions import with_groups
from betahat.inference.effects.contrast_weights import (
    Combinations,
    pair_names,
    pair_weights,
    require_few_contrasts,
    row_names,
)


class MeanLabels(NamedTuple):
    """The columns that say what each mean is of. Cells vary fastest, then groups, then classes."""

    factors: dict[str, list[Label]]
    by: dict[str, list[Label]]
    classes: dict[str, list[Label]]  # a column "class", or none
    # The number of means in each group and class. Groups differ in it where a factor is nested.
    sizes: list[int]


def pairs_of(labels: MeanLabels, control: Label | Sequence[Label] | None) -> Combinations:
    """Pair the cells of each group and class; see `Means.pairs`."""
    families = _pairs(labels, control)
    pairs, groups = np.hstack(families), with_groups(labels.by, labels.classes)
    return Combinations(
        pair_weights(pairs, sum(labels.sizes)),
        pair_names(pairs, row_names(list(labels.factors.values()))),
        {name: [own[place] for place in pairs[0].tolist()] for name, own in groups.items()},
        [own.shape[1] for own in families],
    )


def _pairs(labels: MeanLabels, control: Label | Sequence[Label] | None) -> list[Ints]:
    """Return the pairs of each group and class, as (2, pairs) places among the means."""
    sizes, starts = labels.sizes, np.cumsum([0, *labels.sizes[:-1]])
    if max(sizes) < 2:
        raise BetahatError(
            "There is only one mean to compare. Name a factor, or give a number several values "
            "with at=."
        )
    if control is None:
        count = sum(n * (n - 1) // 2 for n in sizes)
        require_few_contrasts(count, "pairs", "Give a control, or choose levels with at=.")
        pairs = [np.array(np.triu_indices(size, 1)) for size in sizes]
    else:
        marks = np.split(_is_control(labels.factors, control), starts[1:])
        pairs = [np.array(np.meshgrid(*map(np.flatnonzero, (~x, x)))).reshape(2, -1) for x in marks]
        if not any(own.size for own in pairs):
            raise BetahatError(
                f"No group has both the control {quoted(control)} and another mean. Choose another."
            )
    return [start + own for start, own in zip(starts, pairs, strict=True)]


def _is_control(factors: Mapping[str, list[Label]], control: Label | Sequence[Label]) -> Bools:
    """Mark the means at the levels that a user named, or refuse."""
    wanted: list[Any] = list(control) if isinstance(control, list | tuple) else [control]
    if len(wanted) != len(factors):
        raise BetahatError(f"control needs one level for each of {listing(factors)}.")
    marks = []
    for label, column in zip(wanted, factors.values(), strict=True):
        levels = list(dict.fromkeys(column))
        level = levels[find_label(label, levels, "control")]
        marks.append([each == level for each in column])
    return np.asarray(np.all(marks, axis=0))
