"""Probing every place and layer, and choosing among them without the test split."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from pandas import DataFrame
from sklearn.base import clone
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from torch import Tensor

import bridgelens as bl
from bridgelens import probes

from ..study import Artifact
from .episodes import Episode, Tokens, tokenise
from .reading import activations

SPLITS = ("train", "validation", "test", "held-out")
VARIABLES = ("label", "aside")
_WORD = re.compile(r"\w+|[^\w\s]")


def probe_rows(
    model: bl.Model,
    episodes: Sequence[Episode],
    layers: Sequence[int],
    *,
    probe: str,
    controls: int,
    seed: int,
) -> list[dict[str, Any]]:
    """One row for each place and layer. Its lists follow the test or the held-out episodes."""
    y, aside, types, groups, split = (
        np.array([getattr(episode, name) for episode in episodes])
        for name in ("label", "aside", "type", "group", "split")
    )
    if not (set(SPLITS[:3]) <= set(split) <= set(SPLITS) and all(types) and all(groups)):
        raise bl.BridgelensError(
            f"Give every episode to be probed a type, a group and one of the splits {SPLITS}, "
            "and use each of the first three."
        )
    train, test, held = (split == name for name in ("train", "test", "held-out"))
    found = activations(model, episodes, layers)
    swept = probes.sweep(
        {site: x[~held] for site, x in found.items()},
        y[~held],
        types=types[~held],
        # A group recurs in several splits, under other templates, since its types must.
        groups=list(zip(split[~held], groups[~held], strict=True)),
        split=split[~held],
        probes=probe,
        controls=controls,
        seed=seed,
    )
    by_words = {place: _bag_of_words(model, episodes, place, train) for place in episodes[0].places}
    rows = []
    for (place, layer), result in swept.results[probe].items():
        x = found[place, layer]
        row = {
            "place": place,
            "layer": layer,
            "validation_accuracy": result.validation_accuracy,
            "types": len(set(types[train])),
            "recurrence": result.recurrence,
            "groups": groups[test].tolist(),
            "correct": result.correct.tolist(),
            "control_correct": result.control_correct.tolist(),
            "held_groups": groups[held].tolist(),
            "held_correct": (result.probe.predict(x) == y)[held].tolist(),
            "words_correct": (by_words[place] == y)[held].tolist(),
            **_weights("label", result.probe),
        }
        if len(set(aside[train])) > 1:
            row |= _weights("aside", clone(result.probe).fit(x[train], aside[train]))
        rows.append(row)
    return rows


def _weights(variable: str, probe: Any) -> dict[str, Any]:
    parts = ("classes", "coef", "intercept")
    return {f"{variable}_{part}": getattr(probe, f"{part}_").tolist() for part in parts}


def _bag_of_words(
    model: bl.Model, episodes: Sequence[Episode], place: str, train: np.ndarray
) -> np.ndarray:
    """The rival that a probe must beat: labels guessed from the chat's words and the place's."""
    decode = str if model.tokenizer is None else model.tokenizer.decode

    def words(row: Tokens) -> list[str]:
        there = [row.chat[position] for position in row.places[place]]
        everywhere, here = (_WORD.findall(decode(ids).lower()) for ids in (row.chat, there))
        return [*everywhere, *(f"at {word}" for word in here)]

    counts = CountVectorizer(analyzer=words).fit_transform(tokenise(model, episodes))
    y = np.array([episode.label for episode in episodes])
    # Hardly regularised, so that a word which gives the label away outweighs all others.
    return LogisticRegression(C=100, max_iter=1000).fit(counts[train], y[train]).predict(counts)


def marked(rows: DataFrame) -> DataFrame:
    """Probe rows with `chosen` at each place's layer, and `best` at one of those.

    Validation accuracy decides. A tie goes to the first place, and to the earliest layer, which
    leaves the most layers to read a patch.
    """
    rows = rows.reset_index(drop=True)
    accuracy = rows["validation_accuracy"]
    return rows.assign(
        chosen=rows.index.isin(accuracy.groupby(rows["place"]).idxmax()),
        best=rows.index == accuracy.idxmax(),
    )


def choose(rows: DataFrame, artifacts: Mapping[str, Artifact] | None = None) -> Artifact:
    """A probe stage's `fit`: all of its probes, and the sites chosen. `Located` reads it."""
    if rows.empty:
        return Artifact()
    rows = marked(rows)
    variables = [variable for variable in VARIABLES if f"{variable}_coef" in rows]
    tensors = {
        f"{row['place']}/{row['layer']}/{name}": torch.tensor(row[name], dtype=torch.float64)
        for row in rows.to_dict("records")
        for name in (f"{v}_{part}" for v in variables for part in ("coef", "intercept"))
    }
    data = {
        "layers": sorted(set(rows["layer"].tolist())),
        "chosen": {row.place: int(row.layer) for row in rows[rows["chosen"]].itertuples()},
        "best": rows.loc[rows["best"], "place"].item(),
        "classes": {variable: list(rows[f"{variable}_classes"][0]) for variable in variables},
    }
    return Artifact(tensors, data)


class Located:
    """A stage's probes, with the `layers` probed, each place's `chosen` one and the `best`.

    Args:
        artifact: What that stage fitted.
    """

    def __init__(self, artifact: Artifact) -> None:
        self._tensors = artifact.tensors
        self.classes: Mapping[str, list[str]] = artifact.data["classes"]
        self.layers: list[int] = artifact.data["layers"]
        self.chosen: Mapping[str, int] = artifact.data["chosen"]
        self.best: tuple[str, int] = (artifact.data["best"], self.chosen[artifact.data["best"]])

    def subspace(
        self, place: str, layer: int, variable: str = "label"
    ) -> Float[Tensor, "rank width"]:
        """Orthonormal rows. There are none where the classes' activations do not differ.

        Args:
            place: The name of a place in the episodes.
            layer: One of `layers`.
            variable: "label", or "aside" if the episodes had a second variable.
        """
        probe = self._probe(place, layer, variable)
        return probe.subspace if probe.coef_.any() else torch.zeros(0, probe.n_features_in_)

    def lead(
        self, place: str, layer: int, variable: str, first: str, second: str
    ) -> Float[Tensor, " width"]:
        """The weights of `first`'s score less those of `second`'s: zeros if either is unknown.

        Args:
            place: The name of a place in the episodes.
            layer: One of `layers`.
            variable: "label", or "aside" if the episodes had a second variable.
            first: A class of that variable.
            second: Another.
        """
        weights, classes = self._tensors[f"{place}/{layer}/{variable}_coef"], self.classes[variable]
        if first not in classes or second not in classes:
            return torch.zeros(weights.shape[1])
        if len(classes) == 2:
            weights = torch.cat([torch.zeros_like(weights), weights])
        return (weights[classes.index(first)] - weights[classes.index(second)]).float()

    def _probe(self, place: str, layer: int, variable: str) -> Any:
        probe: Any = probes.RidgeProbe()  # Once fitted, linear probes differ in their weights only.
        probe.coef_, probe.intercept_ = (
            self._tensors[f"{place}/{layer}/{variable}_{part}"].numpy()
            for part in ("coef", "intercept")
        )
        probe.classes_ = np.array(self.classes[variable])
        probe.n_features_in_ = probe.coef_.shape[1]
        return probe
