"""Mistyped names get a refusal in words, and a suggestion only where one is likely right."""

import inspect

import pytest

import betahat as bh
from betahat.base.errors import suggestion

PUBLIC = [
    function
    for module in (bh, bh.plot)
    for name in module.__all__
    if inspect.isfunction(function := getattr(module, name))
    and inspect.getfullargspec(inspect.unwrap(function)).varkw is None
]


@pytest.mark.parametrize("function", PUBLIC, ids=lambda function: function.__name__)
def test_an_unknown_keyword_is_refused(function):
    with pytest.raises(bh.BetahatError, match=f"{function.__name__} has no option 'colour'"):
        function(colour="red")


def test_a_model_says_whose_keyword_it_is():
    with pytest.raises(TypeError, match="firth= is for logit"):
        bh.ols("mpg ~ weight", "example:auto", firth=True)


@pytest.mark.parametrize(
    ("typed", "known", "meant"),
    [
        ("wieght", ["weight", "height"], "weight"),
        ("Horse Power", ["horsepower", "year"], "horsepower"),
        ("horsepwr", ["horsepower"], "horsepower"),
        ("hc3", ["HC1", "HC3"], "HC3"),
        ("median", ["mean", "log"], None),
        ("HAC", ["HC0", "HC3"], None),
        ("HC4", ["HC0", "HC3"], None),
        ("x", ["y"], None),
    ],
)
def test_only_a_likely_typo_gets_a_suggestion(typed, known, meant):
    assert suggestion(typed, known) == (f" Did you mean {meant!r}?" if meant else "")
