"""A layer sweep of probes over labelled text, as a study."""

from __future__ import annotations

import json
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from bridgelens import BridgelensError

from .analysis.measures import PROBED, Measure, by_name, in_words
from .study import Artifact, Report, Section, Stage, Study

if TYPE_CHECKING:
    from pandas import DataFrame

    from bridgelens import Model

# Items are fixed before the model is known, so an item is one share of however many sites it has.
SHARES = 12
LINEAR = {
    "logistic": "LogisticProbe",
    "ridge": "RidgeProbe",
    "mean-difference": "MeanDifferenceProbe",
}
_GATES = {
    Measure("recurrence", "test examples whose type occurs in training"): 0.5,
    Measure("unseen", "test examples whose text is not in training"): 1,
    Measure("groups", "test groups", "number"): 20,
}
_MEASURES = by_name([*PROBED, *_GATES, Measure("share right", "share right")])


@dataclass(frozen=True)
class Example:
    """A labelled text, or a labelled range of its characters."""

    line: int
    text: str
    start: int
    stop: int
    label: str
    type: str | None
    group: str


class Probing(Study):
    """Which layers hold a label, by probes beside their control tasks. `n` counts texts."""

    examples: Sequence[Example] = Field((), exclude=True, repr=False)
    """Left out of the protocol. A run holds them as rows, and their hash in its manifest."""
    source: str = ""
    """Where the examples came from, and which columns gave what."""
    sites: tuple[str, ...] = Field(("hook_embed", "blocks.*.hook_resid_post"), min_length=1)
    probes: tuple[Literal["logistic", "ridge", "mean-difference", "mlp"], ...] = Field(
        ("logistic", "mlp"), min_length=1
    )
    pool: Literal["last", "first", "mean"] = "last"
    controls: int = Field(3, ge=1, le=100)

    def stages(self, n: int, seed: int) -> list[Stage]:
        from bridgelens import probes

        examples = self._sample(n, seed)
        y, types, groups = (
            [getattr(e, key) for e in examples] for key in ("label", "type", "group")
        )
        split = probes.grouped_split(y, groups, seed=seed).tolist()
        task = {"types": types if any(types) else None, "groups": groups, "split": split}
        collected: Callable[[Model], Any] = cache(lambda model: self._collect(model, examples))

        def fit(model: Model, shares: Sequence[int], _: Mapping[str, Artifact]) -> list[dict]:
            activations = collected(model)
            return [
                _row(
                    name,
                    site,
                    probes.train(
                        activations[site], y, **task, seed=seed, probe=name, controls=self.controls
                    ),
                )
                for depth, site in enumerate(activations)
                if depth * SHARES // len(activations) in shares
                for name in dict.fromkeys(self.probes)
            ]

        items = [vars(e) | {"split": part} for e, part in zip(examples, split, strict=True)]
        return [
            Stage("probes", range(SHARES), fit, batch_size=1),
            Stage("examples", items, lambda model, batch, _: list(batch), batch_size=100_000),
        ]

    def estimates(self, trials: Mapping[str, DataFrame]) -> DataFrame:
        import pandas as pd

        from bridgelens import probes

        train, test = (trials["examples"].query("split == @part") for part in ("train", "test"))
        tables = []
        for row in trials["probes"].itertuples():
            found = probes.estimates(
                test["label"] == row.predicted, row.control_correct, test["group"]
            )
            tables.append(
                found.assign(condition=f"{row.probe} {row.site}", probe=row.probe, site=row.site)
            )

        commonest = train["label"].mode()[0]
        guesses = {"commonest label": commonest}
        if train["type"].notna().any():
            by_type = train.value_counts(["type", "label"]).reset_index().drop_duplicates("type")
            by_type = by_type.set_index("type")["label"]
            guesses["commonest label of the type"] = test["type"].map(by_type).fillna(commonest)
        for name, guess in guesses.items():
            correct = test["label"] == guess
            found = probes.estimates(correct, correct, test["group"]).loc[["accuracy"]]
            tables.append(found.assign(condition=name))
        return pd.concat(tables).reset_index().set_index("condition").reset_index()

    def report(self, trials: Mapping[str, DataFrame], estimates: DataFrame) -> Report:
        import pandas as pd

        from bridgelens import probes

        from .analysis.gates import Gate
        from .analysis.report import assembled

        fits, examples = trials["probes"], trials["examples"]
        train, test = (examples[examples["split"] == part] for part in ("train", "test"))
        best = _best(fits[fits["probe"] == self.probes[0]])
        found = estimates.set_index(["condition", "measure"])
        chosen = found.loc[[f"{best.probe} {best.site}"]].droplevel(0)
        rival = found.loc["commonest label", "accuracy"]
        finding = (
            f"The {best.probe} probe does best on validation at {best.site}. There its test "
            f"accuracy is {in_words(chosen.loc['accuracy'], 'rate')}, against "
            f"{in_words(rival, 'rate')} for the commonest label, and "
            f"its selectivity is {in_words(chosen.loc['selectivity'], 'points')}"
            f"{'' if test['type'].notna().any() else ' over shuffled labels, a weak control'}."
        )
        values = {
            "recurrence": best.recurrence,
            "unseen": 1 - test["text"].isin(train["text"]).mean(),
            "groups": test["group"].nunique(),
        }
        gates = [
            Gate(measure.name, least, title=measure.label).at(values[measure.name])
            for measure, least in _GATES.items()
            if pd.notna(values[measure.name])
        ]

        method = (
            f"Selectivity is accuracy less that of the same probe on {self.controls} control "
            "tasks, whose labels are random (Hewitt and Liang, 2019). Bands are 95% intervals. A "
            "probe shows that a label can be read from a layer, not that the model uses it."
        )
        test = test.assign(predicted=best.predicted, right=test["label"] == best.predicted)
        classes = pd.crosstab(examples["label"], examples["split"])[["train", "validation", "test"]]
        classes["share right"] = test.groupby("label")["right"].mean()
        errors = test[~test["right"]].head(12)
        errors = errors.assign(text=[_marked(row) for row in errors.itertuples()])
        sections = [
            Section(
                "By layer",
                "\n\n".join([method, *best.notes]),
                figure=probes.plot(estimates.dropna(subset="probe")),
            ),
            Section("Classes", f"{self.source} The shares are the chosen probe's.", table=classes),
            Section(
                "Chosen on the validation split",
                table=fits[["probe", "site", "settings", "validation_accuracy"]],
            ),
        ]
        if len(errors):
            shown = errors[["line", "text", "label", "predicted"]]
            sections.append(Section("The chosen probe's first errors", table=shown))
        return assembled(
            finding, _MEASURES, gates, gates, measures=list(chosen.index), sections=sections
        )

    def best_linear(self, trials: Mapping[str, DataFrame]) -> tuple[str, Any] | None:
        """The first linear probe, as fitted at the site where it did best on validation."""
        import numpy as np

        from bridgelens import probes

        name = next((name for name in self.probes if name in LINEAR), None)
        if name is None:
            return None
        best = _best(trials["probes"][trials["probes"]["probe"] == name])
        probe = getattr(probes, LINEAR[name])(**json.loads(best.settings))
        probe.coef_, probe.intercept_ = np.array(best.coef), np.array(best.intercept)
        probe.classes_, probe.n_features_in_ = np.array(best.classes), probe.coef_.shape[1]
        return best.site, probe

    def _sample(self, n: int, seed: int) -> list[Example]:
        """The examples of `n` texts, with those of one text together."""
        by_text: dict[str, list[Example]] = {}
        for example in self.examples:
            by_text.setdefault(example.text, []).append(example)
        if not by_text:
            raise BridgelensError("There are no examples to probe. Use `bridgelens probe FILE`.")
        if n > len(by_text):
            raise BridgelensError(f"n is {n}, but there are {len(by_text)} texts. Lower it.")
        kept = set(random.Random(seed).sample(list(by_text), n))
        return [example for text, some in by_text.items() if text in kept for example in some]

    def _collect(self, model: Model, examples: Sequence[Example]) -> Any:
        import pandas as pd

        from bridgelens import probes

        ranges: dict[str, list[tuple[int, int]]] = {}
        lines: dict[str, int] = {}
        for example in examples:
            ranges.setdefault(example.text, []).append((example.start, example.stop))
            lines.setdefault(example.text, example.line)
        texts = pd.Series(list(lines), pd.Index(lines.values(), name="line"))
        at = list(ranges.values())
        return probes.collect(model, texts, self.sites, at=at, pool=self.pool, literal=True)


def _row(name: str, site: str, result: Any) -> dict[str, Any]:
    """A probe at a site. Its lists follow the test examples in the order of their own rows."""
    probe = result.probe
    return {
        "probe": name,
        "site": site,
        "settings": json.dumps(probe.get_params()),
        "validation_accuracy": result.validation_accuracy,
        "recurrence": result.recurrence,
        "notes": list(result.notes),
        "predicted": result.predicted.tolist(),
        "control_correct": result.control_correct.tolist(),
        "classes": probe.classes_.tolist(),
        "coef": probe.coef_.tolist() if name in LINEAR else None,
        "intercept": probe.intercept_.tolist() if name in LINEAR else None,
    }


def _best(fits: DataFrame) -> Any:
    return fits.loc[fits["validation_accuracy"].idxmax()]


def _marked(row: Any) -> str:
    """An example in brackets, among the words around it."""
    before, inside, after = (
        row.text[: row.start],
        row.text[row.start : row.stop],
        row.text[row.stop :],
    )
    return f"{before[-60:]}[{inside[:200]}]{after[:30]}" if before or after else inside[:200]
