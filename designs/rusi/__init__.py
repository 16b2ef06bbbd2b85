"""The R/U/S/I evaluation: is each feature represented, used, self-applied and integrated?"""

from .materials import Feature, Materials, Scene
from .study import Rusi

__all__ = ["Feature", "Materials", "Rusi", "Scene"]
