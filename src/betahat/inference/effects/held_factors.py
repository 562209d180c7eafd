"""Rewrite a design so that its factors and conditions can be set, or held still, from outside.

That lets `C(x)` be changed directly, and keeps `x > 0` from jumping as `x` takes a small step.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

from betahat.design import Encoding
from betahat.design.expressions import State, evaluate, field_of, is_condition
from betahat.design.layout import Layout
from betahat.design.variables import Variable
from betahat.formula import Call, Expr, Name, bind, columns_of, unwrapped
from betahat.formula.calls import takes_constant
from betahat.sources import Batch, Labels


@dataclass(frozen=True, eq=False, kw_only=True)
class _HeldEncoding(Encoding):
    """A design that reads its variables from elsewhere, and codes them as the fit did."""

    fitted: Encoding

    @cached_property
    def layout(self) -> Layout:
        # Contrasts are part of a variable's expression, so the rewritten ones cannot say them.
        return self.fitted.layout


def holding_factors(
    design: Encoding, factors: Sequence[Variable], *, steps: bool = True
) -> tuple[Encoding, dict[str, Variable]]:
    """Read `factors` from new columns; with `steps`, conditions and step functions of numbers too.

    Returns the design and what each new column holds. A condition that is written in several
    terms gets one column, so that it changes in all of them at once.
    """
    held: dict[str, Variable] = {}
    state = dict(design.state)

    def hold(variable: Variable) -> Name:
        core = unwrapped(variable.expr)
        name = f" held {(core if is_condition(core) else variable.expr).source}"
        held.setdefault(name, variable)
        return Name(name)

    def rewrite(expr: Expr) -> Expr:
        if not isinstance(expr, Call) or (call := bind(expr)).function.summary:
            return expr
        if steps and is_condition(expr) and _reads_only_numbers(design, expr):
            return hold(Variable(expr, (False, True)))
        if steps and call.function.jumps and columns_of(expr):
            field = field_of(expr, design.fields)
            if field.kind == "number":
                return hold(Variable(expr, width=field.width))
            return expr
        args = (
            x if takes_constant(expr.function, k) else rewrite(x) for k, x in enumerate(expr.args)
        )
        options = (
            (k, x if takes_constant(expr.function, k) else rewrite(x)) for k, x in expr.options
        )
        new = replace(expr, args=tuple(args), options=tuple(options))
        if expr.source in state:
            state[new.source] = state[expr.source]
        return new

    columns = {variable.expr: hold(variable) for variable in factors}
    exprs = [columns.get(variable.expr) or rewrite(variable.expr) for variable in design.variables]
    offsets = tuple(map(rewrite, design.offsets))
    if not held:
        return design, held
    variables = tuple(replace(v, expr=x) for v, x in zip(design.variables, exprs, strict=True))
    kept = {field.name: getattr(design, field.name) for field in fields(Encoding)}
    kept |= {"variables": variables, "offsets": offsets, "state": state}
    return _HeldEncoding(**kept, fitted=design), held


def with_held(batch: Batch, held: Mapping[str, Variable], state: State) -> Batch:
    """Add to rows of the data the new columns of `holding_factors`."""
    added = {
        name: Labels(own.values(batch, state), own.levels)
        if own.levels
        else evaluate(own.expr, batch, state)
        for name, own in held.items()
    }
    return Batch({**batch.columns, **added}, batch.rows)


def _reads_only_numbers(design: Encoding, expr: Expr) -> bool:
    kinds = {design.fields[name].kind for name in columns_of(expr)}
    return bool(kinds) and kinds <= {"number", "date"}
