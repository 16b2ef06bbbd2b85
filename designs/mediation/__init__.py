"""Design A, cue mediation: does a cue act through the stated reasons, or around them?"""

from .effects import item_effects, share
from .prompts import ANSWER
from .study import CueMediation

__all__ = ["ANSWER", "CueMediation", "item_effects", "share"]
