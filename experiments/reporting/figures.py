"""How figures look, and how they get into a page."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ..utils.files import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a label such as "$5 or $10" is not a formula
    "text.usetex": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a929c",
    "axes.titlesize": 11,
    "legend.frameon": False,
    "svg.fonttype": "none",  # the browser has fonts for every script
    "pdf.fonttype": 42,  # journals refuse the default, Type 3
    "svg.hashsalt": "bridgelens",
}


@contextmanager
def style() -> Iterator[None]:
    import matplotlib
    from matplotlib.rcsetup import cycler

    from bridgelens.designs.analysis.figures import COLOURS

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        matplotlib.rcParams["axes.prop_cycle"] = cycler(color=COLOURS)
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def data_url(figure: Figure) -> str:
    """A figure as the source of an <img>, where an SVG can neither run scripts nor fetch."""
    from matplotlib.axis import Axis
    from matplotlib.ticker import LogFormatterMathtext

    drawing = io.StringIO()
    with style():
        # A logarithmic axis writes its own powers of ten as formulas.
        for axis in figure.findobj(Axis):
            if isinstance(axis, Axis) and isinstance(
                axis.get_major_formatter(), LogFormatterMathtext
            ):
                for label in axis.get_ticklabels(which="both"):
                    label.set_parse_math(True)
        figure.savefig(drawing, format="svg", bbox_inches="tight", metadata={"Date": None})
    svg = printable(drawing.getvalue())
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
