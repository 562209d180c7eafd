"""LDA, QDA and naive Bayes against R, the textbook and their definitions."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special, stats
from support import in_batches, mixed, quietly, r_answers, textbook

import betahat as bh
from betahat.base.errors import LimitError

GAUSSIAN = ["lda", "qda"]
GENERATIVE = [*GAUSSIAN, "naive_bayes"]
CELLS = ("tn", "fn", "fp", "tp")


def cells(truth, predicted):
    table = bh.confusion(truth, predicted)
    return [getattr(table, cell) for cell in CELLS]


@pytest.mark.parametrize("batch_rows", [13, 400])
@pytest.mark.parametrize("case", r_answers("classifiers"), ids=lambda c: c["model"] + c["formula"])
def test_matches_r(case, batch_rows):
    data = in_batches(mixed(), batch_rows)
    fit, new = bh.fit(case["formula"], data, case["model"], **dict(case["options"])), mixed()[:12]
    assert_allclose(fit.predict_proba(new), case["proba"], rtol=1e-9)
    for name in case.keys() & {"priors", "means", "shares", "log_determinants"}:
        assert_allclose(getattr(fit._model, name), case[name], rtol=1e-9, atol=1e-13, err_msg=name)
    if case["model"] == "lda":
        signs = np.sign(fit.scaling[0] * case["scaling"][0])
        assert_allclose(fit.scaling * signs, case["scaling"], rtol=1e-8)
        assert_allclose(fit.project(new) * signs, case["projected"], rtol=1e-8)


@pytest.mark.parametrize(
    "name", ["lda_balance_student", "lda_balance_income_student", "qda_balance_student"]
)
def test_textbook_default_tables(name):
    data, entry = bh.example("default"), textbook()["default"][name]
    model, *terms = name.split("_")
    fit = bh.fit("default ~ " + " + ".join(terms), data, model)
    for threshold in (0.5, 0.2):
        expected = [entry[f"confusion_{threshold}"][cell] for cell in CELLS]
        assert cells(data["default"], fit.predict(data, threshold)) == expected
    auc = bh.roc(data["default"], fit.predict_proba(data)[:, 1]).auc
    assert auc == pytest.approx(entry["auc"], rel=1e-9)


@pytest.mark.parametrize("model", GAUSSIAN)
def test_textbook_smarket_lab(model):
    data, entry = bh.example("smarket"), textbook()["smarket"][model]
    fit, test = bh.fit("Direction ~ Lag1 + Lag2", data[:998], model), data[998:]
    assert_allclose(fit.priors, list(entry["prior"].values()))
    assert_allclose(fit.means, [list(means.values()) for means in entry["means"].values()])
    assert_allclose(fit.predict_proba(test)[:20, 0], entry["posterior_down_test_first20"])
    expected = [entry["confusion_test"][cell] for cell in CELLS]
    assert cells(test["Direction"], fit.predict(test)) == expected
    if model == "lda":
        assert_allclose(fit.scaling[:, 0], list(entry["scaling_ld1"].values()))


def test_two_class_direction_is_that_of_least_squares():
    formula, data = "default ~ balance + income + student", bh.example("default")
    fit, slopes = bh.lda(formula, data), bh.ols(formula, data).coef[1:]
    for direction in (fit.scaling[:, 0], fit.boundary()["estimate"].to_numpy()[1:]):
        assert_allclose(direction / direction[0], slopes / slopes[0], rtol=1e-9)


def test_boundary_gives_the_log_odds():
    data = mixed()
    fit = bh.lda("three ~ x + z", data, priors={"low": 0.2, "mid": 0.5, "top": 0.3})
    table, logs = fit.boundary("mid"), np.log(fit.predict_proba(data))
    assert table["class"].to_list() == ["low"] * 3 + ["top"] * 3
    coef = table["estimate"].to_numpy().reshape(2, 3)
    odds = coef[:, 0] + data["x", "z"].to_numpy() @ coef[:, 1:].T
    assert_allclose(odds, logs[:, [0, 2]] - logs[:, [1]], atol=1e-12)


def test_projection_needs_class_means_that_differ():
    with pytest.raises(bh.BetahatError, match="no discriminant"):
        bh.lda("b ~ 1", mixed()).project(mixed())


def by_definition(model, x, y, new, shrinkage=0.0):
    """Return log posteriors from SciPy's normal density."""
    groups = [x[y == label] for label in np.unique(y)]
    pooled = sum((len(g) - 1) * np.cov(g.T) for g in groups) / (len(x) - len(groups))
    logs = []
    for group in groups:
        own = pooled if model == "lda" else np.cov(group.T)
        own = np.diag(own.diagonal()) if model == "naive_bayes" else own
        own = (1 - shrinkage) * own + shrinkage * np.diag(pooled.diagonal())
        logs.append(stats.multivariate_normal(group.mean(0), own).logpdf(new) + np.log(len(group)))
    return special.log_softmax(np.array(logs).T, axis=1)


