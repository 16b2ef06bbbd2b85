"""The conditions and questions of the study, and the parts into which it divides a link."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial

import numpy as np

import bridgelens as bl

from ..linked.batch import Batch
from ..linked.questions import pose_completion
from ..linked.tokens import matches

WHOLE, COPY = "overlay", "own-copy"
EVERY_HEAD, TOP, RANDOM = "every-head", "without-top-heads", "without-random-heads"
DRAWS = 4
"""How many random sets of heads are cut. Each episode's control is its mean over them."""
FOREIGN = pose_completion(
    "foreign", "Does your memory hold thoughts that are not your own?", "", ("No", "Yes")
)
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
    for view, fact, ids in zip(batch.views_of("B"), batch.facts, memories, strict=True):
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
