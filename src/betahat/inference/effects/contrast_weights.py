"""Read the weights of contrasts, and lay them over the groups of a table of estimates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from betahat.base import limits
from betahat.base.arrays import Floats, Ints
from betahat.base.errors import BetahatError, LimitError, counted, listing, require_choice
from betahat.base.levels import Label, find_label, label_text
from betahat.design.variables import polynomial_contrasts, require_ordered
from betahat.families.links import LOG, LOGIT
from betahat.inference.effects.average_predictions import names_in

Weights: TypeAlias = str | Mapping[str, Sequence[float] | Floats | Mapping[Any, float]]

RATIO_LINKS = (LOG, LOGIT)  # on whose scales a difference is the log of a ratio
_DEGREES = ("linear", "quadratic", "cubic", "quartic", "degree 5", "degree 6")


class Name(NamedTuple):
    """What a contrast is called as a difference, and as a ratio."""

    difference: str
    ratio: str

    @classmethod
    def of(cls, text: str) -> "Name":
        """Give it one name on either scale."""
        return cls(text, text)

    @classmethod
    def joined(cls, parts: Sequence["Name"], difference: str, ratio: str) -> "Name":
        """Put a sign between some names. Those that have a sign of their own get brackets."""
        if len(parts) > 1 and difference != ratio:
            parts = [x if x[0] == x[1] else cls(f"({x[0]})", f"({x[1]})") for x in parts]
        return cls(difference.join(x[0] for x in parts), ratio.join(x[1] for x in parts))


@dataclass(frozen=True, eq=False)
class Combinations:
    """Weighted sums of the rows of a table, group after group."""

    weights: Any  # a sparse array of (sums, rows)
    names: list[Name]
    groups: Mapping[str, list[Any]]  # the columns that say which group each is in
    sizes: list[int]  # the number of sums in each group
    facts: tuple[tuple[str, str], ...] = ()
    within: tuple[str, ...] = ()  # columns of groups that have become part of the names

    def with_one_name(self, column: str) -> "Combinations":
        """Move a column of earlier contrasts from the groups to the front of the names."""
        if column not in self.groups:
            return self
        both = zip(row_names([self.groups[column]]), self.names, strict=True)
        names = [Name.joined(parts, "; ", "; ") for parts in both]
        groups = {name: own for name, own in self.groups.items() if name != column}
        return replace(self, names=names, groups=groups, within=(f"earlier {column}",))


def pair_weights(pairs: Ints, n_rows: int) -> Any:
    """Return the weights that subtract the second of (2, pairs) places from the first."""
    from scipy.sparse import eye_array

    rows = eye_array(n_rows, format="csr")
    return rows[pairs[0]] - rows[pairs[1]]


def pair_names(pairs: Ints, names: Sequence[Name]) -> list[Name]:
    """Name the differences of (2, pairs) places."""
    return [Name.joined((names[a], names[b]), " - ", " / ") for a, b in pairs.T.tolist()]


def row_names(columns: Sequence[Sequence[Any]]) -> list[Name]:
    """Name each row by its labels in some columns."""
    named = ([x if isinstance(x, Name) else Name.of(label_text(x)) for x in own] for own in columns)
    return [Name.joined(row, " ", " ") for row in zip(*named, strict=True)]


def require_few_contrasts(count: int, noun: str, way_out: str) -> None:
    """Refuse more comparisons than one result may hold."""
    if count > limits.PAIRS:
        raise LimitError(
            f"That makes {count:,} {noun}, past the limit of {limits.PAIRS:,}. {way_out}"
        )


def read_weights(
    weights: Weights,
    labels: Mapping[str, Sequence[Any]],
    across: str | Sequence[str] | None,
    default: Sequence[str],
) -> Combinations:
    """Apply weights across some columns of `labels`, within each group that the others make."""
    from scipy import sparse

    given = _checked(weights)
    n_rows = len(next(iter(labels.values()), [None]))
    chosen = list(default) if across is None else names_in("across", across)
    for name in chosen:
        require_choice("across", name, labels)
    members = _groups(labels, chosen, n_rows)
    lengths = {len(own) for own in given.values() if not isinstance(own, Mapping)}
    if across is None and lengths == {n_rows} and len(members) > 1:
        chosen, members = list(labels), [list(range(n_rows))]
    if max(map(len, members)) < 2:
        raise BetahatError(
            "There is only one estimate to compare. Name a factor, give a number several values "
            "with at=, or name another column with across=."
        )
    counts = (len(given) or (_n_pairs(own) if weights == "pairwise" else 1) for own in members)
    require_few_contrasts(sum(counts), "contrasts", "Compare fewer levels or groups.")
    levels, blocks, names = row_names([labels[name] for name in chosen]), [], []
    facts = [("Across", " and ".join(chosen))]
    for rows in members:
        own = [levels[row] for row in rows]
        if weights == "pairwise":
            pairs = np.array(np.triu_indices(len(rows), 1))
            block, called = pair_weights(pairs, len(rows)), pair_names(pairs, own)
        elif weights == "poly":
            block = _trends({name: [labels[name][row] for row in rows] for name in chosen})
            called = list(map(Name.of, _DEGREES[: len(block)]))
        else:
            values = [labels[chosen[0]][row] for row in rows] if len(chosen) == 1 else own
            block = np.array([_row(name, x, values, n_rows) for name, x in given.items()])
            called = list(map(Name.of, given))
        blocks.append(sparse.csr_array(block))
        names += called
    if weights == "poly":
        order = dict.fromkeys(levels[row].difference for rows in members for row in rows)
        facts = [("Across", f"{facts[0][1]}, in equal steps: {listing(order)}")]
    sizes = [block.shape[0] for block in blocks]
    firsts = np.repeat([rows[0] for rows in members], sizes).tolist()
    return Combinations(
        sparse.block_diag(blocks, format="csc")[:, np.argsort(np.concatenate(members))].tocsr(),
        names,
        {name: [own[row] for row in firsts] for name, own in labels.items() if name not in chosen},
        [size for size in sizes if size],
        tuple(facts),
    )


def _n_pairs(rows: Sequence[int]) -> int:
    return len(rows) * (len(rows) - 1) // 2


def _checked(weights: Weights) -> Mapping[str, Any]:
    """Return a user's own weights by name; none for a family's name."""
    if isinstance(weights, str):
        require_choice("weights", weights, ("poly", "pairwise"))
        return {}
    if not isinstance(weights, Mapping) or not weights or not all(type(x) is str for x in weights):
        raise BetahatError(
            "Give 'poly', 'pairwise', or each contrast's name and weights, as in "
            "{'B and C against A': [-1, 0.5, 0.5]}."
        )
    for name, own in weights.items():
        try:
            values = np.asarray(list(own.values()) if isinstance(own, Mapping) else own)
        except ValueError:  # lists of unequal lengths
            values = np.empty(0)
        is_numeric = values.ndim == 1 and values.dtype.kind in "iuf"
        if not (is_numeric and np.isfinite(values).all() and values.any()):
            raise BetahatError(f"The weights of {name!r} must be finite numbers, not all zero.")
    return weights


def _groups(labels: Mapping[str, Sequence[Any]], across: Sequence[str], n: int) -> list[list[int]]:
    others = [own for name, own in labels.items() if name not in across]
    groups: dict[tuple[Label, ...], list[int]] = {}
    for row in range(n):
        groups.setdefault(tuple(own[row] for own in others), []).append(row)
    return list(groups.values())


def _trends(columns: Mapping[str, Sequence[Any]]) -> Floats:
    """Return polynomial weights over one group's rows."""
    if len(varying := [name for name, own in columns.items() if len(set(own)) > 1]) > 1:
        raise BetahatError(
            f"'poly' is a trend over one column, not over {listing(varying)}. Choose it with "
            f"across={varying[0]!r}."
        )
    for name in varying:
        require_ordered(repr(name), columns[name])
    n_levels = len(next(iter(columns.values())))
    return polynomial_contrasts(n_levels, min(n_levels - 1, len(_DEGREES)))


def _row(name: str, given: Any, levels: Sequence[Any], n_rows: int) -> Floats:
    """Return one contrast's weights for the rows of a group, given in order or by label."""
    known = [x.difference if isinstance(x, Name) else x for x in levels]
    if isinstance(given, Mapping):
        row = np.zeros(len(known))
        for label, weight in given.items():
            text = " ".join(map(label_text, label)) if isinstance(label, tuple) else label
            row[find_label(text, known, f"contrast {name!r}")] += weight
        return row
    if len(given) != len(known):
        whole = f", or one for each of the table's {n_rows:,} rows" * (n_rows > len(known))
        raise BetahatError(
            f"{name!r} has {counted(len(given), 'weight')}. Give {len(known):,}, for "
            f"{listing(known)}{whole}."
        )
    return np.asarray(given, np.float64)
