"""The studies: materials, conditions, trial rows and estimands. No files and no printing."""

from .study import Artifact, Choice, Report, Section, Sheet, Stage, Study

__all__ = ["Artifact", "Choice", "Report", "Section", "Sheet", "Stage", "Study"]
