"""The smooths of a design: which columns each has, and the penalty on their coefficients."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from betahat.base.arrays import Floats
from betahat.design.expressions import State, with_state
from betahat.design.layout import Placed
from betahat.formula import Call, Expr, bind, is_smooth
from betahat.formula.functions.smooths import centred_splines


@dataclass(frozen=True, eq=False)
class Smooth:
    """Columns of a design under one penalty: an s() term, or its curve for one level of `by`."""

    name: str
    columns: range
    root: Floats  # (rank, columns); root'root integrates the squared second derivative
    term: Placed  # whose variables are the s() call and then any `by`
    level: int | None  # the code of its level of `by`
    call: Call

    @property
    def rank(self) -> int:
        """The penalty's rank. Only a straight line goes free, and a cyclic smooth has none."""
        return len(self.root)

    @property
    def k(self) -> int:
        """The number of knots."""
        return int(bind(self.call).settings["k"])

    @property
    def covariate(self) -> Expr:
        """What it is a function of."""
        return self.call.args[0]


def smooths_of(terms: Sequence[Placed], state: State) -> Iterator[Smooth]:
    """List the smooths among some terms. Names show options only where two would be alike."""
    calls = {term: call for term in terms if is_smooth(call := term.variables[0].expr)}
    alike = Counter((call.args[0], term.term.variables[1:]) for term, call in calls.items())
    for term, call in calls.items():
        root = centred_splines(with_state(call, state).learned).root
        width, by = root.shape[1], term.variables[-1]
        is_alone = alike[call.args[0], term.term.variables[1:]] == 1
        names = [Call(call.function, call.args[:1]).text if is_alone else call.text]
        if len(term.variables) > 1:
            names = [f"{names[0]}:{level}" for level in by.column_names()]
        for place, name in enumerate(names):
            columns = term.columns[place * width : (place + 1) * width]
            yield Smooth(name, columns, root, term, place if by.levels else None, call)
