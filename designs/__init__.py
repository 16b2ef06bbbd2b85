"""The studies: materials, conditions, trial rows and estimands. __init__.pyi lists the names."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("Probing")  # Users reach it through `experiments.probe`.
