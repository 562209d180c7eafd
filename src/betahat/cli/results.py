"""The parts of the commands' results, as they are printed or given as JSON."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from betahat.base.display import Grid, Summary
from betahat.cli import output
from betahat.cli.flags import AimFlags

if TYPE_CHECKING:
    from betahat.assess.cross_validation.compare import Comparison
    from betahat.assess.evaluation import Evaluation
    from betahat.results.fit import Fit
    from betahat.results.model import Model


def as_ratios(fitted: "Fit") -> tuple[Summary, dict[str, Any]]:
    """Return the summary, and the parts of the JSON result, with the estimates exponentiated."""
    import numpy as np

    from betahat.results.linear_fits import linear_model_of
    from betahat.vcov.wald import estimates_grid

    model = linear_model_of(fitted, "--exponentiate", absorbed=True)
    columns, summary = model.as_ratios(model.tidy_columns(), True), fitted.summary()
    caption = f"Exponentiated, so that each slope is its {model.ratio}"
    if model.has("wald"):
        grid = replace(
            estimates_grid(columns, model.wald.df), caption=f"{caption}; std_error is not"
        )
    else:
        kept = np.flatnonzero(model.coef)
        grid = Grid({name: [own[k] for k in kept] for name, own in columns.items()}, caption)
    parts = {"tidy": output.rows_of(columns), "ratio": model.ratio}
    return replace(summary, grids=[grid, *summary.grids[1:]]), parts


def rates_at(compared: "Comparison", threshold: float, aims: AimFlags) -> dict[str, float]:
    """Return the best model's out-of-fold rates at a threshold, and any cost."""
    from betahat.metrics.confusion_matrix import Costs

    return Costs(aims.cost_fp, aims.cost_fn).rates(compared.roc().confusion(threshold))


def described(fitted: "Fit") -> dict[str, Any]:
    """Give a fit as a JSON result."""
    model = fitted._model
    result = {**identity(fitted), "glance": model.statistics(), **tidy_and_notes(model)}
    return result | {name: output.rows_of(table) for name, table in model.other_tables().items()}


def identity(fitted: "Fit") -> dict[str, Any]:
    """Say which model a JSON result is about."""
    from betahat.results.model import has_classes

    names = {"model": fitted.model, "formula": fitted.formula}
    if not has_classes(model := fitted._model):
        return names
    return names | {
        "classes": model.classes,
        "positive": model.positive,
        "threshold": model.threshold,
    }


def tidy_and_notes(result: "Model | Evaluation | Comparison") -> dict[str, Any]:
    """Give the parts that every JSON result has."""
    rows, notes = output.rows_of(result.tidy_columns()), map(output.with_flags, result.notes)
    return {"tidy": rows, "notes": list(notes)}
