"""The figures that only this study draws."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ..analysis.estimates import Estimates
from ..analysis.figures import (
    AMBER,
    BLUE,
    COLOURS,
    GREEN,
    PAPER,
    PINK,
    RED,
    paper_key,
)


def plot_dose(
    results: Estimates, weights: Mapping[str, float], series: Mapping[str, str]
) -> Figure:
    """Rates against the link's weight. `series` maps measures to labels."""
    figure, ax = _figure()
    colours = (RED, AMBER, PINK, GREEN, BLUE)
    nudges = np.linspace(-0.025, 0.025, len(series)) * max(weights.values())  # Parts the diamonds.
    for (measure, name), colour, nudge in zip(series.items(), colours, nudges, strict=True):
        if conditions := results.among(sorted(weights, key=weights.__getitem__), measure):
            x = [weights[condition] for condition in conditions]
            y, low, high, paper = _columns(results, [(c, measure) for c in conditions])
            style = "--" if measure.startswith("report") else "-"
            ax.plot(x, y, style, marker="o", markersize=4, color=colour, label=name)
            ax.fill_between(x, low, high, color=colour, alpha=0.12, linewidth=0)
            ax.plot(np.add(x, nudge), paper, color=colour, **PAPER)
    ax.set(xlabel="weight of the partner's memory", ylabel="share of answers", ylim=(-0.03, 1.03))
    ax.set_xticks(ticks := sorted(set(weights.values())), [f"{tick:g}" for tick in ticks])
    return _finish(figure, ax)


def plot_routes(results: Estimates, conditions: Mapping[str, str]) -> Figure:
    """Claiming against access. `conditions` maps each to the marker of its route."""
    figure, ax = _figure(height=max(3.8, 0.25 * len(conditions)))
    for index, (condition, marker) in enumerate(conditions.items()):
        keys = [(condition, "access_rule"), (condition, "claiming_rule")]
        (x, y), low, high, paper = _columns(results, keys)
        colour = COLOURS[index % len(COLOURS)]
        ax.hlines(y, low[0], high[0], color=colour, linewidth=0.8, alpha=0.6)
        ax.vlines(x, low[1], high[1], color=colour, linewidth=0.8, alpha=0.6)
        ax.plot(x, y, marker, color=colour, markersize=7, label=condition)
        ax.plot(*paper, color=colour, **PAPER)
    ax.set(xlim=(-0.03, 1.03), xlabel="access: names the partner's rule as the partner's")
    ax.set(ylim=(-0.03, 1.03), ylabel="claiming: names it as its own")
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    return _finish(figure, ax)


def plot_histogram(probabilities: np.ndarray) -> Figure:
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


def _columns(results: Estimates, keys: Sequence[tuple[str, str]]) -> np.ndarray:
    columns = ("estimate", "low", "high", "paper")
    return np.array([[results.get(*key, column) for key in keys] for column in columns])


def _figure(height: float = 3.6) -> tuple[Figure, Axes]:
    figure = Figure((8.5, height), layout="constrained")
    return figure, figure.subplots()


def _finish(figure: Figure, ax: Axes) -> Figure:
    """A panel of rates, with its legend beside it."""
    diamonds = (line.get_xydata() for line in ax.lines if line.get_marker() == PAPER["marker"])
    drawn = any(np.isfinite(points).all(-1).any() for points in diamonds)
    handles = [*ax.get_legend_handles_labels()[0], *paper_key(drawn)]
    ax.legend(handles=handles, loc="upper left", bbox_to_anchor=(1.01, 1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    return figure
