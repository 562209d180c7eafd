"""Draw default.png, beside this script."""

from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image

import betahat as bh

data = bh.example("default")
formula = "default ~ balance + student"
figure, (left, right) = plt.subplots(
    1, 2, figsize=(9.6, 4), width_ratios=[4, 3], layout="constrained"
)
bh.plot.fitted(bh.logit(formula, data), data, ax=left)
bh.plot.roc(bh.compare(formula, data, ["logit", "naive_bayes", "knn"]), ax=right)

path = Path(__file__).with_suffix(".png")
figure.savefig(path, dpi=130)
Image.open(path).convert("RGB").quantize(256).save(path, optimize=True)
