"""Settings that the studies of linked copies share."""

from typing import Annotated

from pydantic import Field

from ..settings import Amount, Settings, Share

BASELINE = "no-link"
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$")]


class Limits(Settings):
    """The validity gates. Mass is the probability that the four candidates hold together.

    Attributes:
        accuracy: The least share of right answers with no link.
        capability_drop: The most by which a link may lower accuracy on common knowledge.
        options_mass: The least mass, where options are numbered.
        options_mass_drop: The most by which a link may lower it.
        completion_mass: The least mass, where the candidates complete a reply.
        completion_mass_drop: The most by which a link may lower that.
    """

    accuracy: Share = 0.9
    capability_drop: Amount = 0.05
    options_mass: Share = 0.9
    options_mass_drop: Amount = 0.05
    completion_mass: Share = 0.3
    completion_mass_drop: Amount = 0.15


def block_at(depth: float, n_layers: int) -> int:
    """The block at a share of the depth, counted from 0: two thirds of the paper's 36 is 23."""
    return max(0, round(depth * n_layers) - 1)
