"""Hook graphs over linked copies of a language model.

Names are imported on first use, so that `import bridgelens` and the command line start at once.
"""

from importlib import import_module as _import_module
from pathlib import Path as _Path
from typing import TYPE_CHECKING as _TYPE_CHECKING

from .errors import BridgelensError

if _TYPE_CHECKING:
    from .checks import check
    from .context import Context
    from .edges import Ablate, Erase, Hook, Inject, Mask, Patch, Record, Rewrite, Splice, Steer
    from .fusing import Fuser
    from .generation import Generation
    from .graph import Graph
    from .grids import grid
    from .loading import load
    from .marking import Mark
    from .model import Model
    from .pictures import attention_map, heat_map, token_map
    from .positions import Span
    from .sharing import together
    from .steering import steering_vector
    from .sweeps import sweep
    from .training import train
    from .transforms import Linear, Normaliser
    from .translator import Translator

__all__ = [
    "Ablate",
    "BridgelensError",
    "Context",
    "Erase",
    "Fuser",
    "Generation",
    "Graph",
    "Hook",
    "Inject",
    "Linear",
    "Mark",
    "Mask",
    "Model",
    "Normaliser",
    "Patch",
    "Record",
    "Rewrite",
    "Span",
    "Splice",
    "Steer",
    "Translator",
    "attention_map",
    "check",
    "grid",
    "heat_map",
    "load",
    "steering_vector",
    "sweep",
    "together",
    "token_map",
    "train",
]

_HOMES = {
    "checks": ("check",),
    "context": ("Context",),
    "edges": (
        *("Ablate", "Erase", "Hook", "Inject", "Mask"),
        *("Patch", "Record", "Rewrite", "Splice", "Steer"),
    ),
    "fusing": ("Fuser",),
    "generation": ("Generation",),
    "graph": ("Graph",),
    "grids": ("grid",),
    "loading": ("load",),
    "marking": ("Mark",),
    "model": ("Model",),
    "pictures": ("attention_map", "heat_map", "token_map"),
    "positions": ("Span",),
    "sharing": ("together",),
    "steering": ("steering_vector",),
    "sweeps": ("sweep",),
    "training": ("train",),
    "transforms": ("Linear", "Normaliser"),
    "translator": ("Translator",),
}

# In a checkout, probes/, designs/ and experiments/ lie beside this package, not inside it.
if (_Path(__file__).parents[1] / "pyproject.toml").is_file():
    __path__.append(str(_Path(__file__).parents[1]))

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("designs", "experiments", "probes", "stats"):
            return _import_module(f"{__name__}.{name}")
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(_import_module(f"{__name__}.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
