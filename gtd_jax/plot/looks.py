"""The colour, line style and marker of each algorithm, which together are its look."""

import zlib
from typing import Any, Protocol, TypedDict, runtime_checkable
from weakref import WeakKeyDictionary

import xarray as xr
from matplotlib.axes import Axes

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
_SPARE_COLOURS = ("#AA4499", "#332288", "#CC6677", "#117733", "#663300")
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
    def family(self) -> str: ...

    @property
    def variant(self) -> int: ...


def look(result_or_algorithm: xr.Dataset | Styled) -> dict[str, Any]:
    """Gives an algorithm's colour, line style and marker, so that other plots can match these.

    Its family chooses the colour, and its variant chooses the line style and the marker.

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
    return dict(_own_look(result_or_algorithm))


def _own_look(source: xr.Dataset | Styled) -> Look:
    if isinstance(source, xr.Dataset) and {"family", "variant"} <= source.attrs.keys():
        family = str(source.attrs["family"])
        variant = int(source.attrs["variant"])
    elif isinstance(source, Styled) and not isinstance(source, xr.Dataset | xr.DataArray):
        family = source.family
        variant = source.variant
    else:
        raise ValueError(f"look needs an algorithm or a result of gtd.sweep, got {type(source)}")
    colour = _FAMILY_COLOURS.get(family)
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
        family = result.attrs["family"]
        default_look = _own_look(result)
        taken = [
            (assigned_look["color"], assigned_look["linestyle"])
            for assigned_look, _ in assigned.values()
        ]
        other_families_colours = {
            assigned_look["color"] for assigned_look, owner in assigned.values() if owner != family
        }
        colours = *_SPARE_COLOURS, *reversed(_FAMILY_COLOURS.values())
        alternatives = [
            _look(colour, line + len(assigned))
            for line in range(len(_DASHES))
            for colour in colours
        ]
        alternatives.sort(key=lambda candidate: candidate["color"] in dict(taken))
        may_keep = family in _FAMILY_COLOURS or default_look["color"] not in other_families_colours
        candidates = [default_look, *alternatives] if may_keep else alternatives
        unused = [
            candidate
            for candidate in candidates
            if (candidate["color"], candidate["linestyle"]) not in taken
        ]
        assigned[key] = (unused or [default_look])[0], family
    return assigned[key][0]


def entry_look(number: int) -> Look:
    """Gives the look of one entry of a vector."""
    line, colour = divmod(number, len(colours := [*_FAMILY_COLOURS.values(), *_SPARE_COLOURS]))
    return _look(colours[colour], line) | {"marker": None}
