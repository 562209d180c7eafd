"""Several fits on the same axes, from one call or from many: their colours, legend and title."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from matplotlib.axes import Axes

from betahat.base.errors import BetahatError, listing
from betahat.base.levels import Label, label_text
from betahat.models import registry
from betahat.models.specs import spec_of
from betahat.plot import canvas
from betahat.results.model import Model

# Two fits of one model and formula are told apart by any option, but these are always named.
_NAMED_OPTIONS = ("k", "tau", "penalty", "link")
_USUAL_LINKS = ("identity", "logit")
NUDGE = 0.12  # along a factor, from one fit's points to those of the next


@dataclass(frozen=True, eq=False)
class Layer:
    """What one fit or result adds to the axes, in words."""

    title: str = ""
    model: str = ""
    formula: str = ""
    options: Mapping[str, object] = field(default_factory=dict)
    name: str = ""  # the user's own
    notes: Sequence[str] = ()
    labels: tuple[str, str] = ("", "")  # of the x and y axes

    @classmethod
    def of(
        cls,
        model: Model,
        name: str = "",
        notes: Sequence[str] = (),
        labels: tuple[str, str] = ("", ""),
    ) -> "Layer":
        """Describe a fit."""
        options = {key: x for key, x in spec_of(model).options.items() if np.isscalar(x)}
        if model.has("tuning") and (tuning := registry.entry(model.name).tuning):
            value = model.statistics()[tuning.name]  # given or chosen
            options[tuning.name] = f"{value:.4g}" if isinstance(value, float) else value
        return cls(model.title, model.name, model.formula, options, name, notes, labels)

    @property
    def named_options(self) -> list[str]:
        """The options that a title gives."""
        return [x for x in _NAMED_OPTIONS if self.options.get(x) not in (None, *_USUAL_LINKS)]

    def settings(self, options: Sequence[str]) -> list[str]:
        """Write those of some options that it has."""
        return [f"{key}={self.options[key]}" for key in options if key in self.options]


class _Series(NamedTuple):
    layer: Layer
    name: str


# Kept by line, so that clearing the axes forgets them.
_SERIES: WeakKeyDictionary[Any, _Series] = WeakKeyDictionary()
_PLACES: WeakKeyDictionary[Axes, list[str]] = WeakKeyDictionary()  # what stands at 0, 1, ...


def layers(ax: Axes) -> list[Layer]:
    """List what has been drawn on the axes, in order."""
    return list(dict.fromkeys(_SERIES[line].layer for line in ax.lines if line in _SERIES))


def next_strokes(ax: Axes, count: int) -> list[dict[str, Any]]:
    """Return styles for `count` more lines, unlike those already there."""
    used = sum(line in _SERIES for line in ax.lines)
    return canvas.strokes(used + count)[used:]


def name_levels(ax: Axes, levels: Sequence[Label]) -> None:
    """Name the places along x, which must mean the same to every layer."""
    names = list(map(label_text, levels))
    if (earlier := _PLACES.get(ax, names)) != names and layers(ax):
        raise BetahatError(
            f"These axes have the levels {listing(earlier)}, and this has {listing(names)}. Draw "
            "them apart."
        )
    _PLACES[ax] = names
    canvas.name_ticks(ax.xaxis, levels)


def shared_rows(ax: Axes, names: Sequence[str]) -> tuple[list[int], list[str]]:
    """Return the row of each name, and all the rows' names. New ones follow earlier layers'."""
    earlier = _PLACES.get(ax, []) if layers(ax) else []
    _PLACES[ax] = every = list(dict.fromkeys([*earlier, *names]))
    return list(map(every.index, names)), every


def add(
    ax: Axes,
    layer: Layer,
    entries: Sequence[tuple[Any, str]],
    heading: str = "",
    *,
    always: bool = False,
    **place: Any,
) -> None:
    """Record a layer's lines, and give the axes a legend of every layer's if there are several."""
    _SERIES.update({line: _Series(layer, name) for line, name in entries})
    names = _names(layers(ax))
    found = ((line, _SERIES[line]) for line in ax.lines if line in _SERIES)
    keys = [(line, ": ".join(filter(None, (names[own.layer], own.name)))) for line, own in found]
    if always or len(keys) > 1:
        canvas.legend(ax, keys, heading if len(names) == 1 else "", **place)


def title(ax: Axes) -> str:
    """Say what all the layers share, since the legend has the rest."""
    first, *others = layers(ax)
    method, formula = "", first.formula * all(x.formula == first.formula for x in others)
    if all(x.title == first.title for x in others):
        shared = [key for key in first.named_options if key not in _varying([first, *others])]
        method = ", ".join([first.title, *first.settings(shared)])
    return ": ".join(filter(None, (method, formula)))


def labels(ax: Axes) -> tuple[str, str]:
    """Name the x and y axes by all that the layers measure along them."""
    x, y = (
        "; ".join(dict.fromkeys(filter(None, own)))
        for own in zip(*(layer.labels for layer in layers(ax)), strict=True)
    )
    return x, y


def notes(ax: Axes) -> list[str]:
    """Return the notes that all the layers share, and then the others with their layers' names."""
    names = _names(layers(ax))
    found: dict[str, list[str]] = {}
    for layer, name in names.items():
        for note in dict.fromkeys(filter(None, layer.notes)):
            found.setdefault(note, []).append(name)
    shared = [note for note, owners in found.items() if len(owners) == len(names)]
    return shared + [f"{' and '.join(found[note])}: {note}" for note in found if note not in shared]


def _varying(drawn: Sequence[Layer]) -> list[str]:
    options = dict.fromkeys(key for layer in drawn for key in layer.options)
    return [key for key in options if len({layer.options.get(key) for layer in drawn}) > 1]


def _names(drawn: Sequence[Layer]) -> dict[Layer, str]:
    """Name each layer by what sets it apart, or else by its place."""
    models, titles, formulas = (
        len({getattr(layer, part) for layer in drawn}) > 1 for part in ("model", "title", "formula")
    )
    one_response = len({layer.formula.partition("~")[0].strip() for layer in drawn}) == 1

    def describe(layer: Layer) -> str:
        words = [layer.model] if models else [layer.title] * titles
        words += layer.settings(layer.named_options if models else _varying(drawn))
        formula = layer.formula.partition("~")[2].strip() if one_response else layer.formula
        return ", ".join(filter(None, [*words, formula * formulas]))

    names = [layer.name or describe(layer) for layer in drawn]
    if any(names):
        names = [name or layer.model for name, layer in zip(names, drawn, strict=True)]
    if len(set(names)) < len(names):
        names = [f"{name} ({k})" if name else f"Fit {k}" for k, name in enumerate(names, 1)]
    return dict(zip(drawn, names, strict=True))