def blobs(n_rows, n_columns, n_classes=3):
    rng = np.random.default_rng(n_rows)
    y = np.arange(n_rows) % n_classes
    return rng.normal(size=(n_rows, n_columns)) + rng.normal(size=(n_classes, n_columns))[y], y


@pytest.mark.parametrize("shape", [(90, 4), (15, 30), (30_000, 20, 30)])
@pytest.mark.parametrize("model", GAUSSIAN)
def test_shrinkage_follows_its_formula(model, shape):
    x, y = blobs(*shape)
    fit = bh.fit("y ~ x", {"x": x, "y": y}, model, shrinkage=0.3)
    expected = np.exp(by_definition(model, x, y, x[:15], 0.3))
    assert_allclose(fit.predict_proba({"x": x[:15]}), expected, rtol=1e-9)


@pytest.mark.parametrize("model", GENERATIVE)
def test_far_tails_keep_their_digits(model):
    x, y = blobs(300, 3)
    fit, new = bh.fit("y ~ x", {"x": x, "y": y}, model), np.outer([10, 30, -1e3, 1e8], [1, -1, 2])
    expected = by_definition(model, x, y, new)
    with quietly():
        assert_allclose(fit.predict_proba({"x": new}), np.exp(expected), rtol=1e-9, atol=1e-300)
        scores = fit.discriminant_scores({"x": new[:3]})
    assert_allclose(special.log_softmax(scores, axis=1), expected[:3], rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("model", ["qda", "naive_bayes"])
def test_overflow_is_refused(model):
    with pytest.raises(bh.BetahatError, match="row 2"):
        bh.fit("b ~ x + z", mixed(), model).predict({"x": [50, 1e200], "z": [1, 1]})


@pytest.mark.parametrize("model", GENERATIVE)
def test_a_distant_class_leaves_the_others_exact(model):
    x, y = blobs(300, 2)
    x[y == 2, 0] += 1e7
    fit = bh.fit("y ~ x", {"x": x, "y": y}, model)
    assert_allclose(fit.predict_proba({"x": x}), np.exp(by_definition(model, x, y, x)), rtol=1e-6)


@pytest.mark.parametrize("model", ["qda", "naive_bayes"])
@pytest.mark.parametrize("distance", [2, 1e3, 1e7])
def test_a_distant_class_keeps_the_digits_of_its_variance(model, distance):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(900, 3)), rng.integers(3, size=900)
    x[y == 2, 1] += distance
    found = bh.fit("y ~ x", {"x": x, "y": y}, model).tidy()["std_dev"].to_numpy()[6:]
    assert_allclose(found, (x[y == 2] - [0, distance, 0]).std(axis=0, ddof=1), rtol=1e-13)


@pytest.mark.parametrize("model", GAUSSIAN)
def test_nearly_collinear_columns_lose_no_accuracy(model):
    data = mixed().with_columns(close=pl.col("x") + 1e-7 * pl.col("u"))
    expected = bh.fit("three ~ x + u", data, model).predict_proba(data)
    assert_allclose(bh.fit("three ~ x + close", data, model).predict_proba(data), expected, 1e-5)


@pytest.mark.parametrize("extra", [pl.col("x") + pl.col("z") + 1.7e9, pl.lit(0.1)])
@pytest.mark.parametrize("model", GAUSSIAN)
def test_collinear_column_is_named_and_left_out(model, extra):
    data = mixed().with_columns(extra=extra)
    with pytest.warns(bh.BetahatWarning, match="'extra'"):
        fit = bh.fit("three ~ x + z + extra + g", data, model)
    expected = bh.fit("three ~ x + z + g", data, model).predict_proba(data)
    assert_allclose(fit.predict_proba(data), expected, rtol=1e-9)
    broken = data[:20].with_columns(pl.col("extra") + (pl.int_range(20) == 0))
    with pytest.warns(bh.BetahatWarning, match="1 row as missing"):
        assert np.isnan(fit.predict_proba(broken)[:, 0]).tolist() == [True] + [False] * 19


@pytest.mark.parametrize("flag", [0.1 * pl.col("b") + 7, pl.col("b") - pl.col("x")])
@pytest.mark.parametrize("model", GAUSSIAN)
def test_constant_within_classes_is_refused_and_shrinkage_is_a_way_out(model, flag):
    data = mixed().with_columns(flag=flag)
    with pytest.raises(bh.BetahatError, match=r"'flag' is constant within.*shrinkage"):
        bh.fit("b ~ x + flag", data, model)
    with quietly():
        fit = bh.fit("b ~ x + flag", data, model, shrinkage=1e-5)
    assert fit.predict(data).tolist() == data["b"].to_list()


def test_qda_names_the_class_at_fault():
    data = mixed().with_columns(pl.col("z") * (pl.col("three") != "top"))
    with pytest.raises(bh.BetahatError, match="'z' is constant within class 'top'"):
        bh.qda("three ~ x + z", data)
    small = mixed().with_columns(rare=pl.int_range(400) < 3)
    with pytest.raises(bh.BetahatError, match=r"True is too small.*shrinkage"):
        bh.qda("rare ~ x + z + u", small)


