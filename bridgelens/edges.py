"""The edges of a hook graph. They are frozen data; the engine gives them their effect."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor

from .errors import BridgelensError, integer, number
from .positions import Positions, frozen_positions
from .values import Value, as_list, frozen_tensor

Indices = int | Sequence[int] | None
Transform = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False, repr=False)
class Edge(Value):
    """A field means the same on every edge that has it, so it is checked here, by its name."""

    def __post_init__(self) -> None:
        for field in fields(self):
            if check := _CHECKS.get(field.name):
                name = f"{type(self).__name__}'s {field.name}"
                self._set(**{field.name: check(name, getattr(self, field.name))})


@dataclass(frozen=True, eq=False, repr=False)
class Splice(Edge):
    """The memory link: the target attends to the source's keys and values beside its own.

    One softmax covers both, with log `weight` added to the scores of what the source held when
    the link entered the context (if nothing, its first input), and log `live_weight` to what it
    writes later, seen one tick behind. `heads` are query heads.
    """

    source: str
    target: str
    _: KW_ONLY
    weight: float = 1.0
    live_weight: float = 0.0
    place: Literal["overlay", "before", "after"] = "overlay"
    offset: int = 0
    layers: Indices = None
    heads: Indices = None
    span: Positions = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.source == self.target:
            raise BridgelensError(
                f"Splice joins two agents, but both are {self.source!r}. To link an agent to a "
                "copy of its memory, feed a second agent the same input."
            )
        if self.place not in ("overlay", "before", "after"):
            raise BridgelensError(
                f"place must be 'overlay', 'before' or 'after', not {self.place!r}."
            )
        if self.live_weight and self.place != "overlay":
            raise BridgelensError(
                f"live_weight needs place='overlay': a memory placed {self.place!r} cannot grow."
            )


@dataclass(frozen=True, eq=False, repr=False)
class Steer(Edge):
    """Adds `gain * vector` at a site. A vector with one more dimension gives one per row."""

    target: str
    site: str
    vector: Float[Tensor, "*rows width"]
    _: KW_ONLY
    gain: float = 1.0
    positions: Positions = None


@dataclass(frozen=True, eq=False, repr=False)
class Inject(Edge):
    """Adds the source's state at `read`, from the tick before, to the target at `write`.

    `transform` first maps the messages, `[rows, position, ...]`. A tuple applies in order.
    """

    source: str
    target: str
    _: KW_ONLY
    read: str
    write: str
    gain: float = 1.0
    transform: Transform | Sequence[Transform] | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Stored(Value):
    """A cache's activations at one site, each with the position that it stands for, or -1."""

    site: str
    values: Float[Tensor, "rows position ..."]
    positions: Int[Tensor, "rows position"]
    ends: tuple[int, ...]
    """For each row, the position from which negative ones count back, or 0 if that is unknown."""


@dataclass(frozen=True, eq=False, repr=False)
class Patch(Edge):
    """Replaces the target's activation with the source's, or only its part in `subspace`.

    The source is an agent or an `ActivationCache`. The n-th selected target token gets the n-th of
    `source_positions`, which default to the same selection in the source.
    """

    source: Any
    target: str
    site: str
    _: KW_ONLY
    positions: Positions = None
    source_positions: Positions = None
    heads: Indices = None
    subspace: Float[Tensor, "rank width"] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if hasattr(self.source, "cache_dict"):
            from .engine.cache import stored

            self._set(source=stored(self.source, self.site))


@dataclass(frozen=True, eq=False, repr=False)
class Mask(Edge):
    """Hides a span of the target's own memory from the tokens that follow the span."""

    target: str
    span: Positions
    _: KW_ONLY
    layers: Indices = None
    heads: Indices = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.span is None:
            raise BridgelensError("Mask needs a span: positions, a label or a bl.Span.")


