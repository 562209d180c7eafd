"""Find out which model answers which verb, by asking."""

from functools import partial

from invariance import models, verb_table
from invariance.draws import PLAIN
from invariance.runs import Run
from invariance.verbs import VERBS
from matplotlib import pyplot
from support import quietly

import betahat as bh
from betahat.formula import ABSORBING

ROWS = {
    verb_table.row_name(name, absorbs): PLAIN._replace(model=name, absorbed=absorbed)
    for absorbs, absorbed in ((False, "none"), (True, "one"))
    for name, spec in models.VARIANTS.items()
    if not absorbs or spec.model in ABSORBING
}
_COLUMNS = {
    "offset": {"offset": True},
    "interaction": {"terms": "slopes"},
    "HC3": {"errors": "HC3"},
    "jackknife": {"errors": "jackknife"},
    **{verb: {"verb": verb} for verb in VERBS if verb != "leave one out"},
}


# These have no figures that two runs share, so they are only in the table.
_OTHERS = {
    "residuals": lambda run: run.fit.residuals(run.rows),
    "confidence_region": lambda run: bh.confidence_region(run.fit, *run.fit.terms[1:3]),
    "plot.coefficients": lambda run: bh.plot.coefficients(run.fit),
    "plot.convergence": lambda run: bh.plot.convergence(run.fit),
}


def _other_answer(ask, run):
    try:
        with quietly():
            return ask(run)
    except bh.BetahatError as refusal:
        return refusal
    finally:
        pyplot.close("all")


def _cell(draw, folder, ask=Run.answer):
    try:
        answer = ask(Run(draw, False, folder, None))
    except AttributeError as error:  # a method that only some fits have
        assert "fit has no attribute" in str(error)
        return verb_table.REFUSED
    return verb_table.REFUSED if isinstance(answer, bh.BetahatError) else verb_table.WORKS


def cells(row, folder):
    found = {name: _cell(ROWS[row]._replace(**each), folder) for name, each in _COLUMNS.items()}
    for name, ask in _OTHERS.items():
        found[name] = _cell(ROWS[row], folder, partial(_other_answer, ask))
    return found
