"""What the engine asks of every edge, and an edge's state inside a context."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self

from ...errors import BridgelensError
from ...models.assignment import Models, alike
from ...models.loaded import Loaded
from ...models.sites import Sites
from ...specs.fields import CHECKS, Check, require_within
from ...specs.frozen import Value, whole
from ...specs.positions import Positions, row_counts
from ...specs.transforms import steps
from .kv_cache import Agent, History, Kept
from .selection import first_input_end, select


@dataclass(frozen=True, eq=False, repr=False)
class Edge(Value):
    """Frozen data that carries its own behaviour.

    An edge acts through its role: `Editor`, `Linker`, `Hider`, `Rewriter` or `Recorder`. The
    methods here say what it reads and writes, and how it is checked, described and saved.
    """

    _role: ClassVar[str] = ""
    _checks: ClassVar[Mapping[str, Check]] = CHECKS
    _same_step: ClassVar[bool] = False
    """Whether the target takes what the source computes in the same call, so that it goes later."""
    _lasting: ClassVar[bool] = True
    """Whether it goes on to act on later tokens."""
    _target_sides: ClassVar[tuple[bool, ...]] = (False,)
    """The values of `of_source` under which it selects tokens of its target."""
    _plain: ClassVar[bool] = False
    """Whether it runs users' code, which must see ordinary padded batches."""
    _translation: ClassVar[str] = "a bl.Linear from the one site's width to the other's"
    _fits: ClassVar[tuple[str, ...]] = ()
    """Once it is trained: the identity of its target's model, and of any source's."""

    def __post_init__(self) -> None:
        for part in fields(self):
            if check := self._checks.get(part.name):
                name = f"{type(self).__name__}'s {part.name}"
                self._set(**{part.name: check(name, getattr(self, part.name))})

    @property
    def _target(self) -> str:
        """The agent whose tokens it acts on."""
        return vars(self).get("target", "")

    @property
    def _source(self) -> str | None:
        """The agent that it reads from, if any."""
        source = vars(self).get("source")
        return source if isinstance(source, str) else None

    @property
    def _keeps(self) -> str | None:
        """The agent, source or target, whose activations the engine keeps for it."""
        return None

    @property
    def _live(self) -> bool:
        """Whether the target sees what the source does, step by step."""
        return False

    @property
    def _is_plannable(self) -> bool:
        """Whether what it does to generated tokens can be laid out before they are chosen."""
        return False

    @property
    def _holds_code(self) -> bool:
        """Whether it holds a function of the user's, which may act otherwise from call to call."""
        parts = (p for v in self._fields().values() for p in (v if isinstance(v, tuple) else [v]))
        return any(callable(part) and not isinstance(part, Value) for part in parts)

    def _needs_source(self, first: bool) -> bool:
        """Whether the source must exist when the target is fed: for the `first` time, or later."""
        return not first

    def _sites(self, sites: Sites, of_source: Sites) -> dict[str, str]:
        """Each site at which it acts, with the site that it reads for that one."""
        return {}

    def _extend(self, sites: Sites) -> Sites:
        """The target's sites, with any that this edge adds for the graph's other edges."""
        return sites

    def _check(self, sites: Sites, site: str) -> None:
        """Refuses a site that it cannot act at."""

    def _check_source(self, bound: EdgeState) -> None:
        """Refuses a source whose activations do not fit the target."""
        self._require_transform(bound)
        if any(hasattr(step, "trained_for") for step in steps(vars(self).get("transform"))):
            raise BridgelensError("its transform maps keys and values, so give it to a Splice.")

    def _require_transform(self, bound: EdgeState) -> None:
        if not alike(bound.source_model, bound.model) and vars(self).get("transform") is None:
            raise BridgelensError(
                f"{bound.source!r} runs on {bound.source_model.name} and {bound.target!r} on "
                f"{bound.model.name}, which are built differently. Give a transform, such as "
                f"{self._translation}."
            )

    def _bind(
        self, models: Models, chunks: Mapping[str, int], extended: Mapping[str, Sites]
    ) -> EdgeState:
        """Checks it against the models, in a context whose agents hold so many chunks.

        `extended` has the sites of the agents to which edges have added some.
        """
        with self._prefix_errors():
            if not self._role:
                raise BridgelensError(
                    "the engine cannot run this kind of edge. Subclass one that it can, such as "
                    "bl.Steer, or put your code in a bl.Hook."
                )
            names = self._target, self._source or self._target
            model, source = (models[name] for name in names)
            sites, of_source = (extended.get(name) or models[name]._backend.sites for name in names)
            acting = self._sites(sites, of_source)
            require_within("layer", vars(self).get("layers"), sites.layers)
            if not acting:
                require_within("head", vars(self).get("heads"), sites.heads)
            for site in acting:
                self._check(sites, site)
            agents = filter(None, (self._source, self._target))
            since = {agent: chunks.get(agent, 0) for agent in agents}
            bound = EdgeState(self, model, source, sites, of_source, acting, since)
            self._check_source(bound)
        return bound

    def _fitted_to(self, bound: EdgeState) -> list[tuple[Loaded, str]]:
        """The models that must be those it was trained or fitted on, each with that identity."""
        return list(zip((bound.model, bound.source_model), self._fits, strict=False))

    @property
    def _resume_key(self) -> Hashable:
        """It can take over the state only of an edge with the same key."""
        return self._key

    def _resume(self, fresh: EdgeState, earlier: list[EdgeState]) -> EdgeState:
        """Takes its state from one of the `earlier` graph's edges with its key, if it was there."""
        same = next((place for place, bound in enumerate(earlier) if bound.edge == self), None)
        return fresh if same is None else replace(earlier.pop(same), edge=self)

    def _catch_up(self, bound: EdgeState, source: Agent) -> EdgeState:
        """Its state as a call's clock starts."""
        return bound

    def _rows(self, bound: EdgeState) -> list[int]:
        """The number of rows of each value that it gives per row."""
        counts = [count for side in (True, False) for count in row_counts(self._positions(side))]
        gain = vars(self).get("gain", 1.0)
        return counts if isinstance(gain, float) else [*counts, *whole(gain).shape]

    def _positions(self, of_source: bool) -> Positions:
        """What it selects in its source, or in its target."""
        return vars(self).get("positions")

    def _scope(self, bound: EdgeState, history: History, of_source: bool) -> dict[str, Any]:
        """Where its positions apply, as arguments of `select`: from when it entered, as a rule."""
        since = bound.since[self._source or "" if of_source else self._target]
        end = first_input_end(history, since)
        return {"history": history, "since": since, "end": end, "spans_in": ("fed",)}

    def _fixed_length(self, bound: EdgeState, history: History) -> int | None:
        """How many tokens it chooses among, if no later call can add to them."""
        return None

    def _listed_tokens(self, chosen: Sequence[int], count: int, of_source: bool) -> Sequence[int]:
        """Which of an agent's `count` tokens a description lists, given those that it selects."""
        return chosen

    def _reads_and_writes(self, source: str, target: str) -> tuple[str, str]:
        """Its line in a description, from the tokens of its source and of its target."""
        return source, target

    @contextmanager
    def _prefix_errors(self) -> Iterator[None]:
        """Puts the edge in front of any refusal."""
        try:
            yield
        except BridgelensError as error:
            raise BridgelensError(f"{self}: {error}") from None


