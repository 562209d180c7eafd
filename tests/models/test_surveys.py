"""Sampling weights, strata and subpopulations, against R's survey package."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import HERE, r_answers, standard_table

import betahat as bh

pytestmark = pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")

R = r_answers("surveys")
DESIGN = {"sampling_weights": "pw", "strata": "stype"}


def path_of(table):
    folder = HERE.parent / "examples/data" if table == "nhanes" else HERE / "data/standard"
    return folder / f"{table}.csv"


@pytest.fixture(scope="module")
def schools():
    return standard_table("apistrat")


@pytest.mark.parametrize("case", R["cases"], ids=lambda x: f"{x['formula']}, {x['family']}")
def test_fits_match_svyglm(case):
    data = bh.source(path_of(case["table"]), where=case["where"])
    family = {"family": case["family"]} | ({"link": "log"} if case["family"] == "gamma" else {})
    fits = [bh.glm(case["formula"], data, **family, **case["options"])]
    if case["family"] == "gaussian":
        fits.append(bh.ols(case["formula"], data, **case["options"]))
    for fit in fits:
        for name in ("estimate", "std_error", "p_value", "conf_low"):
            assert_allclose(fit.tidy()[name], case[name], rtol=1e-5, err_msg=name)
        joint = fit.test(case["term"])
        assert joint.df_residual == case["df"]
        assert_allclose(joint.p_value, case["joint"], rtol=1e-5)


def test_ordinal_matches_svyolr(schools):
    fit = bh.ordinal(
        "stype ~ ell + meals", schools, order=list("EHM"), sampling_weights="pw", cluster="dnum"
    )
    for name, expected in R["ordinal"].items():
        assert_allclose(fit.tidy()[name], expected, rtol=2e-3)  # R's Hessian is by differences


def test_groups_are_subpopulations(schools):
    found = bh.ols("api00 ~ 1", schools, by="awards", **DESIGN).tidy()
    for name, expected in R["by_awards"].items():
        assert_allclose(found[name], expected, rtol=1e-9)


@pytest.mark.parametrize("case", R["influence"], ids=lambda x: x["family"])
def test_influence_matches_svyglm_whatever_the_units_of_the_weights(schools, case):
    names = ["hat", "std_resid", "student_resid", "cooks_d"]
    found = []
    for rows in (schools, schools.with_columns(pl.col("pw") / pl.col("pw").mean())):
        fit = bh.glm(case["formula"], rows, case["family"], **DESIGN)
        found.append(fit.augment(rows).select(names))
    assert_allclose(found[0]["hat"][:5], case["hat"], rtol=1e-6)
    assert_allclose(*found, rtol=1e-8)


def test_check_does_not_advise_weights_that_a_survey_refuses(schools):
    fit = bh.ols("api00 ~ ell + meals + awards + stype", schools, **DESIGN)
    (finding,) = bh.check(fit, schools).findings
    assert "variance is unequal" in str(finding)
    assert "weights" not in str(finding)


def test_a_mean_alone_explains_nothing():
    fit = bh.ols("api00 ~ 1", standard_table("apiclus1"), sampling_weights="pw", cluster="dnum")
    assert fit.r_squared == fit.adj_r_squared == 0


def test_means_and_metrics_are_weighted(schools):
    fit = bh.ols("api00 ~ meals + awards", schools, **DESIGN)
    assert_allclose(bh.means(fit, schools, "awards").tidy()["estimate"], R["margins"], rtol=1e-9)
    errors = schools["api00"].to_numpy() - fit.predict(schools)
    mse = np.average(errors**2, weights=schools["pw"])
    assert_allclose(bh.evaluate(fit, schools).metrics["mse"], mse)
    curved = bh.ols("api00 ~ meals + I(meals^2)", schools, **DESIGN)
    slope = curved.coef[1] + 2 * curved.coef[2] * np.average(
        schools["meals"], weights=schools["pw"]
    )
    assert_allclose(bh.marginal_effects(curved, schools).tidy()["estimate"], slope, rtol=1e-6)


@pytest.mark.parametrize(
    ("model", "formula"),
    [
        ("ols", "api00 ~ ell"),
        ("robust", "api00 ~ ell"),
        ("poisson", "enroll ~ ell"),
        ("glm", "api00 ~ ell"),
        ("multinomial", "stype ~ ell"),
    ],
)
def test_the_scale_of_the_weights_changes_nothing(schools, model, formula):
    scaled = schools.with_columns(pl.col("pw") * 1e7)
    first, second = (bh.fit(formula, data, model, **DESIGN) for data in (schools, scaled))
    assert str(first) == str(second)
    assert "AIC" not in str(first)


def test_robust_weights_multiply_the_loss(schools):
    rows = schools.with_columns(copies=pl.col("pw").round())
    weighted = bh.robust("api00 ~ ell + meals", rows, sampling_weights="copies")
    repeated = bh.robust("api00 ~ ell + meals", rows, counts="copies")
    assert_allclose(weighted.coef, repeated.coef, rtol=5e-3)  # their medians interpolate apart


def test_prediction_intervals_ignore_a_rows_weight(schools):
    fit = bh.ols("api00 ~ 1", schools, **DESIGN)
    low = fit.predict_interval(schools, kind="prediction").to_numpy()[:, 1]
    assert np.ptp(low) == 0
    assert_allclose(fit.coef[0] - low[0], 1.97 * fit.glance()["sigma"][0], rtol=0.01)


@pytest.mark.parametrize("cluster", [None, "dnum"])
@pytest.mark.parametrize("kind", ["frame", "csv", "dask"])
def test_every_way_to_a_subpopulation_agrees(schools, cluster, kind):
    data = path_of("apistrat") if kind == "csv" else schools
    if kind == "dask":
        data = pytest.importorskip("dask.dataframe").from_pandas(schools.to_pandas(), npartitions=3)

    def errors(data):
        return bh.ols("log(api00) ~ ell", data, cluster=cluster, **DESIGN).tidy()["std_error"]

    inside = pl.col("meals") > 70
    expected = errors(bh.source(bh.source(data, where="meals > 20"), where="meals > 70"))
    assert_allclose(errors(schools.with_columns(pl.col("pw") * inside)), expected)
    assert_allclose(errors(schools.with_columns(pl.when(inside).then("ell"))), expected)
    assert not np.allclose(errors(schools.filter(inside)), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("cluster", [None, "dnum"])
def test_crude_estimates_of_a_subpopulation_keep_the_whole_design(schools, cluster):
    design, inside = {**DESIGN, "cluster": cluster}, pl.col("meals") > 70
    chosen, formula = bh.source(schools, where="meals > 70"), "api00 ~ ell + meals"
    expected = bh.ols("api00 ~ ell", chosen, **design).std_error[1]
    weightless = schools.with_columns(pl.col("pw") * inside)
    missing = schools.with_columns(pl.when(inside).then("meals"))
    cases = [(bh.ols(formula, data, **design), data) for data in (chosen, weightless, missing)]
    groups = bh.ols(formula, schools.with_columns(poor=inside), by="poor", **design)
    for fit, data in [*cases, (groups[True], schools.filter(inside))]:
        assert_allclose(bh.confounding(fit, data).crude_std_error[0], expected)


def test_absorbed_effects_have_the_errors_of_indicators(schools):
    absorbed = bh.ols("api00 ~ ell | awards", schools, **DESIGN).tidy()
    written = bh.ols("api00 ~ ell + awards", schools, **DESIGN).tidy().filter(term="ell")
    for name in ("std_error", "p_value"):
        assert_allclose(absorbed[name], written[name])


def test_a_stratum_with_one_cluster_is_refused_by_name(schools):
    rows = schools.with_columns(pl.when(stype="H").then(0).otherwise("dnum").alias("dnum"))
    with pytest.raises(bh.BetahatError, match="only one cluster in 'H'"):
        bh.ols("api00 ~ ell", rows, cluster="dnum", **DESIGN)
    assert bh.ols("api00 ~ ell", bh.source(rows, where='stype != "H"'), cluster="dnum", **DESIGN)


def test_too_many_terms_for_the_design_leave_no_tests():
    design = {"sampling_weights": "weight", "strata": "stratum", "cluster": "psu"}
    rows = pl.read_csv(path_of("nhanes")).drop_nulls()
    with pytest.warns(bh.BetahatWarning, match="16 degrees of freedom"):
        fit = bh.ols("high_cholesterol ~ age * race + sex", rows, **design)
    assert fit.tidy()["p_value"].is_nan().all()
    assert fit.tidy()["std_error"].is_finite().any()
    assert str(fit) and str(bh.check(fit, rows))


def test_folds_keep_whole_the_clusters_that_strata_number_alike():
    rows = pl.read_csv(path_of("nhanes")).drop_nulls()[::4]
    design = {"sampling_weights": "weight", "strata": "stratum", "cluster": "psu"}
    found = bh.cross_validate(
        "high_cholesterol ~ sex", rows, "logit", predictions=True, **design
    ).predictions
    held = rows[found["row"]].with_columns(found["fold"])
    assert held["fold"].n_unique() == 10
    assert held.group_by("stratum", "psu").agg(pl.col("fold").n_unique())["fold"].max() == 1
    assert_allclose(found["weight"] / found["weight"].sum(), held["weight"] / held["weight"].sum())


def test_compare_scores_by_the_weights_and_refits_with_the_design(schools):
    model = bh.spec("poisson", cluster="dnum", **DESIGN)
    found = bh.compare("enroll ~ meals + offset(log(api00))", schools, {"survey": model})
    direct = bh.fit("enroll ~ meals + offset(log(api00))", schools, model)
    assert found.refit(schools, "survey").tidy().equals(direct.tidy())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: bh.ols("api00 ~ ell", d, weights="pw", strata="stype"), "Leave weights= out"),
        (lambda d: bh.ols("api00 ~ ell", d, vcov="HC3", **DESIGN), "follow the survey's design"),
        (lambda d: bh.ols("api00 ~ ell", d, cluster=["dnum", "awards"], **DESIGN), "first stage"),
        (lambda d: bh.mixed("api00 ~ (1 | dnum)", d, sampling_weights="pw"), "would bias"),
        (lambda d: bh.gam("api00 ~ s(ell)", d, sampling_weights="pw"), "would bias"),
        (lambda d: bh.select("api00 ~ ell", d, **DESIGN), "none for sampling weights"),
        (lambda d: bh.bootstrap(bh.ols("api00 ~ ell", d, **DESIGN), d), "within strata"),
    ],
)
def test_what_a_design_rules_out_is_refused(schools, call, message):
    with pytest.raises(bh.BetahatError, match=message):
        call(schools)


@pytest.mark.parametrize("value", [-1, "heavy"])
def test_a_bad_column_of_weights_is_called_by_its_option(schools, value):
    rows, fit = schools.with_columns(pw=pl.lit(value)), bh.ols("api00 ~ ell", schools, **DESIGN)
    with pytest.raises(bh.BetahatError, match=r"^sampling_weights='pw'"):
        bh.ols("api00 ~ ell", rows, **DESIGN)
    if value == -1:
        with pytest.raises(bh.BetahatError, match=r"^sampling_weights='pw'"):
            bh.evaluate(fit, rows)


def test_compare_refits_a_subpopulation_with_the_whole_design(schools):
    poor, model = bh.source(schools, where="meals > 70"), bh.spec("ols", cluster="dnum", **DESIGN)
    refitted = bh.compare("api00 ~ ell", poor, {"survey": model}).refit(poor, "survey")
    assert_allclose(refitted.std_error, bh.fit("api00 ~ ell", poor, model).std_error)
