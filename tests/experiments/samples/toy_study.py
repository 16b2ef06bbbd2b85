"""A small study that uses every part of the contract: two stages, an artifact, labels, a pilot."""

import random

import pandas as pd
from pydantic import BaseModel, ConfigDict

import bridgelens as bl
from bridgelens.designs import Artifact, Choice, Report, Section, Sheet, Stage, Study


class Gates(BaseModel):
    model_config = ConfigDict(extra="forbid")

    spread: float = 0.0
    episodes: int = 4


class Toy(Study):
    openings: tuple[str, ...] = ("Hello", "Goodbye")
    gates: Gates = Gates(episodes=2)
    gain: float = 1.0
    piloting: bool = False

    def stages(self, n, seed):
        numbers = random.Random(seed).sample(range(1000), n + 3)
        return [
            Stage("calibration", numbers[:3], self.calibrate, self.fit, batch_size=2),
            Stage("main", numbers[3:], self.measure, batch_size=2),
        ]

    def calibrate(self, model, batch, artifacts):
        return [{"score": score} for score in scores(model, "Well", batch)]

    def fit(self, rows, artifacts):
        import torch

        return Artifact({"mean": torch.tensor(rows["score"].mean())}, {"rows": len(rows)})

    def measure(self, model, batch, artifacts):
        mean = artifacts["calibration"].tensors["mean"].item()
        found = {opening: scores(model, opening, batch) for opening in self.openings}
        return [
            {"number": number, "opening": opening, "score": self.gain * (found[opening][i] - mean)}
            for i, number in enumerate(batch)
            for opening in self.openings
        ]

    def estimates(self, trials):
        by = trials["main"].groupby("opening", sort=False)["score"]
        table = by.agg(estimate="mean", low="min", high="max", n="size")
        return table.reset_index(names="condition").assign(measure="score", evidence="confirmatory")

    def report(self, trials, estimates):
        from matplotlib.figure import Figure

        figure = Figure(figsize=(5, 2.5))
        figure.subplots().bar(estimates["condition"], estimates["estimate"])
        figure.tight_layout()
        values = {"spread": trials["main"]["score"].std(), "episodes": estimates["n"].min()}
        gates = pd.DataFrame(
            {"gate": gate, "value": values[gate], "threshold": at, "passed": values[gate] >= at}
            for gate, at in self.gates
        )
        best = estimates.loc[estimates["estimate"].idxmax()]
        sections = [
            Section("Scores", f"After {best.condition}.\n\nAnd the rest.", figure, estimates),
            Section(f"Sample of {best.condition}", transcript=[(o, o) for o in self.openings]),
        ]
        return Report(
            f"{best.condition} scores best ({best.evidence}).", gates, ["score"], sections
        )

    def blinded(self, trials):
        texts = [f"As long\0as {'x' * (n % 50)}" for n in trials["main"]["number"]]
        ids = [f"R{i}" for i in range(len(texts))]
        return Sheet(pd.DataFrame({"id": ids, "text": texts}), {"is_long": "It is long."})

    def unblinded(self, trials, labels):
        if not labels["is_long"].isin(["0", "1"]).all():
            raise bl.BridgelensError("A label must be 0 or 1.")
        share = (labels["is_long"] == "1").mean()
        row = {"condition": "all", "measure": "is_long", "estimate": share, "n": len(labels)}
        return pd.DataFrame([row | {"low": None, "high": None}])

    def pilot(self):
        return self.model_copy(update={"piloting": True}), 3

    def choice(self, trials):
        episodes = trials["main"]["number"].nunique()
        return Choice({"gain": 0.5}, 2 * episodes, episodes >= 3, f"It saw {episodes} episodes.")


def scores(model, opening, numbers):
    ctx = bl.Context(model)
    ctx.feed({"A": [f"{opening} {number}" for number in numbers]})
    return ctx.score("A", " and", [" you"])[:, 0].tolist()
