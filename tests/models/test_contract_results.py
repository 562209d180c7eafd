"""What every model keeps to beyond fitting and predicting, a family added by the recipe too."""

import re
from functools import cache

import numpy as np
import polars as pl
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from support import HERE, for_model, mixed, quietly

import betahat as bh
from betahat.families.families import FAMILIES
from betahat.models.registry import MODELS

# The response and the options of each model, where it does not take `y` with none.
CASES = {model: ("y", model, {}) for model in MODELS} | {
    model: (response, model, {})
    for response, models in {
        "b": ["logit", "lda", "qda", "naive_bayes", "knn"],
        "level": ["multinomial", "ordinal"],
        "events": ["poisson"],
    }.items()
    for model in models
}
CASES |= {
    "weighted logit": ("b", "logit", {"weights": "w"}),
    "clustered ordinal": ("level", "ordinal", {"link": "cloglog", "cluster": "team"}),
    "probit": ("b", "glm", {"family": "binomial", "link": "probit"}),
    "risk ratios": ("rare", "glm", {"family": "quasibinomial", "link": "log"}),
    "negative binomial": ("events", "glm", {"family": "negative_binomial"}),
    "gamma": ("amount", "glm", {"family": "gamma", "weights": "w"}),
    "inverse link": ("amount", "glm", {"family": "inverse_gaussian", "link": "inverse"}),
    "tweedie": ("events", "glm", {"family": "tweedie", "power": 1.5, "link": "sqrt"}),
    "logistic lasso": ("b", "lasso", {"penalty": [0.1, 0.01], "folds": 3}),
    "Poisson ridge": ("events", "ridge", {"family": "poisson", "penalty": 0.1, "weights": "w"}),
    "multinomial lasso": ("level", "lasso", {"family": "multinomial", "penalty": 0.01}),
    "mixed logit": ("b", "mixed", {"family": "binomial"}),
    "gamma gam": ("amount", "gam", {"family": "gamma", "weights": "w"}),
    "new family": ("events", "glm", {"family": "geometric"}),
}
pytestmark = pytest.mark.parametrize("case", CASES)


@pytest.fixture(autouse=True, scope="module")
def _the_family_of_the_architecture_page():
    page = (HERE.parent / "docs" / "architecture.md").read_text(encoding="utf-8")
    exec(re.search(r"## Adding a family.*?```python\n(.*?)```", page, re.S)[1], {})
    yield
    del FAMILIES["geometric"]


@cache
def rows():
    rng, data = np.random.default_rng(0), mixed().select("x", "z", "h", "b", "y", "w", "firm", "u")
    x = ((data["x"] - data["x"].mean()) / data["x"].std()).to_numpy()
    return data.with_columns(
        x=x,
        level=np.digitize(x + rng.logistic(size=400), [-1, 0, 1]),
        events=rng.poisson(rng.gamma(2, np.exp(1 + x / 4) / 2)),
        amount=rng.gamma(8, np.exp(x / 8) / 8),
        rare=rng.random(400) < 0.2 * np.exp(x / 5),
        team=np.arange(400) % 50,
    )


@cache
def fitted(case, terms="x + z + h"):
    response, model, options = CASES[case]
    return bh.fit(for_model(f"{response} ~ {terms}", model), rows(), model, **options)


def means(fit, data):
    """Return (rows, means): the prediction, or the probabilities that effects are given for."""
    if not hasattr(fit, "classes"):
        return fit.predict(data)[:, None]
    return fit.predict_proba(data) if fit.positive is None else fit.probability(data)[:, None]


def works(call, fit, name):
    """Return the result; or None for a refusal, which must name the function or the model."""
    try:
        with quietly():
            return call()
    except bh.BetahatError as refusal:
        assert fit.model in str(refusal) or name in str(refusal).lower(), refusal
        return None
    finally:
        pyplot.close("all")


def test_an_intervals_estimate_is_the_prediction(case):
    fit = fitted(case)
    found = works(lambda: fit.predict_interval(rows(), "confidence"), fit, "interval")
    has_errors = "std_error" in fit.tidy().columns
    assert (found is not None) == has_errors
    if found is not None:
        estimate, low, high = (
            found.select(f"^{name}(_.+)?$").to_numpy() for name in ("estimate", "low", "high")
        )
        assert_allclose(estimate, means(fit, rows()), rtol=1e-12)
        assert (low < estimate).all() and (estimate < high).all()


def test_marginal_effects_are_differences_of_predictions(case):
    fit = fitted(case, "x + I(x^2) + z + h")
    effects = works(lambda: bh.marginal_effects(fit, rows()), fit, "marginal_effects")
    if effects is None:
        assert not hasattr(fit, "coef") or not fit._model.has("wald")
        return
    up, down = (means(fit, rows().with_columns(pl.col("x") + step)) for step in (1e-5, -1e-5))
    weights = rows()["w"] if fit._model.has_sampling_weights else None
    expected = np.average((up - down) / 2e-5, axis=0, weights=weights)
    assert_allclose(effects.tidy().filter(term="x")["estimate"], expected, rtol=1e-6)


def test_an_offset_acts_as_a_term_whose_coefficient_is_one(case):
    plain = fitted(case)
    fit = works(lambda: fitted(case, "x + z + h + offset(x / 50)"), plain, "offset")
    if fit is not None and fit._model.has("wald"):
        assert fit["x"]["estimate"] == pytest.approx(plain["x"]["estimate"] - 1 / 50, abs=1e-7)
        assert_allclose(means(fit, rows()), means(plain, rows()), rtol=1e-6)


TRAINING_ROWS = {
    "anova": lambda fit, data: bh.anova(fit, data=data),
    "bootstrap": lambda fit, data: bh.bootstrap(fit, data, replicates=3),
    "check": bh.check,
    "confounding": bh.confounding,
    "profile_intervals": lambda fit, data: bh.profile_intervals(fit, data, terms=fit.terms[1]),
    "diagnostics": lambda fit, data: bh.plot.diagnostics(fit, data),
}


@pytest.mark.parametrize("name", TRAINING_ROWS)
def test_what_takes_training_rows_refuses_a_shuffled_predictor(case, name):
    fit, call = fitted(case), TRAINING_ROWS[name]
    if works(lambda: call(fit, rows()), fit, name) is not None:
        with pytest.raises(bh.BetahatError, match="values of 'z' differ"):
            call(fit, rows().with_columns(pl.col("z").shuffle(0)))


def test_a_fit_shows_only_what_the_manual_documents(case):
    fit = fitted(case)
    manual = " ".join(
        page.read_text(encoding="utf-8") for page in (HERE.parent / "docs").glob("*.md")
    )
    names = {name for name in dir(fit) if not name.startswith("_")} - set(fit.glance().columns)
    assert [name for name in names if not re.search(rf"[`.]{name}\b", manual)] == []
    for name, (value,) in fit.glance().to_dict().items():
        assert getattr(fit, name) == pytest.approx(value, nan_ok=True)
    row = fit.tidy().row(1, named=True)
    key = f"{row['class']}/{row['term']}" if "class" in row else row["term"]
    assert fit[key] == pytest.approx(row, nan_ok=True)


def test_an_unknown_keyword_is_refused_in_words(case):
    response, model, _ = CASES[case]
    with pytest.raises(
        bh.BetahatError, match=f"{model} has no option 'count'. Did you mean 'counts'"
    ):
        getattr(bh, model)(f"{response} ~ x", rows(), count="w")
