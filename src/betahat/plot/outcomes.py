"""What a fit's predictions and coefficients are about, for plots and reports to name them."""

from betahat.base.levels import Label, label_text, positive_index
from betahat.results.linear_model import LinearModel
from betahat.results.model import Model, has_classes


def outcome_name(model: Model) -> str:
    """Name what a fit predicts."""
    design = model.design
    name, levels = design.response.expr.text, design.response.levels
    if has_classes(model):
        if design.roles.paired:
            return "Probability of a success"
        if design.roles.trials:
            return f"{name} / {design.roles.trials}"
        if model.positive is None:
            return "Probability"
        return f"Probability of {_event(name, model.positive)}"
    if levels:
        return f"Share with {_event(name, levels[positive_index(levels)])}"
    return name


def _event(response: str, label: Label) -> str:
    """Write that a response has a label; a condition that is true reads best as itself."""
    if label is True and response.startswith("I("):
        return response[2:-1]
    return f"{response} = {label_text(label)}"


def baseline(model: LinearModel) -> Label:
    """Return the class that a model with an equation for each other class compares them with."""
    return next(label for label in model.mean_labels if label not in model.equation_labels)


def has_cutpoints(model: LinearModel) -> bool:
    """Whether one equation serves all the classes, which cutpoints then divide in order."""
    return bool(model.mean_labels) and not model.equation_labels
