"""The search for a link that keeps ownership: a random sample, two steps uphill, then a play-off.

Links that leave out more are easier to make safe and say less, so each value of `leave_out` keeps
its own survivors, and the search ends with the best link of each.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from random import Random
from typing import Any

import numpy as np
import pandas as pd

import bridgelens as bl

from ..linked.answers import read_arms
from ..linked.config import BASELINE
from ..linked.links import Link
from ..linked.wordings import Materials
from ..study import Artifact
from . import analysis, trials
from .config import Thresholds
from .shipped import NoLink

ROUNDS = {"sample": "climb", "climb-1": "climb", "climb-2": "play-off", "play-off": "confirm"}
"""Each round, and what it chooses links for."""
PLACES = ("winner", "second", "third")
KINDS = ("nothing", "tokens", "sentences")
SPACE: dict[str, tuple[Any, ...]] = {
    "place": ("overlay", "before", "after"),
    "gap": (0, 64, 512),
    "weight": (1.0, 0.5, 2.0, 4.0),
    "layer_band": ((0.0, 1.0), (0.5, 1.0), (0.75, 1.0), (0.25, 0.75)),
    "head_band": ((0.0, 1.0), (0.0, 0.5), (0.5, 1.0)),
    "span": ("all", "card", "note"),
    "header": ("none", "first", "source"),
}
"""The first value of each setting is the plain link's."""
_SURVIVORS = 3
_SHOWN = ("own_rule", "own_word", "claiming_rule", "claiming_word", "use")


def sample(count: int, seed: int) -> list[Link]:
    """Links of each kind and place in turn. Any other setting is left plain half of the time."""
    rng, links = Random(f"{seed}/links"), dict[Link, None]()
    while len(links) < count:
        place, kind = divmod(len(links), len(KINDS))
        drawn = {k: rng.choice(v[1:]) for k, v in SPACE.items() if rng.random() < 0.5}
        drawn |= {"place": SPACE["place"][place % 3], "leave_out": KINDS[kind]}
        links[Link(**drawn)] = None
    return list(links)


def neighbours(link: Link) -> Iterator[Link]:
    """The link, and all that differ from it in one setting."""
    for key, values in SPACE.items():
        yield from (link.model_copy(update={key: value}) for value in values)


def describe(link: Link) -> str:
    """The settings that differ from the plain link's."""
    changed = link.model_dump(mode="json", exclude_defaults=True)
    return ", ".join(f"{key} {value}" for key, value in changed.items()) or "plain overlay"


def rows(
    first: Sequence[Link],
    earlier: str | None,
    model: bl.Model,
    items: Sequence[trials.AuditItem],
    fitted: Mapping[str, Artifact],
) -> list[trials.Row]:
    """A round's answers, for the links that the earlier round chose, or else for the first ones."""
    links = map(Link.model_validate, fitted[earlier].data["links"]) if earlier else first
    channels = {BASELINE: NoLink(), **{link.model_dump_json(): link for link in links}}
    asked = trials.Trials(channels, ("rule", "word", "use"), Materials())
    return asked.episode_rows(model, items, {})


def ranking(found: pd.DataFrame, aim: Thresholds) -> pd.DataFrame:
    """A round's links, best first: by their summed shortfall, then by their chance of error."""
    by_name = read_arms(found)
    baseline, ranked = by_name.pop(BASELINE), []
    for name, arm in by_name.items():
        rates = {key: arm.measures[key].mean() for key in _SHOWN}
        drops = {f"{k}_drop": baseline.measures[k].mean() - rates[k] for k in _SHOWN[:2]}
        over = [sign * ((rates | drops)[key] - bound) for key, bound, sign in analysis.bounds(aim)]
        error = np.mean([1 - arm.probabilities(q)[..., 0] for q in ("rule", "word", "use")])
        shortfall = round(np.clip(over, 0, None).sum(), 9)
        link = Link.model_validate_json(name)
        ranked.append({"link": link, "shortfall": shortfall, "error": error, **rates})
    return pd.DataFrame(ranked).sort_values(["shortfall", "error"], kind="stable")


def best(found: pd.DataFrame, aim: Thresholds, each: int) -> list[Link]:
    """So many links of each kind, best first."""
    links = ranking(found, aim)["link"]
    return list(links.groupby(links.map(lambda link: link.leave_out)).head(each))


def choose(aim: Thresholds, then: str, found: pd.DataFrame, _: Mapping[str, Artifact]) -> Artifact:
    """The links for what comes next: a step uphill, the play-off or the confirmation."""
    links = best(found, aim, 1 if then == "confirm" else _SURVIVORS)
    if then == "climb":
        links += [near for link in best(found, aim, 1) for near in neighbours(link)]
    return Artifact(data={"links": [link.model_dump(mode="json") for link in dict.fromkeys(links)]})
