"""The places where edges act, in one table. All but `hook_beta` are TransformerLens's."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from ..errors import BridgelensError, suggestion

EMBED, POS_EMBED, UNEMBED = "hook_embed", "hook_pos_embed", "unembed.hook_in"


@dataclass(frozen=True)
class Kind:
    """A site, in every layer that has it."""

    name: str
    axes: str
    """The shape of one token's activation: sizes of `Sites`, or "keys", whose number varies."""
    part: str
    """The module at which it is found, as `module_map.py` names it."""
    at: Literal["input", "output", "sum", "attention", "head inputs", "head outputs"]
    """A "sum" is the module's output plus its block's input, and "attention" is the engine's own.
    The last two take a projection apart by head."""
    absent: str = ""
    """Why a model may not have it, and what to do then."""
    on_demand: bool = False
    """Whether it is installed only in a pass in which an edge or a hook names it."""


def kind_of(site: str) -> str:
    return site.rpartition("hook_")[2]


_SIDE_BY_SIDE = "it runs attention and the MLP side by side. Use hook_resid_pre or hook_resid_post"
_NO_NEURONS = "its MLP is not one layer of neurons, as with experts. Use hook_mlp_out"
_WHOLE = "its projections cannot be taken apart by head, as in a held bridge. Use hook_q or hook_z"
_TABLE = (
    Kind(EMBED, "width", "embed", "output"),
    Kind(POS_EMBED, "width", "pos_embed", "output", "it has no table of positions. Use hook_embed"),
    Kind("blocks.*.hook_resid_pre", "width", "block", "input"),
    Kind("blocks.*.hook_q_input", "heads width", "q", "head inputs", _WHOLE, True),
    Kind("blocks.*.hook_k_input", "key_heads width", "k", "head inputs", _WHOLE, True),
    Kind("blocks.*.hook_v_input", "key_heads width", "v", "head inputs", _WHOLE, True),
    Kind("blocks.*.attn.hook_q", "heads head_width", "q", "output"),
    Kind("blocks.*.attn.hook_k", "key_heads head_width", "k", "output"),
    Kind("blocks.*.attn.hook_v", "key_heads head_width", "v", "output"),
    Kind("blocks.*.attn.hook_attn_scores", "heads keys", "attention", "attention", "", True),
    Kind("blocks.*.attn.hook_pattern", "heads keys", "attention", "attention"),
    Kind("blocks.*.attn.hook_beta", "heads", "attention", "attention"),
    Kind("blocks.*.attn.hook_z", "heads head_width", "o", "input"),
    Kind("blocks.*.attn.hook_result", "heads width", "o", "head outputs", _WHOLE, True),
    Kind("blocks.*.hook_attn_out", "width", "attn_out", "output"),
    Kind("blocks.*.hook_resid_mid", "width", "before_mlp", "sum", _SIDE_BY_SIDE),
    Kind("blocks.*.mlp.hook_pre", "neurons", "activation", "input", _NO_NEURONS, True),
    Kind("blocks.*.mlp.hook_post", "neurons", "down", "input", _NO_NEURONS, True),
    Kind("blocks.*.hook_mlp_out", "width", "mlp_out", "output"),
    Kind("blocks.*.hook_resid_post", "width", "block", "output"),
    Kind(UNEMBED, "width", "unembed", "input"),
)
KINDS = {kind_of(kind.name): kind for kind in _TABLE}
"""In the order in which a pass reaches them."""


def site_name(kind: str, layer: int | str) -> str:
    return KINDS[kind].name.replace("*", str(layer))


def layer_of(site: str) -> int:
    """A site's layer, or 0 if it lies outside the blocks."""
    return int(site.split(".")[1]) if site.startswith("blocks") else 0


def by_key(site: str) -> bool:
    """Whether a site has a value for each key. TransformerLens puts heads before tokens there."""
    return kind_of(site) in KINDS and "keys" in KINDS[kind_of(site)].axes.split()


def no_key(site: str) -> float:
    """What stands for a key that a token does not have."""
    return -math.inf if kind_of(site) == "attn_scores" else 0.0


def on_demand(site: str) -> bool:
    return KINDS[kind_of(site)].on_demand


def matching(pattern: str, sites: Iterable[str]) -> list[str]:
    """The sites that `pattern` names, where `*` stands for every layer."""
    expression = re.compile(re.escape(pattern).replace(r"blocks\.\*", r"blocks\.\d+"))
    return [site for site in sites if expression.fullmatch(site)]


@dataclass(frozen=True)
class Sites:
    """The sites of one model."""

    layers: int
    width: int
    heads: int
    key_heads: int
    head_width: int
    neurons: int
    kinds: tuple[str, ...]

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Every site, in the order in which a pass reaches them."""
        inner = [kind for kind in self.kinds if "*" in KINDS[kind].name]
        outer = [KINDS[kind].name for kind in self.kinds if kind not in inner]
        blocks = [site_name(kind, layer) for layer in range(self.layers) for kind in inner]
        return (*outer[:-1], *blocks, outer[-1])

    def shape(self, site: str) -> tuple[int, ...]:
        """The shape of one token's activation. Keys, whose number varies, are -1."""
        return tuple(getattr(self, axis, -1) for axis in KINDS[kind_of(site)].axes.split())

    def head_count(self, site: str) -> int:
        """How many heads a site has, or 0."""
        return self.shape(site)[0] if "heads" in KINDS[kind_of(site)].axes else 0

    def first_changed(self, site: str) -> int:
        """The first layer that an edit at a site can change, or the number of layers if none."""
        return self.layers if site == UNEMBED else layer_of(site) + (kind_of(site) == "resid_post")

    def require_width(self, site: str) -> None:
        if by_key(site):
            raise BridgelensError(f"{site} has no fixed width to add to. Use Patch, Mask or Hook.")

    def expand(self, pattern: str) -> list[str]:
        if found := matching(pattern, self.names):
            return found
        if (kind := kind_of(pattern)) in KINDS and kind not in self.kinds:
            raise BridgelensError(f"This model has no hook_{kind}: {KINDS[kind].absent}.")
        general = sorted(KINDS[kind].name for kind in self.kinds)
        raise BridgelensError(
            f"This model has no site {pattern!r}.{suggestion(pattern, self.names)} Its layers are "
            f"0 to {self.layers - 1}, and its sites are {', '.join(general)}."
        )

    def paired(self, read: str, write: str, source: Sites) -> dict[str, str]:
        """Each site that `write` names, with its site of `read`: the only one, or its layer's."""
        reads, writes = source.expand(read), self.expand(write)
        if 1 not in (len(reads), len(writes)) and len(reads) != len(writes):
            raise BridgelensError(
                f"the source has {len(reads)} layers and the target {len(writes)}, so * cannot "
                "pair them. Give an edge for each pair of layers."
            )
        if len(reads) not in (1, len(writes)):
            raise BridgelensError("it reads many layers but writes one. Use * in both or neither.")
        return dict(zip(writes, reads * (len(writes) // len(reads)), strict=True))
