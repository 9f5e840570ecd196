"""One look per algorithm."""

import zlib
from typing import Any, Protocol

import numpy as np
import xarray as xr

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
    dashes = _DASHES[variant % len(_DASHES)]
    marker = _MARKERS[variant % len(_MARKERS)]
    return {"color": colour, "linestyle": (0, dashes) if dashes else "-", "marker": marker}


def distinct_looks(results: list[xr.Dataset]) -> list[dict[str, Any]]:
    """Their looks; where one would appear twice, the later takes its family's next free line."""
    chosen: list[dict[str, Any]] = []
    for result in results:
        variants = result.attrs["variant"] + np.arange(len(_DASHES))
        options = [look(result.assign_attrs(variant=variant)) for variant in variants]
        chosen.append(next((option for option in options if option not in chosen), options[0]))
    return chosen
