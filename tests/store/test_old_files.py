"""Files saved by any release open in this one, and mean the same."""

import json

import numpy as np
import pytest
from store.make_fixtures import SAVED, figures, stored_fields

import betahat as bh
from betahat.models.registry import MODELS
from betahat.store.upgrades import VERSION


@pytest.mark.parametrize(
    "path",
    sorted(SAVED.glob("v*/*.model.json")),
    ids=lambda path: f"{path.parent.name}/{path.stem}",
)
def test_a_saved_file_predicts_and_reports_as_it_did(path):
    expected = json.loads(path.with_name(path.name.replace(".model.", ".expected.")).read_text())
    found = figures(bh.load(path))
    if path.parts[-2:] == ("v1", "logit_hc3.model.json"):
        # Version 1's overall test ignored robust errors. With one slope, Wald's is that slope's.
        expected["glance.statistic"] = [expected["tidy.statistic"][1] ** 2]
        expected["glance.p_value"] = expected["tidy.p_value"][1:]
    for name in ("anova.deviance", "anova_II.deviance"):
        if set(expected.get(name, ())) == {None}:  # Wald's tests have no such column
            assert name not in found
            del expected[name]
    for name, values in expected.items():
        if any(isinstance(value, float) for value in values):
            # Profiles and refits are iterated only so far.
            rtol = 1e-6 if name.startswith(("profile", "anova")) else 1e-9
            actual, wanted = np.array(found[name], float), np.array(values, float)
            np.testing.assert_allclose(actual, wanted, rtol=rtol, atol=1e-11, err_msg=name)
        else:
            assert found[name] == values, name
    if "augment.hat" in expected:
        assert "augment_shuffled.hat" not in found


@pytest.mark.parametrize("model", MODELS)
def test_stored_fields_change_only_with_the_format_version(model):
    folder = SAVED / f"v{VERSION}"
    assert (folder / f"{model}.model.json").exists(), "Add a case to make_fixtures.py and run it."
    assert stored_fields(model) == json.loads((folder / f"{model}.fields.json").read_text()), (
        "Add a step to store/upgrades.py, and run tests/store/make_fixtures.py."
    )


def test_an_old_model_of_a_text_file_strips_the_labels_of_a_frame():
    # y ~ I(g == 'a'), fitted to a CSV file in which " a" has a mean of 2 and " b" of 7.
    fit = bh.load(SAVED.parent / "padded_csv_v3.json")
    assert fit.predict({"g": [" a", "a", " b"]}) == pytest.approx([2, 2, 7])
