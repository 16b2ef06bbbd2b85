"""The kinds of edge. Each file holds all that one kind does."""

from ..engine.state.edge import Edge as Edge
from .ablate import Ablate
from .addressed import Addressed
from .erase import Erase
from .hook import Hook
from .inject import Inject
from .mask import Mask
from .monitor import Monitor as Monitor
from .patch import Patch
from .patch_state import PatchState
from .record import Record
from .rewrite import Rewrite
from .sae import SAE
from .splice import Splice
from .steer import Steer

KINDS = (
    Ablate,
    Addressed,
    Erase,
    Hook,
    Inject,
    Mask,
    Patch,
    PatchState,
    Record,
    Rewrite,
    SAE,
    Splice,
    Steer,
)
"""Those that a saved graph may name."""
