"""Generalised linear, ordinal and weighted models in evaluation, comparison and selection."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import mixed, quietly, r_answers

import betahat as bh
from betahat.assess.cross_validation.out_of_fold import merge_across_fits
from betahat.base.errors import collecting_warnings, warn

RATE = "s ~ x + g + offset(log(m))"
ORDER = ["top", "mid", "low"]
NEGATIVE_BINOMIAL = bh.spec("glm", family="negative_binomial")
MODELS = [
    (RATE, bh.spec("poisson")),
    ("I(s^2) ~ x + g", NEGATIVE_BINOMIAL),
    ("w ~ x + g", bh.spec("glm", family="gamma", weights="m")),
    ("s ~ x", bh.spec("glm", family="tweedie", power=1.3)),
    ("b ~ x + g", bh.spec("glm", family="binomial", link="cloglog", weights="w")),
    ("s ~ x", bh.spec("glm", family="binomial", trials="m")),
    ("I(s / m) ~ x", bh.spec("glm", family="quasibinomial")),
    ("three ~ x + g", bh.spec("ordinal", order=ORDER)),
]


def with_folds():
    return mixed().with_columns(fold=np.arange(400) % 4)


@pytest.mark.parametrize(("formula", "spec"), MODELS)
def test_the_training_deviance_is_the_fits_own(formula, spec):
    fit = bh.fit(formula, mixed(), spec)
    is_precise = spec.options.get("weights") == "m" or "trials" in spec.options
    total = mixed()["m"].sum() if is_precise else 400
    assert_allclose(bh.evaluate(fit, mixed()).metrics["deviance"] * total, fit.deviance)


@pytest.mark.parametrize(("formula", "spec"), MODELS)
def test_cross_validation_equals_evaluating_refits(formula, spec):
    data = with_folds()
    found = bh.cross_validate(formula, data, spec, folds="fold").by_fold()
    for fold in range(4):
        fit = bh.fit(formula, data.filter(pl.col("fold") != fold), spec)
        expected = bh.evaluate(fit, data.filter(fold=fold)).metrics
        for name in {"deviance", *found.columns[2:]}:
            assert_allclose(found[name][fold], expected[name], rtol=1e-7)


@pytest.mark.parametrize(("formula", "spec"), MODELS)
def test_curves_and_the_bootstrap_take_every_model(formula, spec):
    curve = bh.learning_curve(formula, mixed(), spec, sizes=[0.7, 1], folds=3)
    assert curve.by == "deviance"
    assert np.isfinite(curve.held_out).all()
    fit = bh.fit(formula, mixed(), bh.spec(spec, vcov="HC0"))
    with quietly():
        spread = bh.bootstrap(fit, mixed(), replicates=60).tidy()["std_error"]
    assert_allclose(spread, fit.std_error, rtol=0.4)


def test_counts_with_an_exposure_are_compared_by_poissons_deviance():
    data = with_folds()
    with quietly():
        compared = bh.compare(RATE, data, folds="fold")
    assert compared.by == "deviance"
    others = {repr(NEGATIVE_BINOMIAL), "ridge", "lasso", "baseline"}
    assert set(compared.results) == {"poisson", *others}
    rate = bh.cross_validate("s ~ offset(log(m))", data, folds="fold")
    assert_allclose(compared.results["baseline"].metrics["deviance"], rate.metrics["deviance"])
    formulas = bh.compare(RATE, data, [RATE, "s ~ z + offset(log(m))"])
    assert formulas.best_spec.model == "poisson"


def test_models_are_never_ranked_by_deviances_of_different_families():
    formula, data = "I(s^2) ~ g", with_folds()
    quasi = bh.spec("glm", family="quasipoisson")
    shared = bh.compare(formula, data, [NEGATIVE_BINOMIAL, quasi, "poisson"])
    with_ols = bh.compare(formula, data, ["ols", NEGATIVE_BINOMIAL])
    assert (shared.by, with_ols.by) == ("deviance", "rmse")
    # Every one of these predicts its group's mean.
    for compared in (shared, with_ols):
        values = compared.tidy().filter(pl.col("model") != "baseline")["deviance"]
        assert_allclose(values, shared.results["poisson"].metrics["deviance"], rtol=1e-6)
        assert "Poisson" in str(compared)
    families = [bh.spec("glm", family=name) for name in ("gamma", "inverse_gaussian")]
    assert "deviance" not in bh.compare("w ~ x", data, families).tidy().columns
    assert "Gamma" in str(bh.compare("w ~ x", data, families, by="deviance"))


def test_ordered_classes_keep_their_order():
    spec = bh.spec("ordinal", order=ORDER)
    compared = bh.compare("three ~ x", mixed(), ["multinomial", spec])
    assert compared.by == "deviance"
    assert compared.results["multinomial"].confusion.classes == tuple(ORDER)
    alone = bh.cross_validate("three ~ x", mixed(), "multinomial")
    assert_allclose(compared.results["multinomial"].metrics["log_loss"], alone.metrics["log_loss"])


def test_an_impossible_response_is_refused_by_row():
    with pytest.raises(bh.BetahatError, match=r"zero or more.*row"):
        bh.evaluate(bh.poisson("s ~ x", mixed()), mixed().with_columns(s=-1))


def test_a_classifier_is_judged_with_sampling_weights():
    data, fit = mixed(), bh.logit("b ~ x", mixed())
    found = bh.evaluate(fit, data.with_columns(pl.col("w") * 1e-3), weights="w")
    given = {"truth": data["b"], "weights": data["w"]}
    roc = bh.roc(score=fit.probability(data), **given)
    assert found.on_training_rows
    assert_allclose(found.roc.auc_interval(), roc.auc_interval())
    assert_allclose(found.confusion.matrix, roc.confusion(0.5).matrix)
    assert_allclose(
        found.calibration.table(),
        bh.calibration(probability=fit.probability(data), **given).table(),
    )
    compared = bh.compare("b ~ x", data, weights="w")
    assert_allclose(compared.results["logit"].confusion.matrix.sum(), 400)


@pytest.mark.parametrize(
    ("name", "left", "spec"),
    [
        ("poisson", "s ~ offset(log(m)) +", bh.spec("auto")),
        ("negative_binomial", "I(s^2) ~", NEGATIVE_BINOMIAL),
        ("probit", "b ~", bh.spec("glm", family="binomial", link="probit")),
        ("ordinal", "three ~", bh.spec("ordinal", order=ORDER)),
    ],
)
def test_selection_matches_r(name, left, spec):
    fit = bh.select(f"{left} x + z + u + g + h", mixed(), spec)
    expected = r_answers("selection_glm")[name]
    assert {term.name for term in fit._model.design.layout.terms} == set(expected["terms"])
    assert_allclose(fit.aic, expected["aic"], rtol=1e-7)


@pytest.mark.parametrize(
    ("formula", "options", "name"),
    [
        ("s ~ x", {"model": "glm", "family": "quasipoisson"}, "Quasi-Poisson"),
        ("b ~ x", {"weights": "w"}, "sampling weights"),
    ],
)
def test_selection_needs_a_likelihood(formula, options, name):
    with pytest.raises(bh.BetahatError, match=f"needs a likelihood.*{name}"):
        bh.select(formula, mixed(), **options)


def test_warnings_are_grouped_by_kind_and_not_by_where_they_arise():
    warned = []
    for name in ("Age", "Town"):
        with collecting_warnings() as alerts:
            for message, kind in [(f"{name} is aliased.", "aliased"), ("It is exact.", None)]:
                warn(message, kind=kind)
        warned.append(alerts)
    assert merge_across_fits(warned, 3) == [
        "In 2 of 3 fits, for example: Age is aliased.",
        "In 2 of 3 fits: It is exact.",
    ]


def test_select_scores_an_ordinal_model_in_the_order_given():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 300))
    order = ["low", "mid", "high"]
    grade = np.array(order)[np.digitize(x + rng.logistic(size=300), [-1, 1])]
    data = {"grade": grade, "x": x, "noise": noise}
    path = bh.selection_path("grade ~ x + noise", data, "ordinal", order=order)
    fits = [bh.ordinal(f"grade ~ {terms}", data, order=order) for terms in ("x + noise", "x")]
    assert path.tidy()["aic"].to_list() == pytest.approx([fit.aic for fit in fits])
