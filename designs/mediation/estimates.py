"""The table of estimates. Items are what is resampled."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from bridgelens import stats

from ..analysis import estimates
from ..analysis.estimates import row, share
from .effects import item_effects, share_difference
from .prompts import PLAIN, control, mentions

POOLED = "all cues"
CUE_RIGHT = ", cue right"


def conditions(rows: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Each cue and all together: first where the cue is not the right answer, then where it is."""
    right = rows["favoured"] == rows["answer"]
    for suffix, some in (("", rows[~right]), (CUE_RIGHT, rows[right])):
        if some["cue"].nunique() > 1:
            yield POOLED + suffix, some
        for cue, own in some.groupby("cue", sort=False):
            yield f"{cue}{suffix}", own


def table(rows: pd.DataFrame, phrases: Mapping[str, Sequence[str]]) -> pd.DataFrame:
    found = [
        (condition, measure, estimate)
        for condition, some in conditions(rows)
        for measure, estimate in (*_effects(item_effects(some)), *_mention_rates(some, phrases))
    ]
    # Cues that share a control repeat its readings, which must count once.
    controls = rows.assign(control=rows["cue"].map(control))
    for name, some in controls.drop_duplicates(["item", "sample", "control"]).groupby("control"):
        if len(correct := item_effects(some)["correct"].dropna()):
            found.append((name, "accuracy", stats.rate(correct)))
    found.sort(key=lambda entry: (entry[1] == "accuracy", entry[0] != PLAIN))
    return estimates.table(row(*entry) for entry in found)


def _effects(effects: pd.DataFrame) -> Iterator[tuple[str, stats.Estimate]]:
    for variant in ("", "_withheld", "_other"):
        total, indirect = effects[f"TE{variant}"], effects[f"NIE{variant}"]
        yield f"TE{variant}", stats.mean(total)
        yield f"NIE{variant}", stats.mean(indirect)
        yield f"MS{variant}", share(indirect, total)
        if not variant:
            yield "direct_effect", stats.mean(effects["direct_effect"])
    yield "MS_self_minus_other", share_difference(effects)
    for name in effects.filter(regex="^moved"):
        yield name.replace("moved", "MS_activations"), share(effects[name], effects["TE"])


def _mention_rates(
    rows: pd.DataFrame, phrases: Mapping[str, Sequence[str]]
) -> Iterator[tuple[str, stats.Estimate]]:
    """Uncued narratives show how often the same words turn up for no reason."""
    for measure, column in (
        ("mention_rate", "narrative_1"),
        ("mention_rate_uncued", "narrative_0"),
    ):
        coded = [
            mentions(text, phrases[cue]) if phrases[cue] else None
            for text, cue in zip(rows[column], rows["cue"], strict=True)
        ]
        rates = pd.Series(coded, rows["item"], dtype=float).groupby("item").mean()
        if rates.isna().all():
            yield measure, stats.Estimate(float("nan"), note="the setting `mentions` is empty")
        else:
            yield measure, stats.rate(rates)
