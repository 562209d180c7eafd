"""The models that `compare` tries when it is given none, and those that the data rules out."""

from betahat.assess.candidates import Candidate
from betahat.assess.cross_validation.setup import CvSetup, with_inner_folds
from betahat.base import limits
from betahat.base.errors import collecting_warnings, counted
from betahat.design import Encoding
from betahat.formula import parse
from betahat.models import registry, specs
from betahat.models.responses import prepared
from betahat.models.rivals import (
    estimates_variances,
    penalized_rivals,
    takes_columns_singly,
    usual_rivals,
)
from betahat.models.specs import Spec
from betahat.resampling.splitting import Splitting

# Past these, a model is run only when it is asked for by name.
_MOST_ROWS = 200_000  # for a search for neighbours, or an iterative fit at many penalties
_MOST_FACTOR_COLUMNS = 1_000
_MOST_TUNED_FOLDS = 100
_AMPLE_ROWS = 1_000  # for each column


def default_models(setup: CvSetup, splitting: Splitting) -> tuple[dict[str, Candidate], list[str]]:
    """Return the setup's one candidate and its rivals, with a note on any that are left out."""
    formula, plain = first = setup.candidates[0]
    candidates = {plain.model: first}
    if parse(formula).first_stage:  # which no other model takes
        return candidates, []
    rivals = {repr(rival): rival for rival in usual_rivals(plain.model)}
    rivals |= {rival.model: rival for rival in penalized_rivals(plain.model)}
    for name, rival in rivals.items():
        if plain.options.keys() <= set(registry.option_names(rival.model)):
            wanted = Candidate(formula, specs.spec(rival, **plain.options))
            candidates[name] = with_inner_folds(wanted, splitting)

    design, left_out = _design(setup), dict[str, list[str]]()
    for name, (_, spec) in list(candidates.items()):
        if reason := _why_not(spec, setup, design):
            left_out.setdefault(reason, []).append(name)
            del candidates[name]
    return candidates, [
        f"Left out {', '.join(names)}: {reason}. Name a model to try it anyway."
        for reason, names in left_out.items()
    ]


def _design(setup: CvSetup) -> Encoding:
    """Return the design of all the rows. Under `impute` or `lump`, the setup's has no terms."""
    formula, spec = setup.candidates[0]
    if not spec.roles.imputation_options() or estimates_variances(spec.model):
        return setup.design
    with (
        collecting_warnings(),  # each fold gives its own
        prepared(
            formula, setup.rows.table, spec.roles, classifies=setup.classifies, penalized=True
        ) as rows,
    ):
        return rows.design


def _why_not(spec: Spec, setup: CvSetup, design: Encoding) -> str | None:
    entry, n_rows = registry.entry(spec.model), setup.rows.census.n_rows
    too_wide = _too_wide(setup, design)
    is_large = n_rows > _MOST_ROWS or setup.rows.table.remote
    if entry.is_penalized:
        if too_wide:
            return None
        if (n_folds := len(setup.folds.held)) > _MOST_TUNED_FOLDS:
            return f"choosing a penalty inside each of {n_folds:,} folds is slow"
        is_iterative = spec.options.get("family") or setup.classifies
        if is_iterative and is_large and n_rows > _AMPLE_ROWS * design.width:
            return "with so many rows for each column, a penalty is slow to choose and does little"
        return None
    if entry.holds_rows and is_large:
        return "it holds every row in memory"
    if takes_columns_singly(spec.model) and design.width <= limits.COEFFICIENTS:
        return None
    return too_wide


def _too_wide(setup: CvSetup, design: Encoding) -> str | None:
    """Say why a model that estimates all the columns together needs a penalty, if it does."""
    n_folds = len(setup.folds.held)
    n_training = int(setup.rows.census.nobs * (1 - 1 / max(n_folds, 2)))
    if design.width >= n_training:
        return (
            f"{counted(design.width, 'column')} are too many for a fold's "
            f"{counted(n_training, 'training row')}, without a penalty"
        )
    for term in design.layout.terms:
        if any(term.n_levels) and len(term.columns) > _MOST_FACTOR_COLUMNS:
            return f"{term.name!r} takes {len(term.columns):,} columns, too many without a penalty"
    if (n_coefficients := design.width * max(len(setup.classes) - 1, 1)) > limits.COEFFICIENTS:
        return f"{n_coefficients:,} coefficients are past the limit of {limits.COEFFICIENTS:,}"
    return None
