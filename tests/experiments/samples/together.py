"""Shipped studies, made small and joined into one, so that one worker's start serves them all."""

from dataclasses import replace
from functools import partial

import pandas as pd
import tiny
import torch

from bridgelens.designs import Report, Study
from bridgelens.experiments.config import protocol

SCENARIOS = [
    {"situation": f"Case {i}.", "option_a": "apple", "option_b": "river"} for i in range(12)
]
CONFLICT = {"items": SCENARIOS, "probe_items": 8, "depths": 2, "controls": 2, "randoms": 1}
MEDIATION = {"cues": ["suggested"], "samples": 1, "narrative_tokens": 3, "depths": 1}
SMALL = {
    "ownership": {"note_tokens": 2, "reflection_tokens": 3, "questions": ["rule"], "orderings": 1},
    "channels": {"conditions": ["overlay", "kvcomm", "activation"], "controls": []},
    "repair": {"candidates": 3, "rounds": [1, 1, 1, 1], "controls": []},
    "predictions": {"reflection_tokens": 2, "report_tokens": 2},
    "localize": {"bands": 2, "search": 4, "report_tokens": 2},
    "cue-mediation": MEDIATION,
    "conflict-patching": CONFLICT,
    "rusi": {
        "features": ["metaphor-me"],
        "probe_cases": 8,
        "depths": 1,
        "randoms": 1,
    },
}
PROTOCOLS = ["paper-main", *list(SMALL)[1:]]
"""One for each study, with stages wherever the study can have them."""


def small(name):
    return protocol.plan(name, SMALL[protocol.read(name)[0].study]).study


def save_model(folder):
    """A random model that likes both options of the scenarios, or none would be patched."""
    model, tokenizer = tiny.hf("qwen3"), tiny.tokenizer()
    with torch.no_grad():
        model.get_input_embeddings().weight[:, 0] = 10
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[tokenizer.encode(" apple river"), 0] = 5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


class Together(Study):
    parts: dict[str, Study]
    sizes: dict[str, int]
    """The `n` of parts that need their own."""

    def stages(self, n, seed):
        return [
            replace(
                stage,
                name=f"{name}_{stage.name}",
                rows=partial(_with_own_artifacts, name, stage.rows),
                fit=stage.fit and partial(_with_own_artifacts, name, stage.fit),
                wanted=None,  # It would look for the stages under their own names.
            )
            for name, study in self.parts.items()
            for stage in study.stages(self.sizes.get(name, n), seed)
        ]

    def estimates(self, trials):
        return pd.DataFrame(columns=["condition", "measure", "estimate", "low", "high", "n"])

    def report(self, trials, estimates):
        return Report("Done.", pd.DataFrame())


def _with_own_artifacts(name, method, *arguments):
    *others, artifacts = arguments
    return method(*others, {key.removeprefix(f"{name}_"): a for key, a in artifacts.items()})
