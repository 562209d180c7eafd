"""Mixed models: fixed effects, beside random ones that are drawn for each level of some groups."""

from functools import partial
from typing import Unpack

from betahat.base.errors import FormulaError, require_choice
from betahat.base.levels import Label
from betahat.base.options import UnsampledOptions
from betahat.design import Roles, Rows
from betahat.families.families import Gaussian
from betahat.families.family import Family
from betahat.families.links import IDENTITY
from betahat.families.response import event_of, without_separating
from betahat.formula import parse
from betahat.models.glm.glm import family_of, family_options, make_family, prepared, response_for
from betahat.models.mixed.fits import RemlFit, as_reml_fit
from betahat.models.mixed.fitting import fit_reml
from betahat.models.mixed.records import MixedClassModel, MixedModel
from betahat.models.model_function import model_function
from betahat.models.registry import Entry, register
from betahat.results.fit import as_fit
from betahat.results.model import as_classifier
from betahat.results.overdispersion import with_overdispersion_note

_FAMILIES = ("gaussian", "binomial", "poisson", "negative_binomial", "gamma")


@model_function
def mixed(
    formula: str,
    data: object,
    family: str = "gaussian",
    *,
    method: str = "REML",
    link: str | None = None,
    positive: Label | None = None,
    **options: Unpack[UnsampledOptions],
) -> RemlFit:
    """Fit a mixed model, as lme4's `lmer` and `glmer` do, with lmerTest's degrees of freedom.

    Parameters
    ----------
    formula : str
        Such as ``"y ~ x + (x | subject) + (1 | item)"``. ``(1 | a/b)`` nests b in a,
        ``(0 + x | g)`` is a slope alone, and ``(x || g)`` is not correlated with its intercept.
    data : frame, dict, path or source
        The rows. Those with a missing value are dropped, with a warning.
    family : str
        "gaussian", "binomial", "poisson", "negative_binomial" or "gamma".
    method : {"REML", "ML"}
        The likelihood of a linear model. Any other is fitted by ML, with Laplace's approximation.
    link : str, optional
        As for `glm`.
    positive : label, optional
        For a response of two classes, the one whose probability is modelled.
    weights : str, optional
        A column of precisions; or for a response of shares, their numbers of trials.

    Returns
    -------
    RemlFit
        `tidy` gives the fixed effects, beside `variances` and `random_effects`.

    Examples
    --------
    >>> import betahat as bh
    >>> fit = bh.mixed("mpg ~ weight + (1 | year)", "example:auto")
    >>> fit.variances()["std_dev"].round(2).to_list()
    [3.32, 3.16]
    """
    chosen = _checked_family(family, link, method)
    if not parse(formula).random:
        raise FormulaError(
            "mixed needs a random term, such as (1 | subject). Add one, or use ols or glm."
        )
    with prepared(formula, data, Roles.of(options), chosen, positive, reml=True) as rows:
        model = fit_mixed(without_separating(rows, chosen), family, method, link, positive)
    return as_reml_fit(model)


def fit_mixed(
    rows: Rows,
    family: str = "gaussian",
    method: str = "REML",
    link: str | None = None,
    positive: Label | None = None,
) -> MixedModel | MixedClassModel:
    """Fit a mixed model to rows already prepared."""
    chosen = _checked_family(family, link, method)
    restricted = method == "REML" and isinstance(chosen, Gaussian) and chosen.link is IDENTITY
    options = family_options(chosen, positive) | {"method": "REML" if restricted else "ML"}
    model, _ = fit_reml(rows, "mixed", chosen, options, MixedModel, restricted=restricted)
    event = event_of(rows, positive)
    if event is not None:
        model = as_classifier(model, MixedClassModel, event)
    return with_overdispersion_note(model, rows)


def _checked_family(family: str, link: str | None, method: str) -> Family:
    require_choice("family", family, _FAMILIES)
    require_choice("method", method, ("REML", "ML"))
    return make_family(family, link)


as_fit.register(MixedModel, as_reml_fit)
register(Entry(mixed, fit_mixed, response_for, partial(family_of, "gaussian")))
