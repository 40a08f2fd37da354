"""The colour scales of the maps. The page gets the same colours and limits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, LinearSegmentedColormap, ListedColormap

from ..diagnosis.explain import maps
from .style import CROSSED, GREY, OWN

#: From the faintest to the strongest. On the logarithmic scale, each is ten times the one before.
STOPS = {
    "own": ["#EAF3FA", "#D6E8F5", "#B3D5EC", "#6BAED9", OWN, "#003554"],
    "crossed": ["#FEF1E6", "#FDE4CF", "#FBCDA6", "#F0A062", CROSSED, "#7F3000"],
    "lower": ["#F1ECF9", "#E1D7F2", "#CABAE6", "#A189CF", "#6A46AB", "#3B1F6E"],
}
OWN_SHADES = LinearSegmentedColormap.from_list("own", STOPS["own"])
CROSSED_SHADES = LinearSegmentedColormap.from_list("crossed", STOPS["crossed"])
_LOWER_SHADES = LinearSegmentedColormap.from_list("lower", STOPS["lower"])
_STEPS = np.linspace(0, 1, 256)
#: For a change that has a sign: purple below 0, and orange above.
SIGNED_SHADES = ListedColormap(np.concatenate([_LOWER_SHADES(_STEPS[::-1]), CROSSED_SHADES(_STEPS)]), "signed")
#: In the influence matrix: an example changes when its own tokens do.
EXPECTED = "#D5D8DC"
#: The logarithmic scale spans this many powers of ten below 1.
DECADES = (maps.LEVELS - 1) // maps.PER_DECADE
LOG_LABELS = ["≤1e-5", "1e-4", "0.001", "0.01", "0.1", "1"]


def log_shade(values: np.ndarray) -> np.ndarray:
    """Return each value's place on the logarithmic scale, from 0 to 1."""
    return 1 + np.log10(values.clip(10.0**-DECADES, 1)) / DECADES


def own_cells(influence: dict[str, Any]) -> np.ndarray:
    """Return the cells of an influence matrix in which an example's own tokens were swapped."""
    return np.array(influence.get("contains", np.eye(len(influence["matrix"]))), dtype=bool)


def influence_limit(influence: dict[str, Any]) -> float:
    """Return the end of the matrix's scale. A leak stays pale where it is tiny beside an example's effect on itself."""
    sizes = np.abs(np.nan_to_num(np.array(influence["matrix"], dtype=float)))
    is_own = own_cells(influence)
    limit = max(sizes[~is_own].max(initial=0), 0.1 * sizes[is_own].max(initial=0))
    return float(f"{limit:.2g}") or 1.0


def add_scale(
    axes: Axes,
    shades: Sequence[Colormap],
    labels: Sequence[str],
    title: str,
    *,
    left: float = 1.06,
    width: float = 0.04,
) -> None:
    """Draw a colour scale on the right of a map: a bar for each of `shades`, with `labels` evenly spread upwards."""
    scale = axes.inset_axes((left, 0, width * len(shades), 1))
    colours = np.stack([colour_map(_STEPS) for colour_map in shades], axis=1)
    scale.imshow(colours, origin="lower", extent=(0, 1, 0, 1), aspect="auto", interpolation="nearest")
    scale.set_xticks([])
    scale.set_yticks(np.linspace(0, 1, len(labels)), labels, size=9)
    scale.yaxis.tick_right()
    scale.yaxis.set_label_position("right")
    scale.set_ylabel(title, size=9)
    for spine in scale.spines.values():
        spine.set(visible=True, color=GREY, linewidth=0.5)
