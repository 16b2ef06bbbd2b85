"""The studies: materials, conditions, trial rows and estimands. No files and no printing."""

from .study import Artifact, Report, Section, Stage, Study

__all__ = ["Artifact", "Report", "Section", "Stage", "Study"]
