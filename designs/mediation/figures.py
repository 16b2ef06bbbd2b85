"""The report's two figures."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

if TYPE_CHECKING:
    from pandas import DataFrame


def forest(
    found: DataFrame, conditions: Sequence[str], panels: Mapping[str, Mapping[str, str]]
) -> Figure:
    """Estimates by condition. Each panel has a title, and measures with their labels."""
    figure = Figure((9.5, 1.9 + 0.55 * len(conditions)), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for ax, (title, measures) in zip(axes, panels.items(), strict=True):
        for place, (measure, label) in enumerate(measures.items()):
            rows = found.loc[[(condition, measure) for condition in conditions]]
            y = np.arange(len(rows)) + (place - (len(measures) - 1) / 2) * 0.7 / len(measures)
            colour = f"C{place}"
            ax.hlines(y, rows["low"], rows["high"], color=colour)
            ax.plot(rows["estimate"], y, "o", color=colour, markersize=5, label=label)
            for at in y[rows["estimate"].isna()]:
                ax.text(0.02, at, "undefined", color=colour, fontsize=7, va="center")
        for mark in (0, 1):
            ax.axvline(mark, color="#b8bec6", linewidth=0.8, zorder=0)
        ax.set(title=title, ylim=(len(conditions) - 0.5, -0.5))
        ax.set_yticks(range(len(conditions)), conditions)
        ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=2, fontsize=9)
    return figure


def by_layer(found: DataFrame, conditions: Sequence[str], layers: Sequence[int]) -> Figure:
    """The activation variant at single layers and at all, beside its reference."""
    figure = Figure((9.5, 3.6), layout="constrained")
    singly, whole = figure.subplots(1, 2, sharey=True, width_ratios=(3, 1))
    for place, condition in enumerate(conditions):
        own, shift = found.loc[condition], (place - (len(conditions) - 1) / 2) / len(conditions)
        rows = own.loc[[f"MS_activations_{layer}" for layer in layers]]
        _points(singly, np.add(layers, 0.6 * shift), rows, f"C{place}", "o-", condition)
        rows = own.loc[["MS_activations", "MS_activations_reference"]]
        _points(whole, np.add([0, 1], 0.6 * shift), rows, f"C{place}", "o")
    singly.set(
        xlabel="layer patched", ylabel="share of TE", xticks=layers[:: 1 + len(layers) // 20]
    )
    whole.set_xticks([0, 1], ["all layers", "reference"])
    whole.set_xlim(-0.5, 1.5)
    for ax in (singly, whole):
        ax.axhline(0, color="#b8bec6", linewidth=0.8, zorder=0)
    figure.legend(loc="outside lower center", ncols=len(conditions))
    return figure


def _points(
    ax: Axes, x: np.ndarray, rows: DataFrame, colour: str, style: str, label: str | None = None
) -> None:
    ax.vlines(x, rows["low"], rows["high"], color=colour, linewidth=1)
    ax.plot(x, rows["estimate"], style, color=colour, markersize=4, linewidth=1, label=label)
