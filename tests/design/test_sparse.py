"""A SciPy sparse matrix is a term, and gives what the same 2-D array would."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from support import for_model, quietly

import betahat as bh
from betahat.design import prepare
from betahat.models.registry import MODELS
from betahat.models.specs import response_of


def table(n_rows=300, kind=sparse.csr_array):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(n_rows, 7)) * (rng.random((n_rows, 7)) < 0.4)
    y = matrix[:, 0] - matrix[:, 3] + rng.normal(size=n_rows)
    dense = {
        "m": matrix,
        "x": rng.normal(50, 2, n_rows),
        "g": rng.choice(list("abcdefg"), n_rows),
        "w": rng.uniform(0.5, 2, n_rows),
        "team": np.arange(n_rows) % 40,
        "y": y,
        "high": (y > 0) * 1,
        "events": np.floor(np.abs(y)),
    }
    return dense, dense | {"m": kind(matrix)}


def test_a_block_keeps_it_sparse_and_multiplies_as_the_written_out_matrix():
    dense, data = table()
    with prepare("y ~ x + m + g", data) as rows:
        (block,) = rows.uncentred().map(lambda block: block)
    assert len(block.dense) == 3
    assert_array_equal(block.toarray()[:, 2:9], dense["m"])
    rng = np.random.default_rng(1)
    for own in (block, block.select(np.array([9, 3, 0, 5])), block.take(np.array([5, 5, 2]))):
        x, weights = own.toarray(), rng.random(len(own))
        coef, groups = rng.normal(size=(2, own.width)), np.arange(len(own)) % 2
        gram = x.T * weights @ x
        assert_allclose(own.dot(coef), coef @ x.T)
        assert_allclose(own.tdot(weights), weights @ x)
        assert_allclose(own.gram(weights).merge(own.gram(weights)).matrix(), 2 * gram)
        assert_allclose(own.quadratic(gram), np.diag(x @ gram @ x.T))
        assert_allclose(own.group_sums(groups, 2, weights), np.eye(2)[groups].T * weights @ x)


@pytest.mark.parametrize("model", MODELS)
def test_every_model_predicts_as_from_the_array(model):
    dense, data = table()
    classifies = response_of(bh.spec(model)) == "classes"
    formula = f"{'high' if classifies else 'events'} ~ m"
    formula = for_model(
        formula + " + x" * (model != "gam") + " + g" * (model != "mixed"), model, "g", "x"
    )
    fit, expected = bh.fit(formula, data, model), bh.fit(formula, dense, model)
    method = "predict_proba" if classifies else "predict"
    for one, rows in ((fit, data), (fit, dense), (expected, data)):
        assert_allclose(getattr(one, method)(rows), getattr(expected, method)(dense), atol=1e-7)


@pytest.mark.parametrize("kind", [sparse.csc_matrix, sparse.coo_array, sparse.lil_array])
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ m + g", {"vcov": "HC3", "weights": "w"}),
        ("y ~ x + m", {"cluster": "team"}),
        ("y ~ m + m:x + abs(m)", {}),
        ("y ~ m | team", {}),
    ],
)
def test_least_squares_has_the_same_errors_in_any_format(kind, formula, options):
    dense, data = table(kind=kind)
    fit, expected = bh.ols(formula, data, **options), bh.ols(formula, dense, **options)
    assert fit.terms == expected.terms
    assert_allclose(fit.coef, expected.coef, rtol=1e-9)
    assert_allclose(fit.std_error, expected.std_error, rtol=1e-9)


def test_a_full_set_of_indicators_is_aliased_with_the_intercept():
    dense, _ = table()
    indicators = sparse.csr_array(dense["g"][:, None] == np.unique(dense["g"]))
    with pytest.warns(bh.BetahatWarning, match=r"m\[7\]"):
        fit = bh.ols("y ~ m", dense | {"m": indicators})
    assert fit.r_squared == pytest.approx(bh.ols("y ~ g", dense).r_squared)


def test_a_missing_value_drops_its_row_and_an_infinite_one_is_refused():
    dense, _ = table()
    dense["m"][4, 2] = np.nan
    with pytest.warns(bh.BetahatWarning, match="Dropped 1 row"):
        fit = bh.ols("y ~ m", dense | {"m": sparse.csr_array(dense["m"])})
    with quietly():
        assert np.isnan(fit.predict({"m": sparse.csr_array(dense["m"])})).nonzero()[0] == [4]
    dense["m"][8, 0] = np.inf
    with pytest.raises(bh.BetahatError, match="'m' is infinite in row 9"):
        bh.ols("y ~ m", dense | {"m": sparse.csr_array(dense["m"])})


def test_it_is_cross_validated_and_saved(tmp_path):
    dense, data = table()
    found, expected = (bh.cross_validate("high ~ m", rows).metrics for rows in (data, dense))
    assert found == pytest.approx(expected)
    bh.save(fit := bh.ols("y ~ m", data), tmp_path / "fit.json")
    assert_array_equal(bh.load(tmp_path / "fit.json").predict(data), fit.predict(data))
