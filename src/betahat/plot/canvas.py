"""Axes, colours and labels. Every piece of a user's text reaches a figure through here."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise, takewhile
from textwrap import fill
from typing import Any, TypeVar

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import AutoLocator

from betahat.base.display import printable
from betahat.base.errors import BetahatError
from betahat.base.keywords import at_most
from betahat.base.levels import Label, label_text
from betahat.results.fit import Fit
from betahat.results.linear_fits import linear_model_of
from betahat.results.linear_model import LinearModel

T = TypeVar("T")

MOST_DRAWN = 1_000  # fits, results or predictors in one figure
# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#F0E442")
BLUE, ORANGE = COLOURS[:2]
GREY = "#707070"
GUIDE: dict[str, Any] = {"color": GREY, "linewidth": 0.8, "linestyle": ":", "zorder": 1}
# Neither mathtext nor TeX may read a name such as "$ per $".
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
SIZE = (6.0, 4.2)
_WIDE = 11.0

_DASHES = ("-", "--", "-.", ":")
_MARKERS = "o^sDvPX<>*"
_MOST_ENTRIES = 12
_NOTE = "note"  # marks the text under the axes, which a later plot on them replaces
_LEAST_LINE = 7.5  # in points, from one name on an axis to the next


class _ShownOnce(Figure):
    """A notebook shows open figures as well as a cell's value, which would make two copies."""

    def _repr_html_(self) -> Any:
        from matplotlib import pyplot

        if "inline" in matplotlib.get_backend():
            pyplot.close(self)
        return super()._repr_html_()


