"""One look per algorithm."""

import zlib
from typing import Any, Protocol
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
DIVERGED = " (diverged)"  # ends such a line's label


class Styled(Protocol):
    """An algorithm, as far as plots go."""

    @property
    def family(self) -> str: ...

    @property
    def variant(self) -> int: ...


def look(result_or_algorithm: xr.Dataset | Styled) -> dict[str, Any]:
    """Matplotlib keywords for an algorithm: its family's colour, its variant's line and marker."""
    given = result_or_algorithm
    about = given.attrs if isinstance(given, xr.Dataset) else vars(given)
    family, variant = str(about["family"]), int(about["variant"])
    colour = _FAMILY_COLOURS.get(family)
    if colour is None:
        shift, spare = divmod(zlib.crc32(family.encode()), len(_SPARE_COLOURS))
        colour, variant = _SPARE_COLOURS[spare], variant + shift
    return _look(colour, variant)


def _look(colour: str, variant: int) -> dict[str, Any]:
    dashes = _DASHES[variant % len(_DASHES)]
    marker = _MARKERS[variant % len(_MARKERS)]
    return {"color": colour, "linestyle": (0, dashes) if dashes else "-", "marker": marker}


# By figure, the look that each label has got, and the family that it was for.
_GIVEN: "WeakKeyDictionary[object, dict[tuple[str, int], tuple[dict[str, Any], str]]]"
_GIVEN = WeakKeyDictionary()


def distinct_look(ax: Axes, label: str, result: xr.Dataset) -> dict[str, Any]:
    """The algorithm's look, or a free one if another line of the figure has that.

    A label keeps its look from panel to panel, so that one legend can serve them all.
    """
    given = _GIVEN.setdefault(ax.figure, {})
    key = label, sum(str(line.get_label()).removesuffix(DIVERGED) == label for line in ax.lines)
    if key not in given:
        family, own = result.attrs["family"], look(result)
        taken = [(other["color"], other["linestyle"]) for other, _ in given.values()]
        foreign = {other["color"] for other, owner in given.values() if owner != family}
        colours = *_SPARE_COLOURS, *reversed(_FAMILY_COLOURS.values())
        others = [
            _look(colour, line + len(given)) for line in range(len(_DASHES)) for colour in colours
        ]
        others.sort(key=lambda each: each["color"] in dict(taken))
        options = [own] * (family in _FAMILY_COLOURS or own["color"] not in foreign) + others
        free = [each for each in options if (each["color"], each["linestyle"]) not in taken]
        given[key] = (free or [own])[0], family
    return given[key][0]


def entry_look(number: int) -> dict[str, Any]:
    """For the entries of a vector."""
    line, colour = divmod(number, len(colours := [*_FAMILY_COLOURS.values(), *_SPARE_COLOURS]))
    return _look(colours[colour], line) | {"marker": None}
