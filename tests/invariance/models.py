"""The models that the suite fits. Each comes from the registry, so a new one joins unasked."""

from functools import cache

import betahat as bh
from betahat.families.families import FAMILIES
from betahat.models.registry import MODELS, entry, option_names
from betahat.models.rivals import takes_columns_singly
from betahat.models.specs import response_of

# The column of `tables.table` that suits each family or model. Any other takes `y` or `three`.
_RESPONSES = {
    "binomial": "two",
    "quasibinomial": "two",
    "logit": "two",
    "multinomial": "three",
    "poisson": "events",
    "quasipoisson": "events",
    "negative_binomial": "events",
    "tweedie": "events",
    "gamma": "amount",
    "inverse_gaussian": "amount",
}

VARIANTS = {
    **{name: bh.spec(name) for name in MODELS},
    **{
        f"glm {name}": bh.spec("glm", family=name, **({"power": 1.5} if name == "tweedie" else {}))
        for name in FAMILIES
        if name not in ("gaussian", "binomial", "poisson")
    },
    "glm probit": bh.spec("glm", family="binomial", link="probit"),
    "glm cloglog": bh.spec("glm", family="binomial", link="cloglog"),
    "logit firth": bh.spec("logit", firth=True),
    "robust bisquare": bh.spec("robust", psi="bisquare"),
    "lda shrunk": bh.spec("lda", shrinkage=0.3),
    "knn tuned": bh.spec("knn", k=[3, 9, 27]),
    "knn_regression auto": bh.spec("knn_regression", k="auto"),
    "ridge poisson": bh.spec("ridge", family="poisson", penalty=0.05),
    "lasso binomial": bh.spec("lasso", family="binomial", penalty=[0.05, 0.01, 0.002]),
    "elastic_net multinomial": bh.spec("elastic_net", family="multinomial", penalty=0.01),
    "mixed slopes": bh.spec("mixed", method="ML"),
    "mixed binomial": bh.spec("mixed", family="binomial"),
    "mixed poisson": bh.spec("mixed", family="poisson"),
    "gam binomial": bh.spec("gam", family="binomial"),
    "gam random": bh.spec("gam"),
    "iv weak": bh.spec("iv"),
}
# What these add to every formula.
OWN_TERMS = {
    "mixed": " + (1 | team)",
    "mixed slopes": " + t + (t | team) + (1 | region)",
    "mixed binomial": " + (1 | team)",
    "mixed poisson": " + (1 | team) + (1 | region)",
    "gam": " + s(t, k=6)",
    "gam binomial": " + s(t, k=6)",
    "gam random": " + s(t, k=6) + (1 | team)",
}
# And these, after any fixed effects.
FIRST_STAGES = {"iv": " | dose + t ~ offer + near + price", "iv weak": " | dose ~ near + price"}


@cache
def takes(variant, option):
    return option in option_names(VARIANTS[variant].model)


@cache
def response(variant):
    """Name the column that a model predicts."""
    spec = VARIANTS[variant]
    usual = "three" if response_of(spec) == "classes" else "y"
    return _RESPONSES.get(spec.options.get("family", spec.model), usual)


@cache
def is_penalized(variant):
    return entry(VARIANTS[variant].model).is_penalized


@cache
def sees_columns(variant):
    """Whether a model depends on its columns one by one, and not only on what they span."""
    spec = VARIANTS[variant]
    return is_penalized(variant) or takes_columns_singly(spec.model) or "shrinkage" in spec.options


@cache
def holds_rows(variant):
    return entry(VARIANTS[variant].model).holds_rows


@cache
def leaves_one_out(variant):
    """Whether a model has a shortcut for that. Without one, both runs would refit every row."""
    return entry(VARIANTS[variant].model).leave_one_out is not None
