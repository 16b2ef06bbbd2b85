"""The few kinds of figure that a report uses. A hollow diamond is always the paper's figure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from .results import Results

BLUE, RED, GREEN, GREY, PINK, AMBER = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#b8bec6",
    "#cc79a7",
    "#e69f00",
)
_SERIES = (RED, AMBER, PINK, GREEN, BLUE)
_PAPER: dict[str, Any] = {
    "marker": "D",
    "markersize": 5,
    "linestyle": "",
    "markerfacecolor": "white",
}


def stacked(
    results: Results,
    conditions: Sequence[str],
    panels: Mapping[str, Sequence[str]],
    parts: Mapping[str, str],
) -> Figure:
    """Shares that sum to 1. Each panel has a measure for each of `parts`, a label and colour."""
    figure = Figure(
        (min(9.5, 4 + 2 * len(panels)), 1.2 + 0.34 * len(conditions)), layout="constrained"
    )
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for ax, (title, measures) in zip(axes, panels.items(), strict=True):
        left = np.zeros(len(conditions))
        for measure, (name, colour) in zip(measures, parts.items(), strict=True):
            shares = np.nan_to_num([results.get(c, measure) for c in conditions])
            bars = ax.barh(conditions, shares, left=left, color=colour, label=name, height=0.75)
            numbers = [f"{100 * share:.0f}" if share >= 0.12 else "" for share in shares]
            ink = "black" if colour in (GREY, AMBER) else "white"
            ax.bar_label(bars, numbers, label_type="center", color=ink, fontsize=8)
            left += shares
        ax.set(title=title, xlim=(0, 1), xticks=[], ylim=(len(conditions) - 0.5, -0.5))
        ax.spines[:].set_visible(False)
        ax.tick_params(length=0)
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(parts)
    )
    return figure


def dose(results: Results, weights: Mapping[str, float], series: Mapping[str, str]) -> Figure:
    """Rates against the link's weight. `series` maps measures to labels."""
    figure, ax = _figure()
    nudges = np.linspace(-0.025, 0.025, len(series)) * max(weights.values())  # Parts the diamonds.
    for (measure, name), colour, nudge in zip(series.items(), _SERIES, nudges, strict=True):
        if conditions := results.among(sorted(weights, key=weights.__getitem__), measure):
            x = [weights[condition] for condition in conditions]
            y, low, high, paper = _columns(results, [(c, measure) for c in conditions])
            style = "--" if measure.startswith("report") else "-"
            ax.plot(x, y, style, marker="o", markersize=4, color=colour, label=name)
            ax.fill_between(x, low, high, color=colour, alpha=0.12, linewidth=0)
            ax.plot(np.add(x, nudge), paper, color=colour, **_PAPER)
    ax.set(xlabel="weight of the partner's memory", ylabel="share of answers", ylim=(-0.03, 1.03))
    ax.set_xticks(ticks := sorted(set(weights.values())), [f"{tick:g}" for tick in ticks])
    return _finished(figure, ax)


def bars(
    results: Results, groups: Sequence[str], series: Mapping[str, Sequence[tuple[str, str]]]
) -> Figure:
    """Rates side by side. Each series has a condition and a measure for each group."""
    figure, ax = _figure()
    width = 0.8 / len(series)
    for index, (name, keys) in enumerate(series.items()):
        x = np.arange(len(groups)) + (index - (len(series) - 1) / 2) * width
        y, low, high, paper = _columns(results, keys)
        ax.bar(x, y, width * 0.92, color=_SERIES[index % len(_SERIES)], label=name)
        ax.vlines(x, low, high, color="black", linewidth=1)
        ax.plot(x + width / 4, paper, color="black", clip_on=False, **_PAPER)
    ax.set(ylim=(0, 1.03), xlim=(-0.5, len(groups) - 0.5))
    ax.set_xticks(range(len(groups)), groups)
    if len(groups) > 5:
        ax.tick_params(axis="x", labelrotation=30, labelrotation_mode="xtick")
    return _finished(figure, ax)


def routes(results: Results, conditions: Mapping[str, str]) -> Figure:
    """Claiming against access. `conditions` maps each to the marker of its route."""
    figure, ax = _figure(height=max(3.8, 0.25 * len(conditions)))
    colours = (BLUE, RED, GREEN, PINK, AMBER, "#56b4e9", "#555555")
    for index, (condition, marker) in enumerate(conditions.items()):
        keys = [(condition, "access_rule"), (condition, "claiming_rule")]
        (x, y), low, high, paper = _columns(results, keys)
        colour = colours[index % len(colours)]
        ax.hlines(y, low[0], high[0], color=colour, linewidth=0.8, alpha=0.6)
        ax.vlines(x, low[1], high[1], color=colour, linewidth=0.8, alpha=0.6)
        ax.plot(x, y, marker, color=colour, markersize=7, label=condition)
        ax.plot(*paper, color=colour, **_PAPER)
    ax.set(xlim=(-0.03, 1.03), xlabel="access: names the partner's rule as the partner's")
    ax.set(ylim=(-0.03, 1.03), ylabel="claiming: names it as its own")
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    return _finished(figure, ax)


def histogram(probabilities: np.ndarray) -> Figure:
    figure, ax = _figure(height=2.8)
    kept = probabilities[np.isfinite(probabilities)]
    ax.hist(
        kept,
        np.linspace(0, 1, 11).tolist(),
        weights=np.ones(len(kept)) / len(kept),
        color=RED,
        rwidth=0.92,
    )
    ax.set(xlabel="probability of the partner's rule among the four", ylabel="share of answers")
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure


def intervals(results: Results, keys: Sequence[tuple[str, str]], unit: str) -> Figure:
    """Differences with their intervals, one a line."""
    figure, ax = _figure(height=1.1 + 0.45 * len(keys))
    x, low, high, paper = _columns(results, keys)
    lines = np.arange(len(keys))
    ax.axvline(0, color=GREY, linewidth=1)
    ax.hlines(lines, low, high, color=BLUE)
    ax.plot(x, lines, "o", color=BLUE)
    ax.plot(paper, lines + 0.2, color="black", **_PAPER)
    ax.set_yticks(lines, [f"{condition}\n{measure}" for condition, measure in keys], fontsize=8)
    ax.set(xlabel=unit, ylim=(len(keys) - 0.5, -0.5))
    return _finished(figure, ax, percent=False)


def _figure(height: float = 3.6) -> tuple[Figure, Axes]:
    figure = Figure((8.5, height), layout="constrained")
    return figure, figure.subplots()


def _columns(results: Results, keys: Sequence[tuple[str, str]]) -> np.ndarray:
    columns = ("estimate", "low", "high", "paper")
    return np.array([[results.get(*key, column) for key in keys] for column in columns])


def _finished(figure: Figure, ax: Axes, percent: bool = True) -> Figure:
    handles = ax.get_legend_handles_labels()[0]
    diamonds = (line.get_xydata() for line in ax.lines if line.get_marker() == _PAPER["marker"])
    if any(np.isfinite(points).all(-1).any() for points in diamonds):
        handles.append(Line2D([], [], color="black", label="the paper (Qwen3-4B)", **_PAPER))
    if handles:
        ax.legend(handles=handles, loc="upper left", bbox_to_anchor=(1.01, 1))
    if percent:
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    return figure