@dataclass(frozen=True, eq=False, repr=False)
class Rewrite(Edge):
    """Once both agents hold a memory, replaces the target's with `fn(own, other, layer)`.

    `fn` is called a row at a time, so it never sees padding. `own`, `other` and its result are
    pairs of keys and values, each `[1, key head, position, head width]`.
    """

    source: str
    target: str
    fn: Callable[..., tuple[Tensor, Tensor]]
    _: KW_ONLY
    layers: Indices = None


@dataclass(frozen=True, eq=False, repr=False)
class Hook(Edge):
    """Calls a TransformerLens hook `fn(tensor, hook)` at a site.

    `hook.ctx["positions"]` is `[rows, position]`: which token each entry is, or -1 for padding.
    """

    target: str
    site: str
    fn: Callable[..., Tensor | None]


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Record(Edge):
    """Keeps an agent's activations, after the edits at each site, for `Context.cache`."""

    agent: str
    sites: tuple[str, ...]
    _: KW_ONLY
    positions: Positions = None

    def __init__(self, agent: str, *sites: str, positions: Positions = None) -> None:
        if not sites:
            raise BridgelensError("Record needs a site, such as 'blocks.*.hook_resid_post'.")
        sites = tuple(_name("Each of Record's sites", site) for site in sites)
        self._set(agent=agent, sites=sites, positions=positions)
        self.__post_init__()


def target_of(edge: Edge) -> str:
    """The agent whose tokens an edge acts on."""
    return edge.agent if isinstance(edge, Record) else edge.target  # type: ignore[attr-defined]


def source_of(edge: Edge) -> str | None:
    """The agent that an edge reads from, if any."""
    source = getattr(edge, "source", None)
    return source if isinstance(source, str) else None


def is_live(edge: Edge) -> bool:
    """Whether the target sees what the source does, tick by tick."""
    return isinstance(edge, Inject) or (isinstance(edge, Splice) and edge.live_weight > 0)


def _name(name: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise BridgelensError(f"{name} must be a name in quotes, not {value!r}.")
    return value


def _source(name: str, value: Any) -> Any:
    stored = isinstance(value, tuple) and value and all(isinstance(v, Stored) for v in value)
    if name.startswith("Patch") and (stored or hasattr(value, "cache_dict")):
        return value
    return _name(name, value)


def _indices(name: str, value: object) -> tuple[int, ...] | None:
    if value is None:
        return None
    items = as_list(value)
    items = items if isinstance(items, list) else [items]
    if not items:
        raise BridgelensError(f"{name} is empty and selects nothing. Leave it out to select all.")
    return tuple(sorted({integer(f"Each of {name}", item, least=0) for item in items}))


def _function(name: str, value: object) -> object:
    if not callable(value):
        raise BridgelensError(f"{name} must be a function, not {value!r}.")
    return value


def _transform(name: str, value: object) -> object:
    if isinstance(value, list | tuple):
        return tuple(_function(name, item) for item in value)
    return value if value is None else _function(name, value)


def _subspace(name: str, value: object) -> Tensor | None:
    if value is None:
        return None
    basis = torch.atleast_2d(frozen_tensor(name, value, 1, 2)).cpu()
    if not basis.any():
        raise BridgelensError(f"{name} is all zeros and spans nothing. Give directions as rows.")
    return basis


_CHECKS: dict[str, Callable[[str, Any], object]] = {
    **dict.fromkeys(("target", "agent", "site", "read", "write"), _name),
    **dict.fromkeys(("positions", "source_positions", "span"), frozen_positions),
    **dict.fromkeys(("layers", "heads"), _indices),
    **dict.fromkeys(("weight", "live_weight"), lambda name, value: number(name, value, least=0)),
    "source": _source,
    "gain": number,
    "offset": integer,
    "vector": lambda name, value: frozen_tensor(name, value, 1, 2, 3),
    "subspace": _subspace,
    "fn": _function,
    "transform": _transform,
}
