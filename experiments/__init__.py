"""Protocol files, run folders, reports and the command line. __init__.pyi lists the names."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
