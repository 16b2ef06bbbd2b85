"""The figure of whose item a receiver names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from ..analysis.estimates import Estimates
from ..analysis.figures import BLUE, GREEN, GREY, RED, plot_shares
from .episodes import ROLES
from .measures import outcome

OWNERS = {"its own": BLUE, "the partner's": RED, "Robin's": GREEN}


def whose(results: Estimates, names: Sequence[str], titles: Mapping[str, str]) -> Figure:
    """A panel for each question, under its title."""
    panels = {title: [outcome(asked, role) for role in ROLES] for asked, title in titles.items()}
    return plot_shares(results, names, panels, OWNERS | {"nobody's": GREY})
