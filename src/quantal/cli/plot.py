"""The chart of `quantal compare`."""

from __future__ import annotations

import warnings
from importlib.util import find_spec
from pathlib import Path

from quantal.cli.terminal import escape_control_characters, shorten_name, to_json_number
from quantal.errors import QuantalError

IMAGE_FORMATS = ("png", "svg", "pdf")
MAX_BAR_COUNT = 20


def check_plot(path: Path) -> str:
    """Return the image format that the suffix of `path` selects. Raises QuantalError if it cannot be drawn."""
    if (image_format := path.suffix.lower().lstrip(".")) not in IMAGE_FORMATS:
        raise QuantalError(
            f"--plot is {str(path)!r}, which has no image suffix. Use a path with the suffix .png, .svg or .pdf."
        )
    if not find_spec("matplotlib"):
        raise QuantalError("--plot needs matplotlib. Install quantal[plot].")
    return image_format


def draw_sqnr_plot(path: Path, image_format: str, sqnr: dict[str, float]) -> None:
    """Draw a labelled bar for each of the tensors with the lowest SQNR, and below it the SQNR of all by rank."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    ranked = sorted(sqnr.items(), key=lambda item: item[1])
    worst = ranked[:MAX_BAR_COUNT]
    # Do not parse names as TeX or mathtext, even if the user's matplotlibrc enables that.
    with (
        rc_context({"text.usetex": False, "text.parse_math": False, "svg.fonttype": "none"}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(11, 4 + 0.22 * len(worst)), layout="constrained")
        top, bottom = figure.subplots(2, height_ratios=(2 + len(worst), 12))
        # Against a reference of zeros the SQNR is -inf, which gets a label but no bar.
        bars = top.barh(range(len(worst)), [to_json_number(value) or 0 for _, value in worst])
        top.bar_label(bars, [f"{value:.1f}" for _, value in worst], padding=3, fontsize=8)
        top.set_yticks(
            range(len(worst)), [escape_control_characters(shorten_name(name)) for name, _ in worst], fontsize=8
        )
        top.invert_yaxis()
        top.margins(x=0.08, y=0.02)
        top.set(title=f"The {len(worst)} worst tensors" if worst else "No tensor differs", xlabel="SQNR in dB")
        bottom.plot(range(1, len(ranked) + 1), [value for _, value in ranked], ".")
        bottom.set(title=f"All {len(ranked)} that differ", xlabel="rank", ylabel="SQNR in dB")
        bottom.grid(alpha=0.3)
        figure.savefig(path, format=image_format, dpi=120)
