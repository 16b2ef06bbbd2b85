"""The paper's figures, and which of them a run can be set beside."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from importlib.resources import files

import pandas as pd

from ..analysis.measures import Measure
from .config import OwnershipConfig


def beside(estimates: pd.DataFrame, samples: Iterable[str]) -> pd.DataFrame:
    """The estimates with the figures on Qwen3-4B-Instruct-2507, from the first sample with each."""
    with files(__package__).joinpath("published.csv").open(encoding="utf-8") as file:
        figures = pd.read_csv(file, comment="#", index_col="sample")
    keys = ["condition", "measure"]
    first = figures.loc[list(samples)].drop_duplicates(keys).reset_index().set_index(keys)
    theirs = first.reindex(pd.MultiIndex.from_frame(estimates[keys]))
    source = (theirs["sample"] + ", " + theirs["source"]).fillna("")
    return estimates.assign(paper=theirs["value"].to_numpy(), paper_source=source.to_numpy())


def incomparable(study: OwnershipConfig, declared: Mapping[str, Measure], able: bool) -> set[str]:
    """The measures on which the run and the paper do not compare.

    A share of answers means the same on any materials. Nats, tokens and attention take the
    paper's own procedure. Nothing compares for a model that cannot do the task.
    """
    alike = study.materials == "paper" and study.readout == "options" and study.reflection
    return {
        name
        for name, measure in declared.items()
        if not (able and (alike or measure.unit in ("rate", "points")))
    }
