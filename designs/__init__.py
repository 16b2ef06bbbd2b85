"""The studies: materials, conditions, trial rows and estimands. No files and no printing."""

from .ownership import Ownership
from .probing import Example, Probing
from .study import Artifact, Choice, Report, Section, Sheet, Stage, Study

STUDIES: dict[str, type[Study]] = {"ownership": Ownership, "probe": Probing}
"""The studies that a protocol can name."""

__all__ = [
    "STUDIES",
    "Artifact",
    "Choice",
    "Example",
    "Ownership",
    "Probing",
    "Report",
    "Section",
    "Sheet",
    "Stage",
    "Study",
]
