"""Terms that are made from the same columns of the data, and so are judged together."""

from betahat.design import Encoding
from betahat.design.layout import Placed
from betahat.formula import columns_of


def inputs_of(design: Encoding, item: Placed) -> list[str]:
    """List the columns of the data that a term reads."""
    exprs = (design.variables[index].expr for index in item.term.variables)
    return list(dict.fromkeys(name for expr in exprs for name in columns_of(expr)))


def related_terms(design: Encoding) -> list[list[Placed]]:
    """Group the terms that share an input, directly or not: `x`, `I(x^2)`, `x:g` and `g`."""
    groups: list[tuple[set[str], list[Placed]]] = []
    for item in design.layout.terms:
        if not item.columns:
            continue
        names, members = set(inputs_of(design, item)), [item]
        for group in [group for group in groups if not names.isdisjoint(group[0])]:
            groups.remove(group)
            names, members = names | group[0], members + group[1]
        groups.append((names, sorted(members, key=lambda member: member.columns.start)))
    return sorted((members for _, members in groups), key=lambda group: group[0].columns.start)


def by_inputs(design: Encoding, items: list[Placed]) -> dict[frozenset[str], list[Placed]]:
    """Group the terms that read exactly the same columns: `x` with `I(x^2)`, but not `x:g`."""
    groups: dict[frozenset[str], list[Placed]] = {}
    for item in items:
        groups.setdefault(frozenset(inputs_of(design, item)), []).append(item)
    return groups


def group_columns(group: list[Placed]) -> list[int]:
    """List a group's columns in the design."""
    return [column for item in group for column in item.columns]


def group_name(group: list[Placed]) -> str:
    """Name a group as part of a formula."""
    return " + ".join(item.name for item in group)
