"""The rows of several seeds as those of one run."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import pandas as pd

Frames = Mapping[str, pd.DataFrame]

_APART = 10**7  # More than any run's episodes.


def stack_seeds(trials: Mapping[int, Frames], keys: Collection[str]) -> dict[str, pd.DataFrame]:
    """Each stage's rows with a column `pooled_seed`, and with no value of `keys` in two seeds."""

    def apart(value: object, place: int) -> object:
        if isinstance(value, list):
            return [apart(one, place) for one in value]
        if isinstance(value, str):
            return str(int(value) + place * _APART) if value.isdecimal() else f"{place} {value}"
        return value + place * _APART if isinstance(value, int | float) else value

    stages: dict[str, list[pd.DataFrame]] = {}
    for place, (seed, frames) in enumerate(trials.items()):
        for name, rows in frames.items():
            moved = {key: [apart(v, place) for v in rows[key]] for key in keys if key in rows}
            stages.setdefault(name, []).extend(
                [rows.assign(pooled_seed=seed, **moved)] if len(rows) else []
            )
    return {
        name: pd.concat(some, ignore_index=True) if some else pd.DataFrame()
        for name, some in stages.items()
    }


def by_seed(rows: pd.DataFrame) -> list[pd.DataFrame]:
    """Rows that may be pooled, seed by seed."""
    if "pooled_seed" not in rows:
        return [rows]
    return [some for _, some in rows.groupby("pooled_seed", sort=False)]
