"""Arguments and columns of another type than expected."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from support import mixed

import betahat as bh


@pytest.mark.parametrize("value", ["no", None, np.arange(3)])
def test_a_flag_must_be_true_or_false(value):
    fit = bh.logit("b ~ x", mixed())
    for call in (
        lambda: bh.logit("b ~ x", mixed(), firth=value),
        lambda: fit.tidy(exponentiate=value),
        lambda: bh.profile_intervals(fit, mixed(), exponentiate=value),
        lambda: bh.cross_validate("b ~ x", mixed(), predictions=value),
    ):
        with pytest.raises(bh.BetahatError, match="True or False"):
            call()


@pytest.mark.parametrize(
    "call",
    [
        lambda: bh.logit("b ~ x", mixed(), positive=np.arange(3)),
        lambda: bh.cross_validate(["b ~ x"], mixed()),
        lambda: bh.cross_validate("b ~ x", mixed(), time=np.arange(3)),
        lambda: bh.lda("b ~ x", mixed()).tidy(level=95),
    ],
)
def test_other_wrong_arguments_are_refused(call):
    with pytest.raises(bh.BetahatError):
        call()


@pytest.mark.parametrize("codes", [["3", "1"], pd.Categorical([3, 1], [3, 9, 1])])
def test_numbers_that_are_only_labels_may_come_back_as_text_or_categories(codes):
    data = {"y": [1, 2, 4, 3, 5, 9], "g": [1, 1, 2, 2, 3, 3]}
    fit, new = bh.ols("y ~ C(g)", data), pd.DataFrame({"g": codes})
    assert_array_equal(fit.predict(new), fit.predict({"g": [3, 1]}))
    for right in ("g", "C(g > 1)", "C(g) + offset(g)"):
        with pytest.raises(bh.BetahatError, match="fitted with numbers"):
            bh.ols(f"y ~ {right}", data).predict(new)


UNORDERED = ["multinomial", "lda", "qda", "naive_bayes", "knn"]


@pytest.mark.parametrize("model", [*UNORDERED, bh.spec("ridge", family="multinomial")], ids=str)
@pytest.mark.parametrize(("n_values", "rows_each", "unit"), [(8, 3, 0.1), (30, 3, 1), (30, 9, 0.1)])
def test_a_measurement_is_not_taken_for_classes(model, n_values, rows_each, unit):
    y = np.repeat(np.arange(n_values), rows_each) * unit
    rows = {"y": y, "x": np.random.default_rng(0).normal(size=len(y))}
    with pytest.raises(bh.BetahatError, match=r"looks like a measurement.*C\(y\)"):
        bh.fit("y ~ x", rows, model)
    assert len(bh.fit("C(y) ~ x", rows, model).classes) == n_values


@pytest.mark.parametrize("style", ["{:.2f}", '"${:,.2f}"'])
def test_a_measurement_in_a_file_is_not_taken_for_classes(style, tmp_path):
    lines = (f"{style.format(99.5 * k)},{k}" for k in range(20))
    (tmp_path / "d.csv").write_text("\n".join(["y,x", *lines]))
    with pytest.raises(bh.BetahatError, match="looks like a measurement"):
        bh.knn("y ~ x", tmp_path / "d.csv")


@pytest.mark.parametrize(("n_values", "rows_each", "unit"), [(8, 3, 1), (30, 5, 1), (21, 5, 0.5)])
def test_codes_and_scales_are_classes(n_values, rows_each, unit):
    y = np.repeat(np.arange(n_values), rows_each) * unit
    assert len(bh.knn("y ~ x", {"y": y, "x": y}).classes) == n_values
