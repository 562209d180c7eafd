"""The shared options are declared once, and reach every place that shows or carries them."""

import inspect
import re

import pytest
from numpy.testing import assert_allclose
from support import for_model

import betahat as bh
from betahat.assess.cross_validation import out_of_fold
from betahat.base.options import OPTIONS
from betahat.models import registry, specs

FUNCTIONS = [*registry.MODELS, "compare", "model_matrix"]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_option_is_in_the_signature_and_described_once(name):
    function = getattr(bh, name)
    parameters = inspect.signature(function).parameters
    assert {"impute", "lump"} <= parameters.keys()
    assert all(each.kind is not each.VAR_KEYWORD for each in parameters.values())
    section = re.split(r"\n\n\w+\n---", inspect.getdoc(function).split("Parameters\n---")[1])[0]
    for option in parameters.keys() & OPTIONS.keys():
        assert parameters[option].default == OPTIONS[option].default
        assert len(re.findall(rf"^{option}\b.*\n    \w", section, re.MULTILINE)) == 1


@pytest.mark.parametrize("name", registry.MODELS)
def test_spelling_out_every_default_changes_nothing(name):
    function, numbers = getattr(bh, name), specs.response_of(bh.spec(name)) != "classes"
    formula = "Advertising ~ Price" if numbers else "US ~ Price"
    formula = "Education ~ Price" if name == "ordinal" else formula
    formula = for_model(formula, name, "Education", "Age")
    _, _, *keywords = inspect.signature(function).parameters.values()
    spelled = function(formula, "example:carseats", **{x.name: x.default for x in keywords})
    assert str(spelled) == str(function(formula, "example:carseats"))


@pytest.mark.parametrize(
    ("formula", "model", "options"),
    [
        ("Sales ~ .", "ols", {"impute": False, "lump": None}),
        ("Sales ~ .", "ols", {"vcov": "HAC", "lags": 2}),
        ("Sales ~ .", "ols", {"cluster": "Education"}),
        ("US ~ Price", "logit", {"firth": False, "solver": "newton", "vcov": "HC1"}),
        ("Advertising ~ Price", "poisson", {"cluster": "Education", "weights": "Age"}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*few clusters")
def test_options_that_leave_estimates_alone_keep_the_shortcut(monkeypatch, formula, model, options):
    with monkeypatch.context() as patch:
        patch.setattr(specs, "allows_shortcuts", lambda spec: False)
        refitted = bh.cross_validate(formula, "example:carseats", model, folds=5, **options)
    monkeypatch.delattr(out_of_fold, "_refit")
    found = bh.cross_validate(formula, "example:carseats", model, folds=5, **options)
    assert_allclose(list(found.metrics.values()), list(refitted.metrics.values()), rtol=1e-6)


@pytest.mark.parametrize("options", [{"impute": True}, {"lump": 3}, {"firth": True}])
def test_options_that_change_estimates_are_refitted(options):
    assert not specs.allows_shortcuts(bh.spec("logit", **options))


@pytest.mark.parametrize("options", [{"vcov": "HC9"}, {"lags": 2}, {"impute": "no"}])
def test_a_shortcut_still_refuses_a_bad_option(options):
    with pytest.raises(bh.BetahatError, match=next(iter(options))):
        bh.cross_validate("Sales ~ Price", "example:carseats", "ols", **options)


def test_a_fit_carries_its_options_to_a_refit():
    given = {"weights": "Age", "cluster": ["CompPrice", "Income"], "impute": True, "lump": 2}
    fit = bh.ols("Sales ~ Price", "example:carseats", vcov="HC1", **given)
    assert specs.spec_of(fit._model).options == given | {"vcov": "HC1"}
