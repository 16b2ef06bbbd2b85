"""Hook graphs over linked copies of a language model.

The public names are listed in __init__.pyi. Each is imported on first use, so that `import
bridgelens` and the command line start at once.
"""

from pathlib import Path

import lazy_loader

# In a checkout, probes/, designs/ and experiments/ lie beside this package, not inside it.
if (Path(__file__).parents[1] / "pyproject.toml").is_file():
    __path__.append(str(Path(__file__).parents[1]))

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
