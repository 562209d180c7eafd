"""Levels and statistics, named and ordered for a reader who does not know the formula."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from betahat.base.bands import in_reading_order
from betahat.base.display import Grid
from betahat.base.levels import Label, label_text, order_labels
from betahat.design import Encoding
from betahat.design.variables import Variable
from betahat.formula import Expr, Name
from betahat.reports.units import logarithm
from betahat.results.summaries import marks_gaps_in

_SCALED = ("R²", "Residual SD", "RMSE", "MAE", "MSE")


def gap_names(design: Encoding) -> dict[str, str]:
    """Give the words for each is.na(x), by its name as a coefficient and as a term."""
    return {
        name: f"{column} is missing"
        for variable in design.variables
        if (column := marks_gaps_in(variable))
        for name in (f"{variable.expr.text}[True]", variable.expr.text)
    }


def with_known(baselines: str, design: Encoding, labels: Mapping[str, str]) -> str:
    """Reword each "is.na(x) = False" in a list of baselines, under any label for x."""
    for variable in design.variables:
        if column := marks_gaps_in(variable):
            known = f"{labels.get(column, column)} is known"
            baselines = baselines.replace(f"{variable.expr.text} = False", known)
    return baselines


def shown_levels(factor: Variable) -> tuple[Label, ...]:
    """List a factor's levels as they should be read, wherever its baseline falls."""
    levels = factor.levels or ()
    if factor.setting("ref") is None:
        return in_reading_order(levels)
    plain = order_labels(levels)
    return bands if (bands := in_reading_order(plain)) != plain else levels


def readable(grid: Grid, design: Encoding, *, keep_order: bool = False) -> Grid:
    """Put bands in order and is.na(x) into words, in a table of coefficients or average effects."""
    if "term" not in grid.columns:
        return grid
    terms, gaps = list(grid.columns["term"]), gap_names(design)
    names = terms
    if "contrast" in grid.columns:
        names = [
            f"{x}: {change}" for x, change in zip(terms, grid.columns["contrast"], strict=True)
        ]
    ranks = {}
    for factor in (each for each in design.variables if each.levels):
        name, levels, shown = factor.expr.text, factor.levels or (), shown_levels(factor)
        for rank, level in enumerate(map(label_text, shown) if shown != levels else ()):
            change = f"{name}: {level} - {label_text(levels[0])}"
            ranks[f"{name}[{level}]"] = ranks[change] = name, rank
    # Each factor's rows, within each class, trade places among themselves.
    blocks, classes = defaultdict(list), list(grid.columns.get("class", [""] * len(terms)))
    for row, name in enumerate(names):
        if name in ranks:
            blocks[classes[row], ranks[name][0]].append(row)
    order = list(range(len(terms)))
    for rows in () if keep_order else blocks.values():
        for place, row in zip(rows, sorted(rows, key=lambda k: ranks[names[k]]), strict=True):
            order[place] = row
    columns = {heading: list(values) for heading, values in grid.columns.items()}
    columns["term"] = [gaps.get(term, term) for term in terms]
    if changes := columns.get("contrast"):
        columns["contrast"] = ["" if x in gaps else y for x, y in zip(terms, changes, strict=True)]
    return replace(grid, columns={k: [own[row] for row in order] for k, own in columns.items()})


def with_scale(
    facts: Sequence[tuple[str, str]], response: Expr, *, original: bool = False
) -> list[tuple[str, str]]:
    """Say which scale R² and the errors are on, where a transformed response gives two."""
    if isinstance(response, Name):
        return list(facts)
    scale = "on the log scale" if logarithm(response) else f"of {response.text}"
    scale = "in original units" if original else scale
    return [
        (f"{name}, {scale}" if any(own in name for own in _SCALED) else name, value)
        for name, value in facts
    ]
