"""The context: several agents, and the graph that runs between them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, Literal, TypeVar, cast, overload

import torch
from jaxtyping import Float
from torch import Tensor

from .edges import Record
from .engine.calls import arguments, audit, decoding, feeding, readout, scoring
from .engine.calls.arguments import Agents
from .engine.calls.sampling import Sampler
from .engine.calls.schedule import upstream
from .engine.inputs import encoding
from .engine.inputs.rollback import roll_back
from .engine.state.edge import Recorder, Rewriter
from .engine.state.kv_cache import Agent, History, ids_of, length
from .engine.state.selection import counted_back, first_input_end
from .engine.state.state import State
from .errors import BridgelensError, integer, warn_of_nan
from .generation import Generation, generation
from .graph import Graph
from .model import Model
from .models.restoring import restoring, set_grad_enabled
from .specs.positions import Positions

Scores = Float[Tensor, "rows choices"]
Questions = Iterable[tuple[Any, Any]]
Method = TypeVar("Method", bound=Callable[..., Any])


def _call(method: Method) -> Method:
    """Leaves the models as they were found, and the context too if the call does not finish."""
    restored = restoring(method)

    @wraps(method)
    def call(self: Context, *args: Any, **kwargs: Any) -> Any:
        before = self._state
        try:
            return restored(self, *args, **kwargs)
        except BaseException:
            self._state = before
            raise

    return cast(Method, call)


class Context:
    """Named agents, each with a KV cache of its own. Those on one model share its weights.

    A call that fails or is interrupted leaves the context as it was.

    Args:
        model: From `bl.load`. Or one for each agent, by name, with "*" for all other agents.
        graph: The edges that act in it. By default, none.
        grad: Whether scores, logits and recorded activations are differentiable in the tensors that
            the edges hold.
        allow_other_weights: By default, a call is refused if the model's weights or adapters have
            changed since the context was fed, or if an edge was trained on other weights. True
            allows both.

    Example:
        >>> ctx = bl.Context(model)
        >>> ctx.feed({"A": "Monday, Tuesday,", "B": "One, two, three,"})
        >>> ctx.generate("B", max_tokens=1)["B"].text
        [' four']
    """

    def __init__(
        self,
        model: Model | Mapping[str, Model],
        graph: Graph | None = None,
        *,
        grad: bool = False,
        allow_other_weights: bool = False,
    ) -> None:
        for each in (model.values() or [model]) if isinstance(model, Mapping) else [model]:
            if not isinstance(each, Model):
                raise BridgelensError(
                    f"Context needs a loaded model, not a {type(each).__name__}. Write "
                    "bl.Context(bl.load(model)), or bl.Context({'A': large, 'B': small})."
                )
            each._catch_up()
        self._state = State.on(model, grad)
        self._state.allow_other_weights = allow_other_weights
        self._state.check_weights()
        self._enter(Graph() if graph is None else graph)

    def __repr__(self) -> str:
        return (
            f"<Context: agents {list(self._state.agents)}, {self._state.rows} rows, {self.graph}>"
        )

    @property
    def model(self) -> Model:
        return cast(Model, self._state.models.main)

    def model_of(self, agent: str) -> Model:
        """The model that an agent runs on.

        Args:
            agent: Its name.
        """
        return cast(Model, self._state.models[agent])

    @property
    def models(self) -> list[Model]:
        """All the models that its agents run on."""
        return cast(list[Model], [*self._state.models])

    def reads_alike(self, one: str, other: str) -> bool:
        """Whether two agents' models have the same vocabulary and chat template.

        Args:
            one: An agent's name.
            other: Another's.
        """
        return self._state.models.same_words(one, other)

    @property
    def graph(self) -> Graph:
        return Graph(*(bound.edge for bound in self._state.edges))

    def fork(
        self,
        graph: Graph | None = None,
        *,
        grad: bool | None = None,
        allow_other_weights: bool | None = None,
    ) -> Context:
        """Returns a context that continues from this one, under `graph` or else the same graph.

        The two share their KV caches, so a fork takes microseconds.

        Args:
            graph: The branch's edges. One that is in both graphs keeps its state.
            grad: Whether it takes gradients from here on. By default, as this context does.
            allow_other_weights: As for `Context`. By default, as in this context.

        Returns:
            The new context. Neither context can change the other.

        Example:
            >>> fork = fed.fork()
            >>> fork.feed({"A": " Wednesday,"})
            >>> len(fork.tokens("A")[0]), len(fed.tokens("A")[0])
            (6, 4)
        """
        fork = object.__new__(type(self))
        fork._state = self._state.fork(self._state.grad if grad is None else grad)
        if allow_other_weights is not None:
            fork._state.allow_other_weights = allow_other_weights
        if graph is not None:
            fork._enter(graph)
        return fork

    @_call
    def feed(
        self,
        inputs: Mapping[str, Any],
        *,
        label: str | None = None,
        alongside: Agents = (),
        tools: Sequence[Any] | None = None,
    ) -> None:
        """Appends an input to each named agent's KV cache, and creates agents that are new.

        Args:
            inputs: By agent: text, chat messages, token ids or embeddings, or a list of these, one
                per row. A row of None gets nothing in this call.
            label: A name by which edges can select these tokens. With "generated" they count as
                generated, as a sampling loop of your own needs.
            alongside: Agents that generate a token for each one that is read.
            tools: For the chat template, as JSON schemas or functions. Give them with an agent's
                first messages, and it keeps them.

        Example:
            >>> ctx = bl.Context(model)
            >>> ctx.feed({"A": ["One row", "A second row"]})
            >>> [len(row) for row in ctx.tokens("A")]
            [2, 3]
        """
        named = isinstance(inputs, Mapping) and all(isinstance(n, str) and n for n in inputs)
        if not (named and inputs):
            raise BridgelensError(
                "feed takes inputs by agent name, as in ctx.feed({'A': 'Hello'})."
            )
        state = self._begin()
        rows = {name: arguments.rows(state, name, given) for name, given in inputs.items()}
        rows = {
            name: [feeding.SKIP if x is None and inputs[name] is not None else x for x in some]
            for name, some in rows.items()
        }
        label = label if label == "generated" else arguments.label(label)
        feeding.feed(state, rows, label, arguments.partners(state, alongside, inputs), tools)
        for name in rows:
            audit.check_sampling_loop(state, name, steps=2)
        state.rewrite()
        self._state = state

    @_call
    def logits(self, agent: str, input: Any = None) -> Float[Tensor, "rows *position vocab"]:
        """The agent's next-token logits, in float32. The context is unchanged.

        Args:
            agent: Its name.
            input: If given, the logits are those after each of its tokens, padded with zeros on
                the right. Without it they are the logits after the last token that the agent
                processed, which must have been under the present edges and hooks.

        Example:
            >>> model.decode(fed.logits("A").argmax(-1).tolist())
            ' Wednesday'
        """
        if input is not None:
            return self._read_out(readout.logits, agent, input)
        state = self._begin()
        held = state.agent(agent)
        self._check_hooks(state, agent)
        audit.check_result(state, agent, held.histories)
        audit.check_held_logits(state, agent)
        audit.check_sampling_loop(state, agent, steps=1)
        audit.check_upstream(state, agent)
        assert held.logits is not None
        warn_of_nan(held.logits, f"The logits of {agent!r}")
        return state.gradients.track_backward(held.logits.clone())

    @_call
    def logprobs(self, agent: str, input: Any) -> Float[Tensor, "rows position"]:
        """The log-probability of each token of an input. The context is unchanged.

        It is NaN on the padding at the right, and where nothing predicts a token: at an agent's
        very first, and at an embedding.

        Args:
            agent: Who reads it.
            input: As for `feed`.

        Example:
            >>> fed.logprobs("A", " Wednesday, Thursday").shape
            torch.Size([1, 3])
        """
        return self._read_out(readout.logprobs, agent, input)

    @_call
    def read(self, agent: str, input: Any, *sites: str, positions: Positions = None) -> Any:
        """Returns the activations that an input would have, as `cache` does.

        The context is unchanged, and no layer above the last of the sites is run. So this is the
        quickest way to collect activations.

        Args:
            agent: Who reads the input.
            input: As for `feed`.
            sites: The sites, with `*` for every layer.
            positions: The tokens to keep, as for `Record`. By default, all of the input's.

        Example:
            >>> fed.read("A", " Wednesday,", site)[site].shape
            torch.Size([1, 2, 768])
        """
        state = self._begin_reading(agent)
        edges = [bound.edge for bound in state.edges if not isinstance(bound.edge, Recorder)]
        state.enter([*edges, Record(agent, *sites, positions=positions)])
        since, known = state.edges[-1].since[agent], state.edges[-1].known
        kept = (bound for bound in state.edges if bound.edge._keeps == agent)
        state.depth = max(known.depth(site) for bound in kept for site in bound.sites.values())
        feeding.feed(state, {agent: arguments.rows(state, agent, input)}, None, ())
        histories = state.agents[agent].histories
        audit.check_result(state, agent, histories, scored=True)
        audit.check_upstream(state, agent)
        self._check_hooks(state, agent)
        return _cache(state, agent, histories, scoring.recordings(state, agent), since)

    def states(self, agent: str) -> dict[int, dict[str, Float[Tensor, "rows ..."]]]:
        """Returns copies of the states that the agent's recurrent layers hold, by layer.

        A layer has a "conv" state, a "recurrent" state or both, in the shapes that transformers
        gives them. A model with attention alone has none.

        Args:
            agent: Its name.
        """
        held = self._state.agent(agent).states
        for bound in self._state.acting(Rewriter, agent):
            self._state.agent(bound.edge.source)
        if obstacle := self._state.models[agent]._backend.sites.obstacle:
            raise BridgelensError(f"bridgelens holds no states for this model, because {obstacle}.")
        return {layer: {name: x.clone() for name, x in held[layer].items()} for layer in held}

    def tokens(self, agent: str) -> list[list[int]]:
        """The ids in each row of the agent's KV cache. An embedding counts as -1.

        Args:
            agent: Its name.

        Example:
            >>> model.decode(fed.tokens("A")[0])
            'Monday, Tuesday,'
        """
        return [ids_of(history) for history in self._state.agent(agent).histories]

    @_call
    def generate(
        self,
        *agents: str,
        max_tokens: int,
        stop: bool | Sequence[int] = True,
        temperature: float = 0.0,
        seed: int | Sequence[int] = 0,
        label: str | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        stop_strings: str | Sequence[str] | None = None,
        logits_processor: Any = None,
    ) -> dict[str, Generation]:
        """Decodes the agents in lockstep, starting from the logits that they hold.

        Args:
            agents: Their names.
            max_tokens: The most that each row generates.
            stop: True for the model's own stop tokens, ids to use in their place, or False to mask
                the model's own. A stop token ends its row, and is neither returned nor stored.
            temperature: 0 takes the likeliest token.
            seed: One number, or one per row, with which batching does not affect sampling.
            label: A name by which edges can select these tokens.
            top_k: Samples among so many of the likeliest tokens.
            top_p: Samples among the fewest tokens that have this much probability.
            min_p: Samples among the tokens with this share of the likeliest one's probability.
            repetition_penalty: Above 1, it holds back every token that is in the row's KV cache.
            stop_strings: A row ends with the token that completes one of these, and keeps it.
            logits_processor: A function `(ids, logits) -> logits` as in transformers, or a list of
                them. Prompts are padded on the left.

        Returns:
            A `Generation` for each agent, by name.

        Example:
            >>> fed.fork().generate("A", max_tokens=3)["A"].text
            [' Wednesday, Thursday']
        """
        if not agents:
            raise BridgelensError("Name who generates, as in ctx.generate('A', max_tokens=20).")
        cuts = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
        sampler = Sampler.from_options(
            temperature, repetition_penalty, logits_processor, stop_strings, **cuts
        )
        logprobs: dict[str, list[Tensor]] = {}
        state = self._begin()
        names = arguments.partners(state, agents, ())
        seeds = arguments.seeds(state, seed)
        stops = arguments.stops(state, names, stop)
        decoder = decoding.Decoder(stops, sampler, seeds, logprobs)
        state.start_clock()
        self._check_hooks(state, names[0])
        count = integer("max_tokens", max_tokens, least=0)
        scores = decoding.generate(state, names, count, decoder, arguments.label(label))
        self._state = state
        return {
            name: generation(state, name, logprobs.get(name, []), scores.get(name))
            for name in names
        }

    @overload
    def score(
        self,
        agent: str,
        prompt: Any,
        choices: Any,
        *,
        alongside: Agents = ...,
        cache: Literal[False] = ...,
    ) -> Scores: ...
    @overload
    def score(
        self,
        agent: str,
        prompt: Any,
        choices: Any,
        *,
        alongside: Agents = ...,
        cache: Literal[True],
    ) -> tuple[Scores, Any]: ...
    def score(
        self, agent: str, prompt: Any, choices: Any, *, alongside: Agents = (), cache: bool = False
    ) -> Any:
        """The summed log-probability of each choice after the prompt. The context is unchanged.

        Args:
            agent: Who reads the prompt.
            prompt: An input, as for `feed`.
            choices: Texts or lists of ids, or one such list of choices per row.
            alongside: Agents that generate a token for each one that is read.
            cache: Whether to return, beside the scores, what `Record` edges kept over the prompt.

        Returns:
            A tensor `[rows, choices]`. With `cache=True`, that and the recorded activations.

        Example:
            >>> fed.score("A", " Wednesday,", [" April", " Thursday"]).argmax(-1)
            tensor([1])
        """
        return self.score_many(agent, [(prompt, choices)], alongside=alongside, cache=cache)[0]

    @_call
    def score_many(
        self, agent: str, questions: Questions, *, alongside: Agents = (), cache: bool = False
    ) -> list[Any]:
        """`score` for many pairs of prompt and choices at once. None sees another.

        Args:
            agent: Who reads the prompts.
            questions: Pairs of a prompt and its choices.
            alongside: Agents that generate a token for each one that is read.
            cache: Whether to return, beside the scores, what `Record` edges kept over the prompt.

        Returns:
            What `score` returns, for each question.

        Example:
            >>> asked = [(" Wednesday,", [" April", " Thursday"]), (" and", [" Wednesday", " May"])]
            >>> [int(scores.argmax()) for scores in fed.score_many("A", asked)]
            [1, 0]
        """
        pairs = list(questions) if isinstance(questions, Iterable) else [questions]
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            raise BridgelensError("score_many takes a list of (prompt, choices) pairs.")
        state = self._begin()
        if any(feeding.memories_ahead(state, agent)):
            state.agents.setdefault(agent, Agent.empty(state.rows))
        held = len(state.agent(agent).histories[0])
        prompts = [arguments.rows(state, "A prompt", prompt) for prompt, _ in pairs]
        options = [encoding.encode_choices(state.models[agent], choices) for _, choices in pairs]
        state.spread(map(len, options), "A list of choices")
        partners = arguments.partners(state, alongside, [agent])
        state.start_clock()
        self._check_hooks(state, agent)
        # Prompts that roll back the same tokens of the KV cache are scored together.
        groups: dict[tuple[int, ...], tuple[State, dict[int, scoring.Question]]] = {}
        for place, (prompt, choices) in enumerate(zip(prompts, options, strict=True)):
            chunks = feeding.encode_rows(state, agent, prompt, None)
            if (gone := tuple(chunk.replaces for chunk in chunks)) not in groups:
                groups[gone] = state.copy(), {}
                roll_back(groups[gone][0], agent, chunks)
            start, asked = groups[gone]
            asked[place] = scoring.question(start, agent, chunks, choices)
        results: dict[int, Any] = {}
        for start, asked in groups.values():
            answers = scoring.score(start, agent, list(asked.values()), partners, cache)
            for (place, question), (scores, kept) in zip(asked.items(), answers, strict=True):
                warn_of_nan(state.gradients.track_backward(scores), f"The scores of {agent!r}")
                recorded = cache and _cache(start, agent, question.histories, kept, held)
                results[place] = (scores, recorded) if cache else scores
        return [results[place] for place in range(len(pairs))]

    def cache(self, agent: str) -> Any:
        """What the graph's `Record` edges kept, as a TransformerLens `ActivationCache`.

        Rows are padded with zeros on the right. `cache.positions[site]` says which token each
        entry is, with -1 for padding.

        Args:
            agent: Its name.

        Example:
            >>> ctx = bl.Context(model, bl.Graph(bl.Record("A", site, positions=-1)))
            >>> ctx.feed({"A": "Monday, Tuesday,"})
            >>> ctx.cache("A")[site].shape
            torch.Size([1, 1, 768])
        """
        state = self._state
        since = min((bound.since[agent] for bound in state.acting(Recorder, agent)), default=0)
        histories = state.agent(agent).histories
        return _cache(state, agent, histories, scoring.recordings(state, agent), since)

    def hooks(self, agent: str) -> Any:
        """The agent's sites as a TransformerLens `HookedRootModule`, for `add_hook` and the like.

        Hooks run after the edges at their site. A fork starts with the hooks that are here now.

        Args:
            agent: Its name.

        Example:
            >>> ctx, shapes = fed.fork(), []
            >>> ctx.hooks("A").add_hook(site, lambda x, hook: shapes.append(x.shape))
            >>> ctx.feed({"A": " Wednesday,"})
            >>> shapes
            [torch.Size([1, 2, 768])]
        """
        return self._state.observers.root(agent)

    def trace(self, call: Callable[..., object], /, *args: Any, **kwargs: Any) -> Any:
        """An nnsight trace around `call(*args, **kwargs)`, such as `ctx.feed` or `ctx.generate`.

        In the `with` block, `tracer["A"]` holds the sites of agent A, and `tracer.result` is what
        the call returned.

        Args:
            call: A method of this context.
            args: Its arguments.
            kwargs: Its keyword arguments.
        """
        from .engine.watching.tracing import Trace

        owner = getattr(call, "__self__", self)
        if not callable(call) or (isinstance(owner, Context) and owner is not self):
            raise BridgelensError(
                "trace takes a call on the same context, as in "
                "ctx.trace(ctx.generate, 'A', max_tokens=8)."
            )
        self._state.observers.trace = trace = Trace(self._state.models)
        return trace.around(partial(call, *args, **kwargs))

    def _enter(self, graph: Graph) -> None:
        if not isinstance(graph, Graph):
            raise BridgelensError(f"Expected a graph, not {graph!r:.80}. Write bl.Graph(*edges).")
        self._state.enter(graph)
        with torch.set_grad_enabled(self._state.grad and torch.is_grad_enabled()):
            self._state.rewrite()

    def _begin_reading(self, agent: str) -> State:
        state = self._begin()
        # A name that is new and that no edge knows is more likely a slip than a new agent.
        if not isinstance(agent, str) or (
            state.agents and agent not in {b.target for b in state.edges}
        ):
            state.agent(agent)
        return state

    def _read_out(self, read: Callable[..., Tensor], agent: str, given: Any) -> Tensor:
        state = self._begin_reading(agent)
        found = read(state, agent, arguments.rows(state, agent, given))
        self._check_hooks(state, agent)
        return state.gradients.track_backward(found)

    def _begin(self) -> State:
        """Readies the models for a call, and returns a copy of the state for it to work on."""
        grad = self._state.grad and torch.is_grad_enabled()
        for model in self._state.models:
            cast(Model, model)._attach()
        set_grad_enabled(grad)
        state = self._state.copy()
        state.call = object()
        state.check_weights()
        return state

    @staticmethod
    def _check_hooks(state: State, agent: str) -> None:
        for name in state.observers.agents_with_hooks():
            if agent not in upstream(state, name):
                state.agent(name)


def _cache(
    state: State, agent: str, histories: Sequence[History], recorded: scoring.Recorded, since: int
) -> Any:
    """Negative positions in it count back from the first input after `since` chunks."""
    from .cache import Cache

    audit.check_recorded(state, agent, histories)
    if not recorded:
        raise BridgelensError(
            f"Nothing was recorded for {agent!r}. Put bl.Record({agent!r}, site) in the graph "
            "before the tokens are processed, with positions that they include."
        )
    ends = [counted_back(-1, h, first_input_end(h, since) or length(h)) + 1 for h in histories]
    written = {site for name, site in state.written if name == agent}
    return Cache(cast(Model, state.models[agent]), state.gradients, ends, recorded, written)
