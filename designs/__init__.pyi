from .analysis.base import Analysis
from .analysis.contrasts import Contrast
from .analysis.gates import Gate
from .analysis.measured import MeasuredStudy
from .analysis.measures import Measure
from .catalogue import STUDIES
from .channels import Audit, Repair
from .conflict import ConflictPatching
from .localize import Localize
from .mediation import CueMediation
from .ownership import Ownership
from .predictions import Predictions
from .probing import Probing
from .rusi import Rusi
from .study import Artifact, Cell, Choice, Report, Section, Sheet, Stage, Study

__all__ = [
    "STUDIES",
    "Analysis",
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
    "Probing",
    "Repair",
    "Report",
    "Rusi",
    "Section",
    "Sheet",
    "Stage",
    "Study",
]
