"""The parts that several reports on linked copies show."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from matplotlib.figure import Figure

from ..analysis.estimates import Estimates
from ..analysis.figures import BLUE, GREEN, GREY, RED, plot_shares
from .answers import Arm
from .episodes import ROLES
from .measures import outcome

OWNERS = {"its own": BLUE, "the partner's": RED, "Robin's": GREEN}


def plot_owners(results: Estimates, names: Sequence[str], titles: Mapping[str, str]) -> Figure:
    """Whose item the receiver names, with a panel for each question, under its title."""
    panels = {title: [outcome(asked, role) for role in ROLES] for asked, title in titles.items()}
    return plot_shares(results, names, panels, OWNERS | {"nobody's": GREY})


def sample_texts(
    arms: Mapping[str, Arm], names: Sequence[str], kind: str
) -> Iterator[tuple[str, str]]:
    """What the receiver wrote in the first two episodes, unselected."""
    writers = [name for name in names if kind in arms[name].texts]
    for episode, facts in arms[names[0]].facts.head(2).iterrows() if writers else ():
        words = f"own {facts.own_word}, partner's {facts.partner_word}, unused {facts.unused_word}"
        yield f"Episode {episode}", f"Code words: {words}."
        yield from ((name, arms[name].texts[kind][episode]) for name in writers)
