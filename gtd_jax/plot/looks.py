"""The colour, line style and marker of each algorithm, which together are its look."""

import zlib
from collections.abc import Iterable
from typing import Any, Protocol, TypedDict, runtime_checkable
from weakref import WeakKeyDictionary

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb

# From the colour-blind-safe palettes of Okabe and Ito, and of Tol.
_FAMILY_COLOURS = {
    "td": "#000000",
    "tdc": "#0072B2",
    "gtd2": "#E69F00",
    "neu": "#D55E00",
    "hybrid": "#009E73",
    "factored": "#CC79A7",
    "residual": "#56B4E9",
    "emphatic": "#882255",
    "cut": "#999933",
    "lstd": "#888888",
    "damped": "#44AA99",
}
# These meet each other, Q(λ) in black and QRC(λ) in blue, but seldom the linear families whose
# colours they borrow.
_DEEP_COLOURS = {
    "replay_qrc": "#009E73",
    "stream": "#CC79A7",
    "stream_ac": "#D55E00",
    "dqn": "#888888",
    "ppo": "#56B4E9",
    "gradient_ppo": "#882255",
    "pqn": "#E69F00",
}
# Each of these counts as a family of its own, whichever rule it learns by.
_AGENTS_APART = "replay_qrc", "stream_ac", "ppo", "gradient_ppo", "pqn"
_SPARE_COLOURS = ("#AA4499", "#332288", "#CC6677", "#117733", "#663300")
_COLOURS = *_FAMILY_COLOURS.values(), *_SPARE_COLOURS
_DASHES: tuple[tuple[float, ...], ...] = (
    (),
    (4, 1.5),
    (1, 1.2),
    (3, 3),
    (5, 1.2, 1, 1.2),
    (8, 3),
    (4, 1, 1, 1, 1, 1),
    (1, 3),
    (7, 1.2),
    (2, 1.2),
    (7, 1.2, 3, 1.2),
)
_MARKERS = "os^vDP<>p*h"
DIVERGED = " (diverged)"  # the suffix of a diverged line's label


class Look(TypedDict):
    """Keywords for matplotlib's `plot`."""

    color: str
    linestyle: str | tuple[int, tuple[float, ...]]
    marker: str | None


@runtime_checkable
class Styled(Protocol):
    """The attributes of an algorithm that plots use."""

    @property
    def name(self) -> str: ...

    @property
    def family(self) -> str: ...

    @property
    def variant(self) -> int: ...


def look(result_or_algorithm: xr.Dataset | Styled) -> dict[str, Any]:
    """Gives an algorithm's colour, line style and marker, so that other plots can match these.

    Its family chooses the colour, and its variant chooses the line style and the marker. The
    published deep agents each have a colour of their own.

    Args:
        result_or_algorithm: An algorithm, or a result of sweeping one.

    Returns:
        A dict of `color`, `linestyle` and `marker`, to pass to matplotlib's `plot` as keywords.

    Raises:
        ValueError: If the argument is neither, as with a Dataset from no sweep.

    Examples:
        >>> import gtd_jax as gtd
        >>> look = gtd.plot.look(gtd.tdc)
        >>> list(look), look["color"]
        (['color', 'linestyle', 'marker'], '#0072B2')
    """
    return dict(_own_look(*_family_and_variant(result_or_algorithm)))


def _family_and_variant(source: xr.Dataset | Styled) -> tuple[str, int]:
    if isinstance(source, xr.Dataset) and {"family", "variant"} <= source.attrs.keys():
        name = str(source.attrs.get("algorithm"))
        family = str(source.attrs["family"])
        variant = int(source.attrs["variant"])
    elif isinstance(source, Styled) and not isinstance(source, xr.Dataset | xr.DataArray):
        name = source.name
        family = source.family
        variant = source.variant
    else:
        raise ValueError(f"look needs an algorithm or a result of gtd.sweep, got {type(source)}")
    return name if name in _AGENTS_APART else family, variant


def _own_look(family: str, variant: int) -> Look:
    colour = (_FAMILY_COLOURS | _DEEP_COLOURS).get(family)
    if colour is None:
        shift, spare = divmod(zlib.crc32(family.encode()), len(_SPARE_COLOURS))
        colour = _SPARE_COLOURS[spare]
        variant = variant + shift
    return _look(colour, variant)


def _look(colour: str, variant: int) -> Look:
    dashes = _DASHES[variant % len(_DASHES)]
    marker = _MARKERS[variant % len(_MARKERS)]
    return {"color": colour, "linestyle": (0, dashes) if dashes else "-", "marker": marker}


# For each figure, the look that was assigned to each label, and the family of its algorithm.
_ASSIGNED_LOOKS: "WeakKeyDictionary[object, dict[tuple[str, int], tuple[Look, str]]]"
_ASSIGNED_LOOKS = WeakKeyDictionary()


def distinct_look(ax: Axes, label: str, result: xr.Dataset) -> Look:
    """Gives the algorithm's look, or an unused one if another line of the figure has taken it.

    A label keeps its look from panel to panel, so that one legend can serve them all.
    """
    assigned = _ASSIGNED_LOOKS.setdefault(ax.figure, {})
    key = label, sum(str(line.get_label()).removesuffix(DIVERGED) == label for line in ax.lines)
    if key not in assigned:
        family, variant = _family_and_variant(result)
        default_look = _own_look(family, variant)
        taken = [
            (assigned_look["color"], assigned_look["linestyle"])
            for assigned_look, _ in assigned.values()
        ]
        other_families_colours = {
            assigned_look["color"] for assigned_look, owner in assigned.values() if owner != family
        }
        colours = sorted(_COLOURS, key=lambda colour: -_distance(colour, dict(taken)))
        alternatives = [
            _look(colour, line + len(assigned))
            for line in range(len(_DASHES))
            for colour in colours
        ]
        may_keep = default_look["color"] not in other_families_colours
        candidates = [default_look, *alternatives] if may_keep else alternatives
        unused = [
            candidate
            for candidate in candidates
            if (candidate["color"], candidate["linestyle"]) not in taken
        ]
        assigned[key] = (unused or [default_look])[0], family
    return assigned[key][0]


def _distance(colour: str, others: Iterable[str]) -> float:
    """How far a colour lies from the nearest of some others. The eye weights green the most."""
    gaps = (np.subtract(to_rgb(colour), to_rgb(other)) for other in others)
    return min((float(gap**2 @ [2, 4, 3]) for gap in gaps), default=0)


def entry_look(number: int) -> Look:
    """Gives the look of one entry of a vector."""
    line, colour = divmod(number, len(_COLOURS))
    return _look(_COLOURS[colour], line) | {"marker": None}
