"""Design A, cue mediation: does a cue act through the stated reasons, or around them?"""

from .study import CueMediation

__all__ = ["CueMediation"]
