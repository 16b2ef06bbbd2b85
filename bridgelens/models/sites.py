"""The sites at which edges act, and what each layer of a model is made of.

A site has a name from the table below, or it is the input or output of a module, named by its path.
All names in the table but `hook_beta` are TransformerLens's, and mean the same tensor as there.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from ..errors import BridgelensError, suggestion

EMBED, POS_EMBED, UNEMBED = "hook_embed", "hook_pos_embed", "unembed.hook_in"
MODULE = "module"
"""The kind of a site that is named by a module's path."""

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Kind:
    """A site, in every layer that has it.

    Attributes:
        name: With `*` for the layer.
        absent: Why a model may not have it, and what to use then.
        has_heads: Whether the first axis of a token's activation counts heads.
        on_demand: Whether only a hook that names it gets it, and not one on all sites.
    """

    name: str
    absent: str = "no module puts it out by itself. Name a module's input or output instead"
    has_heads: bool = False
    on_demand: bool = True


_NO_MID = (
    "no MLP reads that sum, as where attention and the MLP run side by side. Use hook_resid_post"
)
_NO_NEURONS = "the MLP is not one layer of neurons, as with experts. Use hook_mlp_out"
_NO_HEADS = "there is no attention with such a projection. Use hook_attn_out"
_WHOLE = "the projections cannot be taken apart by head, as in a held bridge. Use hook_q or hook_z"
_NOT_OURS = "bridgelens does not compute that attention. Use hook_attn_out"
_NO_NORM = "there is no LayerNorm or RMSNorm in that place. Name a module's input or output instead"
_BLOCK = "blocks.*."


def _norm(name: str) -> dict[str, Kind]:
    parts = ("in", "scale", "normalized", "out")
    return {f"{name.removeprefix(_BLOCK)}.{p}": Kind(f"{name}.hook_{p}", _NO_NORM) for p in parts}


KINDS = {
    "embed": Kind(EMBED, on_demand=False),
    "pos_embed": Kind(POS_EMBED, "it has no table of positions. Use hook_embed", on_demand=False),
    "in": Kind("blocks.*.hook_in"),
    "resid_pre": Kind(
        "blocks.*.hook_resid_pre", "it has several streams. Use hook_in", False, False
    ),
    **_norm("blocks.*.ln1"),
    "attn.in": Kind("blocks.*.attn.hook_in"),
    **{f"{x}_input": Kind(f"blocks.*.hook_{x}_input", _WHOLE, True) for x in "qkv"},
    **{x: Kind(f"blocks.*.attn.hook_{x}", _NO_HEADS, True, False) for x in "qkv"},
    **{f"rot_{x}": Kind(f"blocks.*.attn.hook_rot_{x}", _NOT_OURS, True) for x in "qk"},
    "attn_scores": Kind("blocks.*.attn.hook_attn_scores", _NOT_OURS, True),
    "pattern": Kind("blocks.*.attn.hook_pattern", _NOT_OURS, True, False),
    "beta": Kind("blocks.*.attn.hook_beta", _NOT_OURS, True, False),
    "z": Kind("blocks.*.attn.hook_z", _NO_HEADS, True, False),
    "result": Kind("blocks.*.attn.hook_result", _WHOLE, True),
    "attn_out": Kind("blocks.*.hook_attn_out", on_demand=False),
    "resid_mid": Kind("blocks.*.hook_resid_mid", _NO_MID, on_demand=False),
    "mlp_in": Kind("blocks.*.hook_mlp_in"),
    **_norm("blocks.*.ln2"),
    "mlp.in": Kind("blocks.*.mlp.hook_in"),
    "expert_weights": Kind("blocks.*.mlp.hook_expert_weights", "no router picks experts there"),
    "pre": Kind("blocks.*.mlp.hook_pre", _NO_NEURONS),
    "post": Kind("blocks.*.mlp.hook_post", _NO_NEURONS),
    "mlp_out": Kind("blocks.*.hook_mlp_out", on_demand=False),
    "resid_post": Kind(
        "blocks.*.hook_resid_post", "it has several streams. Use hook_out", False, False
    ),
    "out": Kind("blocks.*.hook_out"),
    **_norm("ln_final"),
    "unembed": Kind(UNEMBED, on_demand=False),
}
"""In the order in which a pass reaches them."""
_BY_NAME = {kind.name: key for key, kind in KINDS.items()}
IN_ATTENTION = ("attn_scores", "pattern", "beta")
"""The kinds that no module has, since the engine's own attention computes them."""
_OF_TRANSFORMER_LENS = re.compile(
    r"hook_(in|out|attn_in|pre_linear|router_scores|expert_indices|[qk]_normed|hidden_states)$"
)
"""Names that it has and we may not. The nearest of ours would be another tensor."""


