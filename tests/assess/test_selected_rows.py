"""Which rows a selection and a comparison use, when terms and not only columns decide."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from betahat.base.errors import BetahatWarning

RNG = np.random.default_rng(3)
X, Z = RNG.normal(size=(2, 200))
DATA = {
    "y": X + RNG.normal(size=200),
    "x": X,
    "z": Z,
    "u": np.where(np.arange(200) < 9, np.nan, Z[::-1]),
}


@pytest.mark.parametrize("breaks", ["c(-1, 0, 1)", "quantile(z, c(0.1, 0.5, 0.9))"])
def test_rows_stay_dropped_for_terms_that_were_not_chosen(breaks, tmp_path):
    formula = f"y ~ x + u + cut(z, {breaks})"
    with pytest.warns(BetahatWarning, match="Dropped") as warned:
        chosen = bh.select(formula, DATA, criterion="bic")
    assert (len(warned), chosen.formula) == (1, "y ~ x")
    with pytest.warns(BetahatWarning, match="Dropped"):
        largest = bh.ols(formula, DATA)
    assert (chosen.nobs, chosen.n_dropped) == (largest.nobs, largest.n_dropped)
    assert sum(str(warned[0].message) == note for note in chosen.notes) == 1
    bh.save(chosen, tmp_path / "model.json")
    fit = bh.load(tmp_path / "model.json")
    bh.check(fit, DATA)
    assert np.isfinite(fit.augment(DATA)["cooks_d"]).sum() == fit.nobs
    assert_allclose(np.nansum(fit.augment(DATA)["hat"]), 2)


def test_a_comparison_keeps_the_rows_that_every_formula_can_use():
    models = ["y ~ x + is.na(u)", "y ~ x + cut(z, c(-1, 0, 1))"]
    with pytest.warns(BetahatWarning, match="Dropped"):
        compared = bh.compare("y ~ x", DATA, models)
    assert compared.results[models[0]].nobs == np.sum(np.abs(Z) <= 1)
