"""Estimates by layer, for the two tests that have no probe-and-patch figure."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from bridgelens import stats


def by_layer(
    curves: Mapping[str, Mapping[int, stats.Estimate]], chosen: int, unit: str, chance: float
) -> Figure:
    figure = Figure((6.5, 3.6), layout="constrained")
    ax = figure.subplots()
    for name, curve in curves.items():
        layers = list(curve)
        value, low, high = zip(*((e.estimate, e.low, e.high) for e in curve.values()), strict=True)
        (line,) = ax.plot(layers, value, "o-", markersize=4, label=name)
        ax.fill_between(layers, low, high, color=line.get_color(), alpha=0.15, lw=0)
        ax.set_xticks(layers)
    ax.axhline(chance, color="#b8bec6", lw=0.8, zorder=0)
    ax.axvline(chosen, color="black", lw=0.8, ls=":")
    ax.set(xlabel="layer", ylabel=unit)
    figure.legend(loc="outside lower center", ncols=3)
    return figure
