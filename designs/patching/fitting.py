"""Probes every place and layer against baselines, and chooses a site without the test splits."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from sklearn.base import clone
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression

import bridgelens as bl
from bridgelens import probes
from bridgelens.probes.storage import PROBES

from .episodes import Episode, Tokens, tokenise
from .procedure import Procedure
from .reading import Site, activations, embeddings

SPLITS = ("train", "validation", "test", "held-out")
_WORD = re.compile(r"\w+|[^\w\s]")
_UNTRAINED: WeakKeyDictionary[bl.Model, dict[int, bl.Model]] = WeakKeyDictionary()

Held = Mapping[Site, np.ndarray]
Rows = list[dict[str, Any]]
Merits = Callable[[Rows], Sequence[Any]]
"""From the probes' rows to a value for each. The site with the highest value is chosen."""


def probe_rows(
    procedure: Procedure,
    model: bl.Model,
    episodes: Sequence[Episode],
    merits: Merits | None = None,
) -> Rows:
    """One row for each place and layer. Its lists follow the test or the held-out episodes.

    The best site is the most accurate on validation, unless `merits` ranks them otherwise. Its row
    also has what the baselines got right.
    """
    task, layers = _Task(procedure, episodes), procedure.layers_of(model)
    y, train, test, held = task.y, task.train, task.test, task.held
    found = task.activations(model, layers, test | held)
    results = task.sweep(found, test, procedure.controls)
    by_words = {place: _bag_of_words(model, episodes, place, train) for place in episodes[0].places}
    aside = np.array([episode.aside for episode in episodes])
    rows = {}
    for site, result in results.items():
        x = found[site]
        rows[site] = {
            "place": site[0],
            "layer": site[1],
            "validation_accuracy": result.validation_accuracy,
            "types": len(set(task.types[train])),
            "recurrence": result.recurrence,
            "groups": task.groups[test].tolist(),
            "correct": result.correct.tolist(),
            "control_correct": result.control_correct.tolist(),
            "held_groups": task.groups[held].tolist(),
            "held_correct": (result.probe.predict(x) == y)[held].tolist(),
            "words_correct": (by_words[site[0]] == y)[held].tolist(),
            **_weights("label", result.probe),
        }
        if len(set(aside[train])) > 1:
            rows[site] |= _weights("aside", clone(result.probe).fit(x[train], aside[train]))

    best = _mark_chosen(rows, [row["validation_accuracy"] for row in rows.values()])
    if merits:
        best = _mark_chosen(rows, merits(list(rows.values())))
    for prefix, split in (("", test), ("held_", held)):
        rows[best][f"{prefix}clusters"] = [list(episodes[n].clusters) for n in split.nonzero()[0]]
    if held.any():
        rows[best] |= task.baseline("embeddings", embeddings(model, episodes))
        if procedure.untrained:
            untrained = _untrained_model(model, procedure.seed)
            rows[best] |= task.baseline("untrained", task.activations(untrained, layers, held))
    return list(rows.values())


def _mark_chosen(rows: Mapping[Site, dict[str, Any]], merits: Sequence[Any]) -> Site:
    """Marks each place's `chosen` row and the `best` of all. In a tie the earlier layer wins."""
    merit = dict(zip(rows, merits, strict=True))
    best = max(merit, key=merit.__getitem__)
    for site, row in rows.items():
        chosen = max((other for other in rows if other[0] == site[0]), key=merit.__getitem__)
        row.update(chosen=site == chosen, best=site == best)
    return best


def probes_at(
    procedure: Procedure, model: bl.Model, episodes: Sequence[Episode], sites: Sequence[Site]
) -> Rows:
    """The rows of probes that are fitted on all of the episodes, and are not tested."""
    found = activations(model, episodes, sorted({layer for _, layer in sites}))
    labels = [one.label for one in episodes]
    return [
        {"place": site[0], "layer": site[1], "chosen": True, "best": site == sites[0]}
        | _weights("label", PROBES[procedure.probe]().fit(found[site], labels))
        for site in sites
    ]


class _Task:
    """The labels and splits of some episodes."""

    def __init__(self, procedure: Procedure, episodes: Sequence[Episode]) -> None:
        self.procedure, self.episodes = procedure, episodes
        self.y, self.types, self.groups, self.split = (
            np.array([getattr(episode, name) for episode in episodes])
            for name in ("label", "type", "group", "split")
        )
        splits = set(self.split)
        if not (set(SPLITS[:3]) <= splits <= set(SPLITS) and all(self.types) and all(self.groups)):
            raise bl.BridgelensError(
                f"Give every episode to be probed a type, a group and one of the splits {SPLITS}, "
                "and use each of the first three."
            )
        self.train, self.validation, self.test, self.held = (self.split == s for s in SPLITS)

    def activations(self, model: bl.Model, layers: Sequence[int], tested: np.ndarray) -> Held:
        """Those of the fitted episodes and the `tested`, with zeros for the rest.

        The two never share a batch, so a probe is the same to the last bit however many are tested.
        """
        found: dict[Site, np.ndarray] = {}
        for part in (self.train | self.validation, tested):
            some = [self.episodes[n] for n in part.nonzero()[0].tolist()]
            for site, x in activations(model, some, layers).items():
                found.setdefault(site, np.zeros((len(part), x.shape[1]), x.dtype))[part] = x
        return found

    def sweep(self, found: Held, tested: np.ndarray, controls: int) -> Mapping[Site, Any]:
        used = self.train | self.validation | tested
        return probes.sweep(
            {site: x[used] for site, x in found.items()},
            self.y[used],
            types=self.types[used],
            # A group recurs in several splits, under other templates, since its types must.
            groups=list(zip(self.split[used], self.groups[used], strict=True)),
            split=np.where(tested, "test", self.split)[used],
            probes=self.procedure.probe,
            controls=controls,
            seed=self.procedure.seed,
        ).results[self.procedure.probe]

    def baseline(self, name: str, found: Held) -> dict[str, Any]:
        """The same probe on other features, at the site where it does best on validation."""
        results = self.sweep(found, self.held, controls=1)
        site = max(results, key=lambda site: results[site].validation_accuracy)
        return {f"{name}_correct": results[site].correct.tolist()}


def _untrained_model(model: bl.Model, seed: int) -> bl.Model:
    """The model with random weights. Making one is slow, so the last is kept with its model."""
    if seed not in _UNTRAINED.get(model, ()):
        _UNTRAINED.pop(model, None)
        _UNTRAINED[model] = {seed: model.untrained(seed)}
    return _UNTRAINED[model][seed]


def _weights(variable: str, probe: Any) -> dict[str, Any]:
    parts = ("classes", "coef", "intercept")
    return {f"{variable}_{part}": getattr(probe, f"{part}_").tolist() for part in parts}


def _bag_of_words(
    model: bl.Model, episodes: Sequence[Episode], place: str, train: np.ndarray
) -> np.ndarray:
    """Labels guessed from the chat's words and the place's."""
    decode = str if model.tokenizer is None else model.tokenizer.decode

    def words(row: Tokens) -> list[str]:
        there = [row.chat[position] for position in row.places[place]]
        everywhere, here = (_WORD.findall(decode(ids).lower()) for ids in (row.chat, there))
        return [*everywhere, *(f"at {word}" for word in here)]

    counts = CountVectorizer(analyzer=words).fit_transform(tokenise(model, episodes))
    y = np.array([episode.label for episode in episodes])
    # Hardly regularised, so that a word which gives the label away outweighs all others.
    return LogisticRegression(C=100, max_iter=1000).fit(counts[train], y[train]).predict(counts)