@lru_cache(maxsize=2**14)
def kind_of(site: str) -> str:
    """A key of `KINDS`, or `MODULE`."""
    return _BY_NAME.get(re.sub(r"^blocks\.[\d:]+\.", _BLOCK, site), MODULE)


def site_name(kind: str, layer: int | str) -> str:
    return KINDS[kind].name.replace("*", str(layer))


def in_order(layers: int) -> list[str]:
    """All names from the table, in the order in which a pass reaches them."""
    inner = [kind for kind in KINDS if "*" in KINDS[kind].name]
    outer = [KINDS[kind].name for kind in KINDS if kind not in inner]
    blocks = [site_name(kind, layer) for layer in range(layers) for kind in inner]
    return [*outer[:2], *blocks, *outer[2:]]


def layer_of(site: str) -> int:
    """The layer in a name from the table, or 0 if it lies outside the blocks."""
    return int(site.split(".")[1]) if site.startswith("blocks.") else 0


def by_key(site: str) -> bool:
    """Whether a site has a value for each key. TransformerLens puts heads before tokens there."""
    return kind_of(site) in ("attn_scores", "pattern")


def no_key(site: str) -> float:
    """What stands for a key that a token does not have."""
    return -math.inf if kind_of(site) == "attn_scores" else 0.0


def on_demand(site: str) -> bool:
    return kind_of(site) == MODULE or KINDS[kind_of(site)].on_demand


def match_sites(pattern: str, sites: Iterable[str]) -> list[str]:
    """The sites that `pattern` names. `*` stands for every layer, and `2:5` for layers 2 to 4."""
    if not (layers := re.search(r"\.(?:\*|(\d*):(\d*))\.", pattern)):
        return [site for site in sites if site == pattern]
    before, after = map(re.escape, (pattern[: layers.start()], pattern[layers.end() :]))
    found = filter(None, map(re.compile(rf"{before}\.(\d+)\.{after}").fullmatch, sites))
    first, stop = int(layers[1] or 0), int(layers[2] or 2**31)
    return [match[0] for match in found if first <= int(match[1]) < stop]


@dataclass(frozen=True)
class Layer:
    """How one layer mixes tokens.

    Attributes:
        heads: Its query heads, or 0 if it has no attention.
        key_heads: Its key heads.
        key_width: The width of a key, and of a query.
        value_width: The width of a value.
        keys_from: The layer whose keys and values it reads, which as a rule is itself. It is None
            if bridgelens computes no attention here.
        is_recurrent: Whether it carries a recurrent or convolution state from token to token.
    """

    heads: int = 0
    key_heads: int = 0
    key_width: int = 0
    value_width: int = 0
    keys_from: int | None = None
    is_recurrent: bool = False