class Recorder(Edge):
    """The role of keeping activations for the user, and changing nothing."""

    _role = "record"
    _is_plannable = True


class Scorer(Recorder):
    """The role of scoring each generated token at one `site`, and ending rows at `stop_above`."""

    @property
    def _keeps(self) -> str:
        return self._target

    def _positions(self, of_source: bool) -> Positions:
        return "generated"


class Rewriter(Edge):
    """The role of changing a stored KV cache, once, when both agents hold one."""

    _role = "edit"
    _lasting = False

    def _needs_source(self, first: bool) -> bool:
        return False

    def _listed_tokens(self, chosen: Sequence[int], count: int, of_source: bool) -> Sequence[int]:
        return range(count)

    def _rewrite(self, bound: EdgeState, target: Agent, source: Agent) -> Agent:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class EdgeState:
    """An edge inside a context, with the state that it gathers there."""

    edge: Any
    model: Loaded
    source_model: Loaded
    """The target's, if no agent is its source."""
    known: Sites
    known_to_source: Sites
    """The two models' sites, with those that the graph adds."""
    sites: Mapping[str, str]
    """Each site at which the edge acts, with the site that it reads for it."""
    since: Mapping[str, int]
    """How many chunks each of its agents held when the edge entered."""
    kept: Mapping[str, tuple[Kept, ...]] = field(default_factory=dict)
    spent: bool = False
    """Whether an edge that acts once has acted."""
    identity: object = field(default_factory=object)
    """Stays the same as its state changes, and in forks that keep the edge."""

    @property
    def target(self) -> str:
        return self.edge._target

    @property
    def source(self) -> str | None:
        return self.edge._source

    @property
    def first_layer(self) -> int:
        """The layers below this one compute what they would without the edge."""
        changed = map(self.known.first_changed, self.sites)
        return min(changed, default=min(vars(self.edge).get("layers") or [0]))

    def broadcast(self, rows: int) -> Self:
        kept = {site: tuple(k.broadcast(rows) for k in parts) for site, parts in self.kept.items()}
        return replace(self, kept=kept)

    def positions(self, of_source: bool) -> Positions:
        return self.edge._positions(of_source)

    def select(
        self, history: History, row: int, of_source: bool, part: Positions = None
    ) -> Sequence[int]:
        """The tokens of one row that the edge reads in its source, or acts on in its target.

        With a `part` of its positions, those that this part selects.
        """
        with self.edge._prefix_errors():
            scope = self.edge._scope(self, history, of_source)
            text = (self.source_model if of_source else self.model).text
            return select(part or self.positions(of_source), row=row, text=text, **scope)