class _RoomyLocator(AutoLocator):
    """Matplotlib leaves room for labels of four digits along x, so longer ones run together."""

    def tick_values(self, vmin: float, vmax: float) -> Any:
        assert isinstance(self.axis, Axis)
        ems = 3 * self.axis.get_tick_space()
        for bins in range(min(ems // 3, 9), 0, -1):
            self.set_params(nbins=bins)
            ticks = np.asarray(super().tick_values(vmin, vmax))
            longest = max(len(f"{tick:.7g}") for tick in ticks.round(12))
            if ems * (ticks[1] - ticks[0]) >= (0.65 * longest + 1) * abs(vmax - vmin):
                break
        return ticks if ems else super().tick_values(vmin, vmax)


def panels(given: object, count: int, size: tuple[float, float], across: int = 0) -> list[Axes]:
    """Return `count` of the caller's axes, or those of a new figure with panels of `size`."""
    if given is None:
        from matplotlib import pyplot

        across = min(across or (2 if count == 4 else 3), count)
        down = -(-count // across)
        figure = pyplot.figure(
            figsize=(size[0] * across, size[1] * down), layout="constrained", FigureClass=_ShownOnce
        )
        axes = [figure.add_subplot(down, across, place + 1) for place in range(count)]
    else:
        axes = np.ravel(np.asarray(given, object)).tolist()
        if len(axes) < count or not all(isinstance(ax, Axes) for ax in axes):
            raise BetahatError(
                f"This plot needs {count} Matplotlib axes. Pass them, as from plt.subplots, or "
                "leave the option out for a new figure."
            )
    for ax in axes[:count]:
        ax.spines[["top", "right"]].set_visible(False)
    return axes[:count]


def panel(given: object, size: tuple[float, float] = SIZE) -> Axes:
    """Return the caller's axes, or those of a new figure."""
    return panels(given, 1, size)[0]


def finish(ax: Axes, title: str, x: str, y: str, *notes: str) -> Figure:
    """Label the axes, put any notes under them, and return the whole figure."""
    # Long names beside the axes leave less room above and below them.
    names = ax.yaxis.get_majorticklabels() if not y else []
    lost = max(0, max((len(name.get_text()) for name in names), default=0) - 8) * 2 // 3
    heading = fill(whole := text(title, 90), 46 - lost)
    halves = whole.replace(": ", ":\n", 1)  # which keeps a formula on one line
    if "\n" in heading and max(map(len, halves.splitlines())) <= 46 - lost:
        heading = halves
    ax.set_title(heading, loc="left", fontsize="medium", weight="bold", **PLAIN)
    ax.set_xlabel(fill(text(x, 84), 48 - lost), **PLAIN)
    if type(ax.xaxis.get_major_locator()) is AutoLocator:
        ax.xaxis.set_major_locator(_RoomyLocator())
    ax.set_ylabel(fill(text(y, 64), 36), **PLAIN)
    for earlier in [words for words in ax.texts if words.get_gid() == _NOTE]:
        earlier.remove()
    if note := " ".join(text(own, 300) for own in notes if own):
        ax.annotate(
            fill(text(note, 600), 62 - 4 * lost // 3),
            (0.5, 0),
            (0, -4),
            xycoords=ax.xaxis.label,
            textcoords="offset points",
            ha="center",
            va="top",
            fontsize="small",
            color=GREY,
            gid=_NOTE,
            **PLAIN,
        )
    return ax.figure.figure


def text(label: Label, most: int = 28) -> str:
    """Write a name on one line, shortened in the middle, since names often differ at the end."""
    whole = printable(label_text(label))
    return whole if len(whole) <= most else f"{whole[: most // 2]}…{whole[1 - most // 2 :]}"


def texts(labels: Sequence[Label], most: int = 28) -> list[str]:
    """Shorten names. Any that would then read alike show the part where they differ."""
    short, alike = [text(label, most) for label in labels], defaultdict(list)
    for place, name in enumerate(short):
        alike[name].append(place)
    for places in alike.values():
        wholes = [printable(label_text(labels[place])) for place in places]
        if len(set(wholes)) > 1:
            shared = takewhile(lambda letters: len(set(letters)) == 1, zip(*wholes, strict=False))
            head, start = most // 4, max(most // 4, len(list(shared)) - 4)
            for place, whole in zip(places, wholes, strict=True):
                short[place] = f"{whole[:head]}…{whole[start : start + most - head - 2]}…"
    return short


def name_ticks(axis: Axis, names: Sequence[Label]) -> None:
    """Name the places 0, 1, ... of an axis, in smaller type if need be; of too many, only some."""
    box, across = axis.axes.bbox, axis is axis.axes.xaxis
    points = (box.width if across else box.height) * 72 / axis.axes.figure.dpi
    places = range(0, len(names), -(-len(names) // max(1, int(points / _LEAST_LINE))))
    shown = texts([names[place] for place in places], 20 if across else 34)
    usual, room = axis.get_major_ticks(1)[0].label1.get_fontsize(), points / len(shown)
    style: dict[str, Any] = {"fontsize": min(float(usual), 0.8 * room)}
    widest = max((len(a) + len(b) for a, b in pairwise(shown)), default=0) / 2
    if across and 0.7 * float(usual) * widest > room:
        steep = room < 2 * float(usual)
        style |= {"rotation": 90 if steep else 45, "rotation_mode": "anchor", "ha": "right"}
        style["va"] = "center" if steep else "top"
    elif not across and max(map(len, shown)) > 20:
        style["fontsize"] = min(style["fontsize"], 0.8 * float(usual))
    axis.set_ticks(list(places), shown, **style, **PLAIN)


def name_rows(ax: Axes, names: Sequence[Label]) -> None:
    """Give each name a row, from the top down."""
    name_ticks(ax.yaxis, names)
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)


def rows_size(count: int) -> tuple[float, float]:
    """Return a size of figure that suits `count` named rows."""
    return SIZE[0], 1.9 + 0.26 * min(count, 40)


def columns_size(count: int) -> tuple[float, float]:
    """Return a size of figure that suits `count` names along x."""
    return (_WIDE, 5.0) if count > 24 else SIZE


def legend(
    ax: Axes,
    entries: Sequence[tuple[Any, str]],
    title: str = "",
    loc: str = "best",
    *,
    beside: bool = False,
) -> None:
    """Add a legend of (artist, name) pairs. A long one is thinned and put beside the axes."""
    if len(entries) > _MOST_ENTRIES:
        rest = Line2D([], [], linestyle=""), f"and {len(entries) - _MOST_ENTRIES + 1:,} more"
        spread = np.linspace(0, len(entries) - 1, _MOST_ENTRIES - 1).astype(int).tolist()
        entries = [*(entries[place] for place in spread), rest]
    place: dict[str, Any] = {"loc": loc}
    if outside := beside or len(entries) > 7:
        place = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    # Names go in afterwards, as Matplotlib may skip those that start with an underscore.
    box = ax.legend(
        [artist for artist, _ in entries],
        [" "] * len(entries),
        title=text(title, 20) or None,
        fontsize="small",
        title_fontsize="small",
        edgecolor="none",
        **place,
    )
    box.get_title().set(**PLAIN)
    names = texts([name for _, name in entries], 18 if outside else 44)
    for slot, name in zip(box.get_texts(), names, strict=True):
        slot.set(text=name, **PLAIN)


def palette(count: int) -> list[str]:
    """Return a colour for each of `count` groups."""
    if count <= len(COLOURS):
        return list(COLOURS[:count])
    return [to_hex(tuple(c)) for c in matplotlib.colormaps["viridis"](np.linspace(0, 0.92, count))]


def strokes(count: int) -> list[dict[str, Any]]:
    """Return line styles that differ in more than colour."""
    return [{"color": c, "linestyle": _DASHES[k % 4]} for k, c in enumerate(palette(count))]


def marker(place: int) -> str:
    """Return the marker of the group at `place`."""
    return _MARKERS[place % len(_MARKERS)]


def dots(count: int) -> dict[str, Any]:
    """Return the size and opacity that suit a scatter of `count` points."""
    size, alpha = (18, 0.7) if count <= 500 else (9, 0.45)
    return {"s": size, "alpha": alpha, "linewidths": 0}


def require(value: object, kind: type[T], plot: str, wanted: str) -> T:
    """Return what a plot was given, refusing it unless it is of `kind`."""
    if not isinstance(value, kind):
        raise refusal(value, plot, wanted)
    return value


def named_models(fits: object, plot: str, model_of: Callable[[object, str], T]) -> dict[str, T]:
    """Return the models behind a dict of fits, or behind one or a list, which are named here."""
    if isinstance(fits, Mapping):
        named = {label_text(name): fit for name, fit in fits.items()}
    else:
        listed = list(fits) if isinstance(fits, list | tuple) else [fits]
        names = [fit.model if isinstance(fit, Fit) else "" for fit in listed]
        if len(set(names)) < len(names):
            names = [f"{place}. {name}" for place, name in enumerate(names, 1)]
        named = dict(zip(names, listed, strict=True))
    at_most(MOST_DRAWN, f"plot.{plot}", named)
    if not named:
        raise BetahatError(f"plot.{plot} was given nothing to draw. Pass at least one fit.")
    return {name: model_of(fit, f"plot.{plot}") for name, fit in named.items()}


def mle_model_of(fit: object, plot: str) -> LinearModel:
    """Return the model behind a fit by maximum likelihood, with or without fixed effects."""
    return linear_model_of(fit, plot, "mle", absorbed=True)


def refusal(value: object, plot: str, wanted: str) -> BetahatError:
    """Say that a plot does not apply to what it was given."""
    given = f"a fit from {value.model}" if isinstance(value, Fit) else f"a {type(value).__name__}"
    return BetahatError(f"plot.{plot} needs {wanted}, but was given {given}.")
