"""A linear model has only the parts that it is given."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import betahat as bh
from betahat.families.loss import Scores
from betahat.linalg.inverse import Inverse
from betahat.results.fit import as_fit
from betahat.results.linear_model import LinearModel
from betahat.results.parts import Parts
from betahat.results.sandwich_errors import with_errors
from betahat.store.records import codec
from betahat.vcov.wald import Satterthwaite, Wald

RNG = np.random.default_rng(0)
Z, NOISE, ERROR = RNG.normal(size=(3, 200))
X = Z + NOISE
ROWS = {"z": Z, "x": X, "y": 1 + X + NOISE + ERROR, "g": np.arange(200) % 20}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Bare(LinearModel):
    title = "Bare"


def bare(fit, record=Bare, **parts):
    """Keep a fit's estimates, with only the parts given."""
    names = "design", "census", "options", "notes", "coef", "centred", "basis"
    fields = {name: getattr(fit._model, name) for name in names}
    return record(name="bare", parts=Parts(**parts), **fields)


def test_with_no_parts_there_are_only_estimates_and_predictions():
    whole = bh.ols("y ~ x", ROWS)
    fit = as_fit(bare(whole))
    assert fit.tidy().columns == ["term", "estimate"]
    assert fit.glance().columns == ["nobs", "n_dropped"]
    assert list(fit.augment(ROWS))[len(ROWS) :] == ["fitted", "resid"]
    assert_allclose(fit.residuals(ROWS), whole.residuals(ROWS))


@pytest.mark.parametrize(
    ("verb", "needed"),
    [
        (lambda fit: fit.std_error, "std_error needs a fit with standard errors"),
        (lambda fit: fit.test("x"), "test needs a fit with standard errors"),
        (lambda fit: fit.predict_interval(ROWS), "standard errors"),
        (lambda fit: fit.fixed_effects(), "absorbed fixed effects"),
        (lambda fit: fit.predict(ROWS, scale="original"), "do not grow with its mean"),
        (bh.plot.convergence, "plot.convergence needs a fit with a likelihood"),
        (bh.plot.path, "plot.path needs a fit with a penalty"),
        (lambda fit: bh.plot.regions(fit, ROWS), "predicted classes"),
    ],
)
def test_a_verb_names_the_part_that_is_missing(verb, needed):
    fit = as_fit(bare(bh.ols("log(y + 20) ~ x", ROWS)))
    with pytest.raises(bh.BetahatError, match=rf"{needed}.*, but was given one from bare\. \w"):
        verb(fit)


def test_residual_df_follow_the_effective_df():
    class Smoothed(Bare):
        effective_df = 1.25

    assert as_fit(bare(bh.ols("y ~ x", ROWS), Smoothed))._model.df_residual == 198.75


@pytest.mark.parametrize("errors", [{"vcov": "HC0"}, {"vcov": "HC1"}, {"cluster": "g"}])
def test_a_sandwich_takes_scores_from_other_columns_than_the_residuals(errors):
    # Two-stage least squares: the second stage's columns, with the residuals of x itself.
    rows = ROWS | {"projected": bh.ols("x ~ z", ROWS).predict(ROWS)}
    second = bh.ols("y ~ projected", rows, **errors)
    model = bare(second, wald=Wald(second._model.wald.inverse, 198))
    residuals = rows["y"] - second.coef[0] - second.coef[1] * X

    def scores(block):
        return Scores(residuals[None, block.batch.row_numbers()])

    with model.training_rows(rows) as working:
        found = as_fit(with_errors(model, working, scores)).vcov
        with pytest.raises(bh.BetahatError, match="HC3 needs each row's leverage"):
            with_errors(replace(model, options={"vcov": "HC3"}), working, scores)
    columns = np.column_stack([np.ones(200), rows["projected"]])
    sums, factor = columns * residuals[:, None], 200 / 198 if errors == {"vcov": "HC1"} else 1
    if "cluster" in errors:
        sums, factor = sums.reshape(10, 20, 2).sum(axis=0), 20 / 19 * 199 / 198
    bread = np.linalg.inv(columns.T @ columns)
    assert_allclose(found, factor * bread @ sums.T @ sums @ bread, rtol=1e-10)


def test_each_contrast_has_its_own_df_as_in_welchs_test():
    a, b = ERROR[:6], 1 + 3 * ERROR[6:20]
    sizes, variances = np.array([6, 14]), np.array([a.var(ddof=1), b.var(ddof=1)])
    wald = Wald(
        Inverse(np.diag(variances / sizes)),
        5,
        satterthwaite=Satterthwaite(
            np.array([np.diag(unit / sizes) for unit in np.eye(2)]),
            np.diag(2 * variances**2 / (sizes - 1)),
        ),
    )
    rows = {"y": ERROR[:20] * np.repeat([1, 3], sizes) + np.repeat([0, 1], sizes)}
    model = bare(bh.ols("y ~ 0 + g", rows | {"g": np.repeat(["a", "b"], sizes)}), wald=wald)
    loaded = codec(Bare).read(codec(Bare).write(model))
    loaded.require_sound()
    fit, welch = as_fit(loaded), stats.ttest_ind(a, b, equal_var=False)

    assert_allclose(fit.tidy()["df"], [5, 13])
    assert_allclose(fit.tidy()["p_value"], [stats.ttest_1samp(own, 0).pvalue for own in (a, b)])
    test = fit.test("g[a] = g[b]")
    assert_allclose([test.df_residual, test.p_value], [welch.df, welch.pvalue])
    assert_allclose(test.tidy().select("conf_low", "conf_high").row(0), welch.confidence_interval())
    mean = 5 / 3 + 13 / 11  # of the sum of the two squared t statistics
    assert fit.test("g").df_residual == pytest.approx(2 * mean / (mean - 2))
