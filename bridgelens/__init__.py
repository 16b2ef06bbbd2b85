"""Hook graphs over linked copies of a language model."""

from pathlib import Path as _Path

from .errors import BridgelensError

# In a checkout, probes/, designs/ and experiments/ lie beside this package, not inside it.
if (_Path(__file__).parents[1] / "pyproject.toml").is_file():
    __path__.append(str(_Path(__file__).parents[1]))

__all__ = ["BridgelensError"]
