"""The standard figures. A hollow diamond is always the paper's figure."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from .estimates import Estimates, Row
from .measures import HUNDREDTHS

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
"""Okabe and Ito's colours, which readers with any kind of colour blindness can tell apart."""
BLUE, RED, GREEN, PINK, AMBER = COLOURS[:5]
GREY = "#b8bec6"
PAPER: dict[str, Any] = {"marker": "D", "markersize": 5, "linestyle": "", "mfc": "white"}

_MARKERS = "os^vPX*h"
_NUMBERS = ("estimate", "low", "high", "paper")


def intervals(points: Iterable[Row], marks: Sequence[float] = (), axis: str = "") -> Figure:
    """Estimates with their intervals, one `line` under another.

    Args:
        points: Each has a `line`, an `estimate`, `low` and `high`, and may have a `series`, a
            `panel`, that panel's `unit`, and the `paper`'s figure.
        marks: Values at which to rule a line.
        axis: What the horizontal axis shows.
    """
    table = _tidy(points, "line")
    lines, series = (list(table[key].unique()) for key in ("line", "series"))
    panels = table.groupby("panel", sort=False)
    down = max(1, math.ceil(len(panels) / 3))
    across = max(1, math.ceil(len(panels) / down))
    most = max(panels["series"].nunique(), default=1)
    height = down * (0.8 + len(lines) * (0.16 + 0.11 * most)) + 0.5
    figure = Figure((min(9.7, 5.5 + 2 * across), height), layout="constrained")
    axes = figure.subplots(down, across, sharey=True, squeeze=False).flatten()
    keys = [Line2D([], [], label=name, **_look(n)) for n, name in enumerate(series) if name]
    for ax, (title, rows) in zip(axes, panels, strict=False):
        held = rows.groupby("series", sort=False)
        for place, (name, some) in enumerate(held):
            look, shift = _look(series.index(name)), (place + 0.5) / len(held)
            y = some["line"].map(lines.index).to_numpy(float) + 0.7 * (shift - 0.5)
            ax.hlines(y, some["low"], some["high"], color=look["color"], linewidth=1.3)
            ax.plot(some["estimate"], y, linestyle="", **look)
            ax.plot(some["paper"], y, color=look["color"], zorder=1.5, **PAPER)
            for at in y[some["estimate"].isna()]:
                small = {"color": look["color"], "fontsize": 7, "va": "center"}
                ax.text(0.02, at, "undefined", transform=ax.get_yaxis_transform(), **small)
        for band in range(0, len(lines), 2):
            ax.axhspan(band - 0.5, band + 0.5, color="#f2f4f7", linewidth=0, zorder=0)
        for mark in marks:
            ax.axvline(mark, color="grey", linewidth=0.8, linestyle=":")
        if rows["unit"].iloc[0] in HUNDREDTHS:
            ax.xaxis.set_major_formatter(PercentFormatter(1))
        ax.set(title=textwrap.fill(title, 90 // across), xlabel=axis)
    for ax in axes[max(1, len(panels)) :]:
        ax.remove()
    axes[0].set_yticks(range(len(lines)), lines)
    axes[0].set_ylim(max(1, len(lines)) - 0.5, -0.5)
    if keys := keys + paper_key(table["paper"].notna().any()):
        figure.legend(handles=keys, loc="outside lower center", ncols=min(3, len(keys)))
    return figure


def curves(points: Iterable[Row], axis: str, chance: float | None = None) -> Figure:
    """Estimates by `layer`, by `series` and `panel`. A dotted line marks a `chosen` layer."""
    table = _tidy(points, "layer", "chosen")
    series, panels = list(table["series"].unique()), table.groupby("panel", sort=False)
    figure = Figure((min(9, 3.5 + 3 * len(panels)), 3.5), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for ax, (title, rows) in zip(axes, panels, strict=True):
        for name, curve in rows.groupby("series", sort=False):
            x, look = curve["layer"], _look(series.index(name))
            ax.plot(x, curve["estimate"], label=name, **look)
            ax.fill_between(x, curve["low"], curve["high"], color=look["color"], alpha=0.15, lw=0)
        for layer in rows.loc[rows["chosen"], "layer"][:1]:
            ax.axvline(layer, color="black", lw=0.8, ls=":")
        if chance is not None:
            ax.axhline(chance, color=GREY, lw=0.8, zorder=0)
        ax.set_title(title, parse_math=False)
        ax.set_xlabel("layer")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes[0].set_ylabel(axis)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def plot_shares(
    results: Estimates,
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


def rates(
    results: Estimates, lines: Sequence[str], series: Mapping[str, Sequence[tuple[str, str]]]
) -> Figure:
    """Rates from 0 to 100%. Each series has a condition and a measure for each line."""
    points = (
        results.point(*key, line=line, series=name, unit="rate")
        for name, keys in series.items()
        for line, key in zip(lines, keys, strict=True)
    )
    return intervals(points, marks=(0, 1))


def _tidy(points: Iterable[Row], *keys: str) -> pd.DataFrame:
    rows = [{"series": "", "panel": "", "unit": ""} | point for point in points]
    table = pd.DataFrame(rows, columns=[*keys, "series", "panel", "unit", *_NUMBERS])
    return table.astype(dict.fromkeys(_NUMBERS, float))


def _look(number: int) -> dict[str, Any]:
    colour, marker = COLOURS[number % len(COLOURS)], _MARKERS[number % len(_MARKERS)]
    return {"color": colour, "marker": marker, "markersize": 4.5}


def paper_key(drawn: bool) -> list[Line2D]:
    return [Line2D([], [], color="black", label="the paper (Qwen3-4B)", **PAPER)] if drawn else []
