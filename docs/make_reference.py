"""Write docs/reference.md from the docstrings of the public names."""

import inspect
import re
from pathlib import Path

import betahat as bh
from betahat.models.discriminants.generative import GenerativeFit
from betahat.models.fit import Classifier, Fit
from betahat.models.knn import NeighborFit
from betahat.models.lda import LdaFit
from betahat.models.linear.fits import CoefficientFit

METHODS = {
    Fit: ["tidy", "glance", "predict", "predict_interval", "augment", "residuals"],
    Classifier: ["predict", "predict_proba", "probability", "with_threshold"],
    CoefficientFit: ["tidy", "test"],
    GenerativeFit: ["discriminant_scores"],
    LdaFit: ["boundary", "project"],
    NeighborFit: ["neighbors"],
}
NAMES = ["fit", "classifier", "linear_fit", "discriminant_fit", "lda_fit", "knn_fit"]
OWNERS = dict(zip(METHODS, NAMES, strict=True))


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