def test_naive_bayes_floors_variances_and_ignores_constants():
    data = mixed().with_columns(flag=pl.col("b") * 1e-9, same=0.1)
    with pytest.warns(bh.BetahatWarning, match="'flag'|'same'"):
        fit = bh.naive_bayes("b ~ x + flag + same", data)
    assert fit.predict(data).tolist() == data["b"].to_list()
    assert len(fit.notes) == 2


def test_naive_bayes_gives_a_lone_row_the_pooled_variance():
    with pytest.warns(bh.BetahatWarning, match="one row.*'c'"):
        fit = bh.naive_bayes("y ~ x", {"x": [0, 2, 5, 9, 20], "y": list("aabbc")})
    assert_allclose(fit._model.variances[:, 0], [2, 8, 5])


@pytest.mark.parametrize("model", GENERATIVE)
def test_priors_only_reweight_the_posterior(model):
    data = mixed()
    plain = bh.fit("b ~ x + g", data, model)
    expected = plain.predict_proba(data) / plain.priors * [0.9, 0.1]
    found = bh.fit("b ~ x + g", data, model, priors={1: 0.1, 0: 0.9}).predict_proba(data)
    assert_allclose(found, expected / expected.sum(axis=1, keepdims=True))
    assert not bh.fit("b ~ x", data, model, priors={1: 0, 0: 1}).predict(data).any()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"priors": [0.5, 0.5]}, "map each class"),
        ({"priors": {0: 1.0}}, "leaves out 1"),
        ({"priors": {0: 0.5, 1: 0.6}}, "sum to 1"),
        ({"priors": {0: 0.5, 2: 0.5}}, "not among"),
        ({"priors": {0: -1, 1: 2}}, "between 0 and 1"),
        ({"shrinkage": "auto"}, "between 0 and 1"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(bh.BetahatError, match=words):
        bh.lda("b ~ x", mixed(), **options)


def test_absurd_sizes_are_refused_by_name():
    rows = np.arange(5_000)
    data = {"y": rows % 1_000, "two": rows % 2, "id": rows.astype(str)}
    with pytest.raises(LimitError, match="'id'"):
        bh.qda("y ~ id", data, shrinkage=0.5)
    with pytest.raises(bh.BetahatError, match=r"'id'.*ID column"):
        bh.lda("two ~ id", data)


@pytest.mark.parametrize("model", GAUSSIAN)
def test_batches_that_lack_a_class_merge_to_the_whole_fit(model):
    data = mixed().sort("three")
    whole, merged = (bh.fit("three ~ x + g", rows, model) for rows in (data, in_batches(data, 50)))
    assert_allclose(merged.predict_proba(data), whole.predict_proba(data))


def test_naive_bayes_keeps_a_small_variance_beside_a_huge_one():
    x = np.random.default_rng(0).normal(size=(3, 50)) * [[1e7], [1], [1e-3]]
    fit = bh.naive_bayes("k ~ x", {"k": np.repeat(list("abc"), 50), "x": x.ravel()})
    assert_allclose(fit.tidy()["std_dev"], x.std(axis=1, ddof=1), rtol=1e-6)


@pytest.mark.parametrize("terms", ["x + a + b", "x:a + b"])
def test_qda_on_large_factors_has_each_class_s_own_covariance(terms):
    rng = np.random.default_rng(3)
    y = rng.integers(3, size=900)
    data = {"y": y, "x": rng.normal(size=900) + 1e7 * y, "n": rng.integers(1, 4, size=900)}
    data |= {name: rng.choice(list("pqrstuvw"), 900) for name in "ab"}
    fit = bh.qda(f"y ~ {terms}", data, counts="n", shrinkage=0.5)
    x, (a, b) = data["x"][:, None], (data[k][:, None] == list("pqrstuvw") for k in "ab")
    columns = np.hstack([b, x * a] if ":" in terms else [x, a, b])
    owns = [np.cov(columns[y == code].T, fweights=data["n"][y == code]) for code in range(3)]
    pooled = np.average(owns, axis=0, weights=np.bincount(y, data["n"]) - 1).diagonal()
    scales = np.sqrt(np.outer(pooled, pooled))
    assert_allclose(fit.covariances / scales, (owns + np.diag(pooled)) / 2 / scales, atol=1e-9)


@pytest.mark.parametrize("far_classes", [[0, 1, 2], [1]])
def test_a_sparse_column_far_from_zero_keeps_its_digits(far_classes):
    rng, y = np.random.default_rng(0), np.arange(300) % 3
    x = rng.normal(size=(300, 3)) * (rng.random((300, 3)) < 0.5)
    x[:, 0] = (rng.normal(size=300) + 1e6) * np.isin(y, far_classes)
    fit = bh.lda("y ~ x", {"y": y, "x": sparse.csr_array(x)})
    means = np.array([x[y == code].mean(axis=0) for code in range(3)])
    assert_allclose(fit.means, means, rtol=1e-12)
    assert_allclose(fit.covariance, (x - means[y]).T @ (x - means[y]) / 297, atol=1e-9)
