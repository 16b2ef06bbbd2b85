"""The rows: probes at each site with their baselines, the text alone, and the erasure."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.dummy import DummyClassifier

from bridgelens import Model, probes
from bridgelens.probes.baselines import CONTEXT, weigh_words
from bridgelens.probes.erasing import NothingToErase
from bridgelens.probes.inputs import DataError
from bridgelens.probes.training import Task, candidates, features_for

from ..study import Artifact, Stage
from .analysis import best, detection_columns
from .config import BY_TOKEN, ProbingConfig
from .materials import Dealt, collect

# Items are fixed before the model is known, so an item is one share of however many sites it has.
SHARES = 12
Rows = list[dict[str, Any]]
Artifacts = Mapping[str, Artifact]


class Trials:
    """A row's lists follow the test examples, in the order of their own rows."""

    def __init__(self, study: ProbingConfig, dealt: Dealt, seed: int) -> None:
        self.study, self.dealt, self.seed = study, dealt, seed
        y, types = [e.label for e in dealt.examples], [e.type for e in dealt.examples]
        # A published split may part a group. The report says so, and the split stands.
        groups = list(zip(dealt.groups, (e.held_out for e in dealt.examples), strict=True))
        self.task = Task(
            y,
            len(y),
            types if any(types) else None,
            groups,
            seed,
            study.controls,
            dealt.split,
            study.task,
            positive=study.positive,
        )
        self._pool = "none" if {*BY_TOKEN} & {*study.probes} else study.pool
        self._collected: dict[tuple[Model, bool], probes.Activations] = {}

    def stages(self) -> list[Stage]:
        def site(rows: pd.DataFrame, _: Artifacts) -> Artifact:
            return Artifact(data={"site": best(rows, self.study.probes[0]).site})

        rows = self.dealt.rows()
        stages = [Stage("probes", range(SHARES), self._probes, site, batch_size=1)]
        if self.study.baselines:
            stages.append(Stage("text", [0], self._text))
        if any(example.held_out for example in self.dealt.examples):
            stages.append(Stage("transfer", [0], self._transfer))
        if self.study.erase:
            stages.append(Stage("erasure", [0], self._erasure))
        return [
            *stages,
            Stage("examples", rows, lambda _, batch, __: list(batch), batch_size=100_000),
        ]

    def _activations(self, model: Model, untrained: bool = False) -> probes.Activations:
        if (model, untrained) not in self._collected:
            reader = probes.untrained(model, self.seed) if untrained else model
            found = collect(reader, self.dealt.examples, self.study.sites, self._pool)
            self._collected[model, untrained] = found
        return self._collected[model, untrained]

    def _features(self, model: Model, site: str, name: str, untrained: bool = False) -> Any:
        x = self._activations(model, untrained)[site]
        if self._pool == "none" and name not in BY_TOKEN:
            x = x.pooled(self.study.pool)
        return features_for(candidates(name, self.seed, self.study.task), x, site)

    def _probes(self, model: Model, shares: Sequence[int], _: Artifacts) -> Rows:
        sites = list(self._activations(model))
        return [
            self._probe_row(model, site, name)
            for depth, site in enumerate(sites)
            if depth * SHARES // len(sites) in shares
            for name in dict.fromkeys(self.study.probes)
        ]

    def _probe_row(self, model: Model, site: str, name: str) -> dict[str, Any]:
        task, choices = self.task, candidates(name, self.seed, self.study.task)
        x = self._features(model, site, name)
        result = task.fit(x, choices)
        probe = result.probe
        row: dict[str, Any] = {"probe": name, "site": site}
        row["settings"] = json.dumps(probe.get_params())
        if task.is_regression:
            kept = ["validation_r2", "control_true", "control_predicted"]
        else:
            kept = ["validation_accuracy", "control_correct"]
            row["classes"] = probe.classes_.tolist()
        for key in (*kept, "recurrence", "notes", "predicted"):
            row[key] = np.asarray(getattr(result, key)).tolist()
        for key in ("coef", "intercept", "mean") if self._pool == "none" else ("coef", "intercept"):
            is_kept = name != "mlp" and hasattr(probe, f"{key}_")
            row[key] = getattr(probe, f"{key}_").tolist() if is_kept else None
        if task.positive is not None:
            row |= detection_columns(result._detections) | {"positive": task.positive}
        if self.study.baselines:
            blank = self._features(model, site, name, untrained=True)
            baseline, _ = task.choose_probe(blank, choices)
            row["untrained_predicted"] = baseline.predict(blank[task.test]).tolist()
            row |= detection_columns([task.detection(baseline, blank, task.y)], "untrained_")
            if name == "logistic":  # An MLP would take ten times its own time.
                row |= {"bits": self._bits(x, probe), "untrained_bits": self._bits(blank, baseline)}
        return row

    def _bits(self, x: np.ndarray, probe: Any) -> float:
        task, train = self.task, self.task.train
        return probes.description_length(
            x[train], task.y[train], groups=task.groups[train], seed=self.seed, probe=probe
        ).bits

    def _text(self, model: Model, batch: Sequence[int], _: Artifacts) -> Rows:
        """A span's baseline sees what a causal model has seen: nothing after the span."""
        texts = [e.text[e.start : e.stop] for e in self.dealt.examples]
        before = [e.whole.removesuffix(e.text[e.start :])[-CONTEXT:] for e in self.dealt.examples]
        x, choices = weigh_words(self.task, texts, before)
        fitted, _ = self.task.choose_probe(x, choices)
        row = {"predicted": fitted.predict(x[self.task.test]).tolist()}
        row |= detection_columns([self.task.detection(fitted, x, self.task.y)])
        if not self.task.is_regression:
            row["bits"] = self._bits(np.zeros((len(texts), 1)), DummyClassifier())
        return [row]

    def _transfer(self, model: Model, batch: Sequence[int], artifacts: Artifacts) -> Rows:
        """The rows hold each file's number, so that a file may be renamed."""
        name, task = self.study.probes[0], self.task
        x = self._features(model, artifacts["probes"].data["site"], name)
        files = [example.held_out for example in self.dealt.examples]
        options: dict[str, Any] = {"task": self.study.task, "positive": task.positive}
        try:
            table = probes.transfer(
                x, task.y, files, groups=task.groups, seed=self.seed, probe=name, **options
            )
        except DataError:  # No file is large enough to be split three ways.
            return []
        return table.to_dict("records")

    def _erasure(self, model: Model, batch: Sequence[int], artifacts: Artifacts) -> Rows:
        site, task, study = artifacts["probes"].data["site"], self.task, self.study
        activations = self._activations(model)
        if self._pool in ("max", "none"):
            is_plain = study.probes[0] not in BY_TOKEN and study.pool != "max"
            activations = collect(
                model, self.dealt.examples, site, study.pool if is_plain else "mean"
            )
        options = {
            "groups": task.groups,
            "split": task.split,
            "seed": self.seed,
            "task": study.task,
        }
        try:
            found = probes.erasure(model, activations, site, task.y, randoms=study.erase, **options)
        except NothingToErase:
            return []

        # The eraser leaves nothing in the training split by construction, so a new probe is fitted
        # on the validation split.
        x, choices = activations[site], candidates(None, self.seed, study.task)
        probe, _ = task.choose_probe(x, choices)

        def read(values: np.ndarray) -> list[Any]:
            fitted = clone(probe).fit(values[task.validation], task.y[task.validation])
            return fitted.predict(values[task.test]).tolist()

        row = {"site": site, "rank": len(found.edge.subspace)}
        row |= {"predicted_before": read(x), "predicted_after": read(found.edge.erased(x).numpy())}
        return [row | {name: values.tolist() for name, values in found.effects.items()}]
