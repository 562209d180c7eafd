"""Write docs/reference.md from the docstrings of the public names."""

import inspect
import re
from pathlib import Path

import betahat as bh
from betahat.models.knn import KnnFit
from betahat.models.lda import LdaFit
from betahat.models.logit import LogitFit
from betahat.models.model import Classifier, Fit

METHODS = {
    Fit: ["tidy", "glance", "predict", "predict_interval", "augment"],
    Classifier: ["predict", "predict_proba", "with_threshold"],
    LogitFit: ["tidy", "test"],
    LdaFit: ["discriminant_scores", "boundary", "project"],
    KnnFit: ["neighbors"],
}
OWNERS = dict(zip(METHODS, ["fit", "classifier", "logit_fit", "lda_fit", "knn_fit"], strict=True))


def entry(name: str, function: object) -> str:
    """Give one function its heading, signature without types, and docstring."""
    signature = inspect.signature(function)
    plain = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    signature = signature.replace(parameters=plain, return_annotation=signature.empty)
    prose, *sections = re.split(r"\n\n(?=\w+\n-{3,}\n)", inspect.getdoc(function))
    details = "\n\n```text\n" + "\n\n".join(sections) + "\n```" if sections else ""
    return f"### {name}\n\n`{name}{signature}`\n\n{prose}{details}"


def render() -> str:
    """Return the page."""
    public = {name: getattr(bh, name) for name in bh.__all__}
    parts = [
        "# Reference",
        "Made from the docstrings by `make docs`. See also [the estimators](sklearn.md).",
        "## Functions",
        *(entry(f"bh.{name}", f) for name, f in public.items() if inspect.isfunction(f)),
        "## Methods of fits",
        *(
            entry(f"{OWNERS[owner]}.{name}", getattr(owner, name))
            for owner, names in METHODS.items()
            for name in names
        ),
        "## Plots",
        *(entry(f"bh.plot.{name}", getattr(bh.plot, name)) for name in bh.plot.__all__),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(render(), encoding="utf-8")
