"""Protocol files, run folders, reports and the command line."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .comparison import compare, paired_tests
    from .probe_runs import apply_probe, probe
    from .results import Run
    from .runner import run
    from .seeds import pool

__all__ = ["Run", "apply_probe", "compare", "paired_tests", "pool", "probe", "run"]

_HOMES = {"Run": ".results", "pool": ".seeds", "run": ".runner"}
_HOMES |= dict.fromkeys(["compare", "paired_tests"], ".comparison")
_HOMES |= dict.fromkeys(["apply_probe", "probe"], ".probe_runs")


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line starts at once."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