@dataclass(frozen=True)
class Sites:
    """The layers and sites of one model.

    Attributes:
        width: That of the residual stream.
        by_layer: Each layer's description.
        named: The shape of a token's activation at each site from the table, in the order of a
            pass. Keys, whose number varies, count as -1.
        modules: The same for the modules' sites, each with the first layer that an edit there can
            change. An adapter adds modules, so they do not count when models are compared.
        refused: Why other modules' inputs and outputs are not sites.
        obstacle: Why bridgelens cannot compute the model's attention, if it cannot.
    """

    width: int
    by_layer: tuple[Layer, ...]
    named: Mapping[str, Shape]
    modules: Mapping[str, tuple[Shape, int]] = field(default_factory=dict, compare=False)
    refused: Mapping[str, str] = field(default_factory=dict, compare=False)
    obstacle: str = field(default="", compare=False)

    @property
    def layers(self) -> int:
        return len(self.by_layer)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(self.named)

    @cached_property
    def usual(self) -> frozenset[str]:
        """The sites that are not on demand."""
        return frozenset(site for site in self.named if not on_demand(site))

    @cached_property
    def residual(self) -> frozenset[str]:
        """The sites from which the whole residual stream between layers is known."""
        outputs = (site_name("resid_post", layer) for layer in range(self.layers))
        return self.usual & {EMBED, site_name("resid_pre", 0), *outputs, UNEMBED}

    @cached_property
    def heads(self) -> int:
        return max(layer.heads for layer in self.by_layer)

    @cached_property
    def attending(self) -> list[int]:
        """The layers whose attention bridgelens computes."""
        return [n for n, layer in enumerate(self.by_layer) if layer.keys_from is not None]

    @cached_property
    def storing(self) -> list[int]:
        """Those of them that have keys and values of their own."""
        return [n for n in self.attending if self.by_layer[n].keys_from == n]

    @cached_property
    def recurrent(self) -> list[int]:
        return [n for n, layer in enumerate(self.by_layer) if layer.is_recurrent]

    def common_layer(self) -> Layer:
        """The description that all layers share, for what maps a whole KV cache as one tensor."""
        self.require_attention()
        shapes = {(x.key_heads, x.key_width, x.value_width) for x in self.by_layer}
        if len(self.storing) < self.layers or self.recurrent or len(shapes) > 1:
            problem = "its layers do not all have keys and values of their own, of one shape"
        elif self.by_layer[0].key_width != self.by_layer[0].value_width:
            problem = "its keys and its values differ in width"
        else:
            return self.by_layer[0]
        raise BridgelensError(
            f"This model's KV cache cannot be translated or transformed, since {problem}. Link it "
            "to a copy of itself, with no transform."
        )

    def require_attention(self, layers: Sequence[int] | None = None) -> None:
        """Refuses an edge on keys and values, if the model or one of these layers has none."""
        if self.obstacle:
            raise BridgelensError(
                f"bridgelens cannot replace this model's attention, because {self.obstacle}. Use "
                "the edges that act at sites, such as Steer, Patch and Inject."
            )
        if not self.attending:
            raise BridgelensError("this model has no attention, and so no keys. Use PatchState.")
        if other := [layer for layer in layers or () if layer not in self.attending]:
            kind = "holds a recurrent state" if other[0] in self.recurrent else "has no attention"
            raise BridgelensError(
                f"layer {other[0]} {kind}, and has no keys and values. Choose among the attention "
                f"layers, which are {self.attending}."
            )

    def shape(self, site: str) -> Shape:
        """The shape of one token's activation."""
        return self.named[site] if site in self.named else self.modules[site][0]

    def head_count(self, site: str) -> int:
        """How many heads a site has, or 0."""
        return self.named[site][0] if site in self.named and KINDS[kind_of(site)].has_heads else 0

    def first_changed(self, site: str) -> int:
        """The first layer that an edit at a site can change, or the number of layers if none."""
        if site not in self.named:
            return self.modules[site][1]
        if site.startswith(("unembed", "ln_final")):
            return self.layers
        return layer_of(site) + (kind_of(site) == "resid_post")

    def depth(self, site: str) -> int:
        """How many layers must run before a pass has been through a site."""
        is_between = kind_of(site) in ("embed", "pos_embed", "in", "resid_pre", "resid_post")
        return self.first_changed(site) + (not is_between)

    def require_width(self, site: str) -> None:
        if by_key(site):
            raise BridgelensError(f"{site} has no fixed width to add to. Use Patch, Mask or Hook.")

    def expand(self, pattern: str) -> list[str]:
        """The sites that `pattern` names. With `*`, those are in the layers that have it."""
        if pattern in self.named or pattern in self.modules:
            return [pattern]
        if (stop := re.search(r":(\d+)\.", pattern)) and int(stop[1]) > self.layers:
            raise BridgelensError(f"{pattern} goes past this model's {self.layers} layers.")
        if found := match_sites(
            pattern, self.modules if kind_of(pattern) == MODULE else self.named
        ):
            return found
        raise BridgelensError(self._why_absent(pattern))

    def _why_absent(self, pattern: str) -> str:
        if refused := match_sites(pattern, self.refused):
            return f"{pattern} cannot be a site, since {self.refused[refused[0]]}."
        if (kind := kind_of(pattern)) != MODULE:
            having = [layer_of(site) for site in match_sites(KINDS[kind].name, self.named)]
            if not having:
                return f"This model has no {pattern}: {KINDS[kind].absent}."
            if ":" not in pattern and (layer := layer_of(pattern)) < self.layers:
                is_recurrent = layer in self.recurrent and KINDS[kind].has_heads
                why = "it is a recurrent layer" if is_recurrent else KINDS[kind].absent
                return (
                    f"Layer {layer} has no {pattern}: {why}. The layers that have it are {having}."
                )
        if pattern.endswith(".hook_sae_acts_post"):
            return (
                f"{pattern} is a site only if the graph has a bl.SAE edge for it, on that agent. "
                "To collect features, call ctx.read on a context with such a graph."
            )
        sides = (f"{pattern}.{side}" for side in ("output", "input"))
        if meant := [site for site in sides if match_sites(site, self.modules)]:
            return (
                f"{pattern} is a module, and a site is a module's output or its input. Write "
                f"{' or '.join(map(repr, meant))}."
            )
        known = self.modules if pattern.endswith((".input", ".output")) else self.named
        near = "" if _OF_TRANSFORMER_LENS.search(pattern) else suggestion(pattern, known)
        if not (near or "hook_" in pattern):
            near = suggestion(f"{pattern}.output", self.modules)
        general = sorted({KINDS[kind_of(site)].name for site in self.named})
        return (
            f"This model has no site {pattern!r}.{near} Its layers are 0 to {self.layers - 1}. A "
            f"site is a module's path with .input or .output, or one of {', '.join(general)}."
        )

    def pair_sites(self, read: str, write: str, source: Sites) -> dict[str, str]:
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
