"""Pictures of grids, of attention and of values over tokens. They show in a notebook."""

from __future__ import annotations

import re
from collections.abc import Sequence
from html import escape
from io import BytesIO
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from pandas import DataFrame

from ..context import Context
from ..engine.passes.view import Linker
from ..engine.state.kv_cache import ids_of
from ..errors import BridgelensError, integer
from ..models.sites import kind_of, layer_of
from ..specs.fields import Indices, require_within
from ..specs.frozen import as_list

_SPLICED = "#d55e00"


class _Picture(Figure):
    """A notebook shows a plain figure only once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        self.savefig(image := BytesIO(), format="png")
        return image.getvalue()


class _Html(str):
    def _repr_html_(self) -> str:
        return str(self)


def heat_map(grid: Any, *, labels: Sequence[str] | None = None) -> Figure:
    """A matplotlib figure of a grid of numbers, with zero as white.

    Args:
        grid: What `sweep` gave, what `grid` gave for one or two axes (its rows are averaged), or
            any table, array or tensor with one or two dimensions.
        labels: A name for each column, such as `model.str_tokens(prompt)`.

    Example:
        >>> bl.heat_map(pd.DataFrame([[0.0, 1.0], [-1.0, 0.5]])).savefig("grid.png")
    """
    table = _table(grid)
    lines, columns = table.shape
    if labels is not None and len(labels) != columns:
        raise BridgelensError(f"Give one label for each of the {columns} columns.")
    figure = _Picture(
        (min(3 + 0.35 * columns, 16), min(2 + 0.22 * lines, 16)), layout="constrained"
    )
    axes, values = figure.subplots(), table.to_numpy(float)
    limit = _limit(values)
    image = axes.imshow(values, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto")
    is_sweep = "clean" in table.attrs
    figure.colorbar(image, label="share of the clean result restored" if is_sweep else "")
    turn = 0 if labels is None and columns < 30 else 90
    _name(axes.xaxis, table.columns if labels is None else labels, rotation=turn)
    _name(axes.yaxis, table.index)
    axes.set(xlabel=table.columns.name, ylabel=table.index.name, title=table.attrs.get("site"))
    return figure


def attention_map(
    ctx: Context, agent: str, site: str, *, heads: Indices = None, row: int = 0
) -> Figure:
    """A matplotlib figure of a layer's attention, a panel a head, with spliced keys in orange.

    Args:
        ctx: A context that has recorded the pattern.
        agent: Whose attention to show.
        site: One layer's pattern, such as "blocks.9.attn.hook_pattern".
        heads: The heads to show. By default, all.
        row: The row to show.

    Example:
        >>> ctx = bl.Context(model, bl.Graph(bl.Record("A", "blocks.0.attn.hook_pattern")))
        >>> ctx.feed({"A": "Monday, Tuesday,"})
        >>> bl.attention_map(ctx, "A", "blocks.0.attn.hook_pattern", heads=[1]).savefig("head.png")
    """
    cache, state, model = ctx.cache(agent), ctx._state, ctx.model_of(agent)
    if kind_of(site) != "pattern" or site not in cache.positions:
        raise BridgelensError(f"Name one layer's hook_pattern that was recorded, not {site!r}.")
    chosen = range(model.n_heads) if heads is None else np.atleast_1d(as_list(heads)).tolist()
    require_within("head", sorted(integer("A head", head, 0) for head in chosen), model.n_heads)
    require_within("row", [integer("row", row, least=0)], state.rows)
    queries = [at for at in cache.positions[site][row].tolist() if at >= 0]
    if not queries:
        raise BridgelensError(f"No token of row {row} was recorded at {site}.")
    own = model._token_texts(ctx.tokens(agent)[row])[: queries[-1] + 1]
    spliced = _spliced_names(ctx, agent, site, row)
    pattern = cache[site][row, :, : len(queries), : len(spliced) + len(own)].detach().float().cpu()

    across = min(len(chosen), 3)
    down = -(-len(chosen) // across)
    width, height = (min(1.5 + 0.17 * size, 12) for size in (pattern.shape[2], len(queries)))
    figure = _Picture((1 + across * width, down * height), layout="constrained")
    for place, head in enumerate(chosen, start=1):
        axes = figure.add_subplot(down, across, place, title=f"head {head}")
        image = axes.imshow(pattern[head].numpy(), cmap="Blues", vmin=0, vmax=1, aspect="auto")
        _name(axes.xaxis, [*spliced, *own], rotation=90, size=8)
        _name(axes.yaxis, [own[at] for at in queries], size=8)
        for at, label in zip(axes.get_xticks(), axes.get_xticklabels(), strict=True):
            label.set_color(_SPLICED if at < len(spliced) else "black")
        if spliced:
            axes.axvline(len(spliced) - 0.5, color=_SPLICED)
    figure.colorbar(image, ax=figure.axes, label="attention")
    figure.suptitle(site + (": spliced keys are orange" if spliced else ""))
    return figure


def circuit_map(edges: DataFrame) -> Figure:
    """A matplotlib figure of a circuit, with the embedding at the bottom and the logits at the top.

    An edge is blue if its score is positive and red otherwise, and its width shows the size.
    It is dotted if it goes into queries, and dashed if it goes into keys.

    Args:
        edges: Some rows of the table from `bl.edge_attribution`, such as its first 50.

    Example:
        >>> edges = pd.DataFrame({"source": ["embed"], "target": ["M0"], "score": [1.5]})
        >>> bl.circuit_map(edges).savefig("circuit.png")
    """
    if not (
        isinstance(edges, DataFrame) and {"source", "target", "score"} <= {*edges} and len(edges)
    ):
        raise BridgelensError("Give some rows of the table from bl.edge_attribution.")

    def height(node: str) -> float:
        if not (layer := re.search(r"\d+", node)):
            return -1 if node == "embed" else np.inf
        return int(layer[0]) + 0.5 * node.startswith("MLP")

    ends = edges["target"].str.partition(".")
    nodes = sorted({*edges["source"], *ends[0]}, key=lambda node: (height(node), len(node), node))
    levels = [list(level) for _, level in groupby(nodes, height)]
    # Neighbouring levels are staggered, so that a long edge does not hide behind the nodes between.
    at = {
        node: (n - (len(level) - 1) / 2 + 0.3 * (y % 3 - 1), y)
        for y, level in enumerate(levels)
        for n, node in enumerate(level)
    }
    figure = _Picture((min(3 + max(map(len, levels)), 16), 1 + 0.55 * len(levels)))
    axes, limit = figure.add_axes((0, 0, 1, 1)), _limit(edges["score"].to_numpy())
    for source, target, kind, score in zip(
        edges["source"], ends[0], ends[2], edges["score"], strict=True
    ):
        style = {"q": ":", "k": "--"}.get(kind, "-")
        colour, width = "#2166ac" if score > 0 else "#b2182b", 0.4 + 4 * abs(score) / limit
        axes.plot(
            *zip(at[source], at[target], strict=True),
            style,
            color=colour,
            linewidth=width,
            alpha=0.6,
        )
    box = {"boxstyle": "round", "facecolor": "white", "edgecolor": "grey"}
    for node, (x, y) in at.items():
        axes.text(x, y, node, ha="center", va="center", size=8, bbox=box, parse_math=False)
    axes.set_axis_off()
    axes.margins(0.12, 0.05)
    return figure


def token_map(tokens: Sequence[str], values: Any) -> str:
    """HTML of a text with each token coloured by its value: blue above zero, red below.

    Args:
        tokens: The tokens' texts, as from `model.str_tokens`.
        values: A number for each, such as a row of `ctx.logprobs`. NaN has no colour, and may pad
            the end.

    Example:
        >>> "Tuesday" in bl.token_map(["Monday", " Tuesday"], [0.2, -1.0])
        True
    """
    numbers = _table(values).to_numpy(float)
    if (
        len(numbers) > 1
        or numbers.size < len(tokens)
        or not np.isnan(numbers[0, len(tokens) :]).all()
    ):
        raise BridgelensError(f"Give one value for each of the {len(tokens)} tokens.")
    spans, shades = [], colormaps["RdBu"](0.5 + 0.3 * (numbers[0] / _limit(numbers)).clip(-1, 1))
    for token, value, shade in zip(tokens, numbers[0], shades, strict=False):
        colour = "none" if np.isnan(value) else to_hex(shade)
        spans.append(
            f'<span title="{value:.4g}" style="background:{colour}">{escape(str(token))}</span>'
        )
    style = "font-family:monospace;white-space:pre-wrap;color:black;background:white"
    return _Html(f'<div style="{style}">{"".join(spans)}</div>')


def _table(grid: Any) -> DataFrame:
    if isinstance(grid, DataFrame) and {"row", "value"} < {*grid.columns}:
        axes = [name for name in grid.columns if name not in ("row", "value")]
        if len(axes) > 2:
            raise BridgelensError(
                f"A heat map shows two axes, and this grid has {', '.join(axes)}. Select a value "
                "of the others, and drop their columns."
            )
        if grid["value"].dtype.kind not in "biuf":
            raise BridgelensError("A heat map needs numbers, and this grid's values are texts.")
        grid = grid.astype({name: str for name in axes if grid[name].dtype == object})
        means = grid.groupby(axes, sort=False, dropna=False)["value"].agg(
            lambda rows: rows.mean(skipna=False)
        )
        return means.unstack(sort=False) if len(axes) == 2 else means.to_frame("").T
    try:
        table = grid if isinstance(grid, DataFrame) else DataFrame(np.atleast_2d(as_list(grid)))
        if table.to_numpy(float).size:
            return table
    except (TypeError, ValueError):
        pass
    raise BridgelensError(
        "Give numbers in one or two dimensions, or a table of bl.grid or bl.sweep."
    )


def _limit(values: np.ndarray) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0)) or 1.0


def _name(axis: Any, names: Any, **style: Any) -> None:
    step = 1 + len(names) // 60
    shown = ["".join(c if c.isprintable() else repr(c)[1:-1] for c in str(name)) for name in names]
    axis.set_ticks(range(0, len(names), step), shown[::step], parse_math=False, **style)


def _spliced_names(ctx: Context, agent: str, site: str, row: int) -> list[str]:
    """The spliced keys' tokens if the graph's links account for them, or else their numbers."""
    state = ctx._state
    kept = [
        part for bound in state.edges if bound.target == agent for part in bound.kept.get(site, ())
    ]
    count = max(part.spliced[part.rows == row].max(initial=0) for part in kept)
    links = [
        link
        for link in state.acting(Linker, agent)
        if layer_of(site) in (link.edge.layers or [layer_of(site)]) and link.source in state.agents
    ]
    names = []
    for link in links:
        history = state.agents[link.edge.source].histories[row]
        texts = link.source_model._token_texts(
            ids_of(history)[: link.edge._fixed_length(link, history)]
        )
        names += [f"{link.source}: {text}" for text in texts]
    began = min(b.since[agent] for b in state.edges if b.target == agent and site in b.kept)
    fits = len(names) == count or (len(links) == 1 and len(names) > count)
    is_known = fits and all(link.since[agent] <= began for link in links)
    return names[:count] if is_known else [f"spliced {key}" for key in range(count)]
