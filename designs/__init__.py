"""The studies: materials, conditions, trial rows and estimands. No files and no printing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .study import Artifact, Cell, Choice, Report, Section, Sheet, Stage, Study

if TYPE_CHECKING:
    from .analysis.contrasts import Contrast
    from .analysis.gates import Gate
    from .analysis.measured import MeasuredStudy
    from .analysis.measures import Measure
    from .channels import Audit, Repair
    from .conflict import ConflictPatching
    from .localize import Localize
    from .mediation import CueMediation
    from .ownership import Ownership
    from .predictions import Predictions
    from .rusi import Rusi

STUDIES = {
    "ownership": "Ownership",
    "channels": "Audit",
    "repair": "Repair",
    "predictions": "Predictions",
    "localize": "Localize",
    "probe": "Probing",
    "cue-mediation": "CueMediation",
    "conflict-patching": "ConflictPatching",
    "rusi": "Rusi",
}
"""The studies that a protocol can name, each with the name of its class here."""

__all__ = [
    "STUDIES",
    "Artifact",
    "Audit",
    "Cell",
    "Choice",
    "ConflictPatching",
    "Contrast",
    "CueMediation",
    "Gate",
    "Localize",
    "Measure",
    "MeasuredStudy",
    "Ownership",
    "Predictions",
    "Repair",
    "Report",
    "Rusi",
    "Section",
    "Sheet",
    "Stage",
    "Study",
]

_HOMES = {
    "Contrast": ".analysis.contrasts",
    "Gate": ".analysis.gates",
    "Measure": ".analysis.measures",
    "MeasuredStudy": ".analysis.measured",
    "Ownership": ".ownership",
    "Audit": ".channels",
    "Repair": ".channels",
    "Predictions": ".predictions",
    "Localize": ".localize",
    "Probing": ".probing",
    "CueMediation": ".mediation",
    "ConflictPatching": ".conflict",
    "Rusi": ".rusi",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that a run loads only its own study."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
