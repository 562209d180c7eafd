"""Whatever is given in the wrong place, a refusal is a few lines and pastes no whole object."""

import inspect

import numpy as np
import pytest
from support import quietly

import betahat as bh

AUTO = bh.example("auto")[::4]
FORMULA, CLASSES = "mpg ~ weight + C(origin)", "I(mpg > 25) ~ weight"
FIT, CLASSIFIER = bh.ols(FORMULA, AUTO), bh.logit(CLASSES, AUTO)
LARGE = [FIT, AUTO.to_pandas(), {"weight": FIT}, list(np.linspace(-5, 5, 300))]
EVENTS, SCORES = (AUTO["mpg"] > 25).to_numpy(), CLASSIFIER.probability(AUTO)

REGRESSIONS = ["fit", "ols", "glm", "robust", "quantile", "ridge", "elastic_net", "select"]
CLASSIFIERS = ["logit", "multinomial", "ordinal", "lda", "qda", "naive_bayes", "knn"]
OF_FITS = ["check", "evaluate", "marginal_effects", "drift", "model_matrix"]
CALLS = {
    **{name: (getattr(bh, name), FORMULA, AUTO) for name in [*REGRESSIONS, "cross_validate"]},
    **{name: (getattr(bh, name), CLASSES, AUTO) for name in CLASSIFIERS},
    **{name: (getattr(bh, name), FIT, AUTO) for name in OF_FITS},
    **{name: (getattr(bh, name), EVENTS, SCORES) for name in ["roc", "confusion", "calibration"]},
    **{name: (getattr(FIT, name), AUTO) for name in ["predict", "predict_interval", "augment"]},
    "compare": (bh.compare, FORMULA, AUTO, ["ols"]),
    "means": (bh.means, FIT, AUTO, "origin"),
    "anova": (bh.anova, FIT),
    "bootstrap": (bh.bootstrap, FIT, AUTO),
    "split": (bh.split, AUTO),
    "source": (bh.source, "example:auto"),
    "example": (bh.example, "auto"),
    "getitem": (FIT.__getitem__, "weight"),
    "spec": (bh.spec, "ols"),
    "table": (bh.table, FIT),
    "test": (FIT.test, "weight"),
    "to_sql": (FIT.to_sql, "cars"),
    "rating_table": (FIT.rating_table,),
    "costs": (bh.evaluate, CLASSIFIER, AUTO),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_refusal_is_short(name):
    function, *arguments = CALLS[name]
    signature = inspect.signature(function)
    refusals = {}
    for option, parameter in signature.parameters.items():
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            continue
        for place, value in enumerate(LARGE):
            call = signature.bind(*arguments)
            call.arguments[option] = value
            try:
                with quietly():
                    function(*call.args, **call.kwargs)
            except (ValueError, TypeError, LookupError, AttributeError) as error:
                refusals[option, place] = str(error)
    assert refusals
    pasted = {key: text[:60] for key, text in refusals.items() if len(text) > 500 or "\n" in text}
    assert not pasted
