"""The names and shapes of the places where edges act. All but `hook_beta` are TransformerLens's."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from ..errors import BridgelensError, suggestion

EMBED, POS_EMBED, UNEMBED = "hook_embed", "hook_pos_embed", "unembed.hook_in"
_ATTENTION = ("q", "k", "v", "pattern", "beta", "z")
_BLOCK = ("resid_pre", *_ATTENTION, "attn_out", "resid_mid", "mlp_out", "resid_post")


def site_name(kind: str, layer: int | str) -> str:
    return f"blocks.{layer}.{'attn.' if kind in _ATTENTION else ''}hook_{kind}"


def kind_of(site: str) -> str:
    return site.rpartition("hook_")[2]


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
    has_mid: bool
    has_pos_embed: bool

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Every site, in the order in which a pass reaches them."""
        kinds = [kind for kind in _BLOCK if self.has_mid or kind != "resid_mid"]
        blocks = [site_name(kind, layer) for layer in range(self.layers) for kind in kinds]
        return (EMBED, *[POS_EMBED] * self.has_pos_embed, *blocks, UNEMBED)

    def shape(self, site: str) -> tuple[int, ...]:
        """The shape of one token's activation. A pattern's keys, whose number varies, are -1."""
        match kind_of(site):
            case "q" | "z":
                return self.heads, self.head_width
            case "k" | "v":
                return self.key_heads, self.head_width
            case "pattern":
                return self.heads, -1
            case "beta":
                return (self.heads,)
        return (self.width,)

    def head_count(self, site: str) -> int:
        """How many heads a site has, or 0."""
        return self.shape(site)[0] if kind_of(site) in _ATTENTION else 0

    def expand(self, pattern: str) -> list[str]:
        if found := matching(pattern, self.names):
            return found
        if kind_of(pattern) == "resid_mid" and not self.has_mid:
            raise BridgelensError(
                "This model runs attention and the MLP side by side, so it has no hook_resid_mid. "
                "Use hook_resid_pre or hook_resid_post."
            )
        general = {re.sub(r"\d+", "*", name) for name in self.names}
        raise BridgelensError(
            f"This model has no site {pattern!r}.{suggestion(pattern, self.names)} Its layers are "
            f"0 to {self.layers - 1}, and its sites are {', '.join(sorted(general))}."
        )
