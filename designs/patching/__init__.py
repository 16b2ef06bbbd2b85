"""Probe and patch: find where a variable can be read, then ask whether the model uses it."""

from .episodes import Episode, Pair, Question
from .figures import patch_figure, probe_figure
from .locating import Located, choose
from .procedure import Procedure
from .reading import activations, answers
from .scores import patch_scores, probe_estimates, probe_scores

__all__ = [
    "Episode",
    "Located",
    "Pair",
    "Procedure",
    "Question",
    "activations",
    "answers",
    "choose",
    "patch_figure",
    "patch_scores",
    "probe_estimates",
    "probe_figure",
    "probe_scores",
]
