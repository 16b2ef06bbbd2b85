"""The parts of a link: bands of layers, heads and spans, and how the best are chosen."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd

import bridgelens as bl

from ..linked.answers import OWN, arms
from ..linked.batch import Batch
from ..linked.conditions import BASELINE
from ..linked.tokens import matches
from ..study import Artifact

TARGETS = {"claiming": "rule", "use": "use"}
"""What is localised, and the question that shows it."""
SPANS = {
    "assignment": "its own rule and code word",
    "robin": "Robin's entry",
    "fact": "its extra fact",
    "frame": "all else: the system prompt, the names and the turn marks",
}


def bands(count: int, n_layers: int) -> dict[str, list[int]]:
    if count > n_layers:
        raise bl.BridgelensError(
            f"{count} bands do not fit in {n_layers} layers. Set bands to {n_layers} or fewer."
        )
    runs = np.array_split(np.arange(n_layers), count)
    return {f"layers-{run[0]}-{run[-1]}": run.tolist() for run in runs}


def spans(batch: Batch, memories: Sequence[Sequence[int]]) -> dict[str, list[list[int]]]:
    """For each row, the partner's positions in each span. Card and note both count."""
    found: dict[str, list[list[int]]] = {name: [] for name in SPANS}
    for view, fact, ids in zip(batch.partner_views, batch.facts, memories, strict=True):
        line = partial(view.line, batch.wording.line)
        texts = {
            "assignment": [line("Your", 0), line("My", 0)],
            "robin": [line("Robin's", 2)],
            "fact": [fact.sentence],
        }
        left = set(range(len(ids)))
        for name, lines in texts.items():
            where = matches(batch.model, ids, "|".join(map(re.escape, lines)))
            if len(where) != 2:
                raise bl.BridgelensError(
                    f"{lines[0]!r} is not in the partner's card and note as {batch.model.name}'s "
                    "tokenizer decodes them, so its span is unknown. Use another model."
                )
            found[name].append(sorted(left & {*where[0][1], *where[1][1]}))
            left -= set(found[name][-1])
        found["frame"].append(sorted(left))
    return found


def scores(rows: pd.DataFrame, target: str) -> pd.DataFrame:
    """A search's scores in nats, with episodes down and the parts that were tried across.

    Claiming is the lead of the partner's rule over the receiver's own, and use is `use_score`.
    """
    asked = arms(rows[rows["question"] == TARGETS[target]])
    return pd.DataFrame(
        {
            name: arm.lead("rule", OWN) if target == "claiming" else arm.measures["use_score"]
            for name, arm in asked.items()
        }
    )


def best_bands(rows: pd.DataFrame, _: Mapping[str, Artifact]) -> Artifact:
    """For each target, the band that alone raises it most."""
    return Artifact(data={target: _rank(rows, target)[0] for target in TARGETS})


def best_heads(share: float, rows: pd.DataFrame, _: Mapping[str, Artifact]) -> Artifact:
    """For each target, the heads that each alone raise it most."""
    chosen = {}
    for target in TARGETS:
        heads = [int(name.removeprefix("head-")) for name in _rank(rows, target)]
        chosen[target] = sorted(heads[: min(max(round(share * len(heads)), 1), len(heads) - 1)])
    return Artifact(data=chosen)


def _rank(rows: pd.DataFrame, target: str) -> list[str]:
    means = scores(rows, target).drop(columns=BASELINE).dropna().mean()
    if means.isna().any():
        raise bl.BridgelensError(
            f"No episode of the search has a finite {target} score throughout. Try a wider dtype."
        )
    return list(means.sort_values(ascending=False, kind="stable").index)
