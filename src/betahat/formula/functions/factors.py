"""Functions that make factors, and order their levels."""

from betahat.errors import FormulaError
from betahat.formula.functions.record import Bound, Function, Parameter
from betahat.formula.functions.values import as_labels, recode, whole_as_int
from betahat.levels import Label, find_label
from betahat.sources.batch import Field

_REF = Parameter("a quoted label or a number", lambda value: isinstance(value, str | float | bool))


def _factor_field(call: Bound, field: Field) -> Field:
    return Field("text", field.declared, dated=field.kind == "date" or field.dated)


def _baseline_first(call: Bound, levels: list[Label], crossed: object) -> list[Label]:
    if (ref := call.settings["ref"]) is not None:
        levels.insert(0, levels.pop(find_label(whole_as_int(ref), levels, "ref")))
    return levels


def _lower(label: Label) -> Label:
    return label.lower() if isinstance(label, str) else label


def _lower_field(call: Bound, field: Field) -> Field:
    if field.kind != "text":
        raise FormulaError(f"{call.text} needs text, but {call.operands[0].text} is not text.")
    return Field("text", tuple(dict.fromkeys(map(_lower, field.declared))))


_FACTOR = Function(
    lambda call, value: as_labels(value),
    _factor_field,
    parameters={"ref": _REF},
    as_labels=True,
    wraps=lambda call: True,
    order=_baseline_first,
)

FACTORS = {
    **dict.fromkeys(("C", "factor", "as.factor"), _FACTOR),
    "lower": Function(lambda call, value: recode(as_labels(value), _lower, {}), _lower_field),
}
