"""Each stated limit is refused before anything large is allocated."""

import subprocess
import sys

import pytest

SCRIPT = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
import numpy as np
import betahat as bh
from betahat.models.registry import MODELS
from betahat.models.registry import entry

n = 60_000
rng = np.random.default_rng(0)
data = {f"x{j}": rng.normal(size=n) for j in range(40)}
data |= {"id": np.char.add("row", np.arange(n).astype(str)), "y": np.arange(n) % 2}
data |= {"g": np.arange(n) % 3001, "h": np.arange(n) % 2999, "k": np.arange(n) % 900}
CLASSIFIERS = [name for name in MODELS if entry(name).response == "classes"]
UNPENALIZED = [name for name in MODELS if not entry(name).is_penalized]
for formula, models, words in [
    ("y ~ x0 + id", UNPENALIZED, "ID column"),
    ("y ~ .", MODELS, "- id"),
    ("y ~ C(x0)", UNPENALIZED, "10,000 levels"),
    ("id ~ x0", [*CLASSIFIERS, "auto"], "1,000 classes"),
    ("x0 ~ x1", ["multinomial", "lda"], "1,000 classes"),
    ("y ~ C(g) * C(h)", ["ols", "logit"], "10,000 coefficients"),
    ("y ~ C(g) * C(h)", ["lasso"], "1,000,000 coefficients"),
    ("k ~ C(g)", ["multinomial"], "10,000 coefficients"),
    ("y ~ " + "*".join(f"x{j}" for j in range(40)), ["ols"], "10,000"),
    ("y ~ " + "(" * 5000 + "x0" + ")" * 5000, ["ols"], "100"),
    ("y ~ " + "x0 + " * 30_000 + "x1", ["ols"], "100,000"),
]:
    for model in models:
        try:
            own = {"mixed": " + (1 | k)", "gam": " + s(x1)", "iv": " | x1 ~ x2"}.get(model, "")
            bh.fit(formula + own, data, model)
        except bh.BetahatError as refusal:
            assert words in str(refusal), (formula[:40], model, str(refusal))
        else:
            raise AssertionError(f"{model} took {formula[:40]}")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_limits_are_refused_under_a_memory_cap():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
