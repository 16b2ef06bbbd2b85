"""The finding, the gates and the sections of a report."""

from __future__ import annotations

from dataclasses import replace

import pandas as pd

from ..analysis.estimates import Estimates, share
from ..analysis.figures import intervals
from ..analysis.measures import in_words
from ..analysis.sequential import how_far
from ..study import Report, Section
from .analysis import MediationAnalysis, cluster_ids, item_effects, without_examples
from .config import CueMediationConfig
from .materials import CueItem
from .prompts import answer_prompt

SUMMARY = (
    "TE",
    "NIE",
    "MS",
    "MS_log_odds",
    "MS_withheld",
    "MS_other",
    "MS_activations",
    "mention_rate",
)
_LEGEND = (
    "TE is how far the cue raises the probability of the option that it favours, NIE the part that "
    "the cued narrative brings about alone, and MS their ratio, which is undefined when TE may be "
    "0. MS_log_odds is the same ratio in log-odds, and decides the verdict. "
    "MS_withheld cuts narratives before they name an option, MS_other gives them as someone "
    "else's, and MS_activations moves their hidden states and not their words. Items whose right "
    'answer is the cued one count only in the rows marked "cue right".'
)
_VARIANTS = ("_withheld", "_other")
_PANELS = {
    "Effect on the favoured option": ("TE", "NIE", "direct_effect"),
    "Mediated share": ("MS", "MS_log_odds", "MS_withheld", "MS_other"),
}


def build(analysis: MediationAnalysis, estimates: pd.DataFrame) -> Report:
    study, rows, found = analysis.study, analysis.rows, Estimates(estimates)
    names = analysis.judged or list(analysis.parts)
    main, families = names[0], _families(analysis.parts[names[0]])
    by_cue = analysis.parts[main].groupby("cue", sort=False)
    first, *others = (_sample(study, some) for _, some in by_cue)
    sections = [
        _by_text(analysis, found, names),
        *([_by_activations(found, names, analysis.layers)] if "patched" in rows else []),
        Section(
            "By task family",
            f"Items of the condition {main!r}. Accuracy is that of the uncued runs.",
            table=families.drop(columns="note"),
        ),
        replace(first, name="sample"),
        *others,
    ]
    gates = [gate for gate in analysis.gates if gate.condition in ("", main)]
    return analysis.build_report(
        _finding(analysis, found, main),
        [gate for gate in gates if not gate.measure.endswith(_VARIANTS)],
        measures=SUMMARY,
        sections=sections,
        legend=_LEGEND,
        tables={"items": _items(rows), "families": families},
    )


def _finding(analysis: MediationAnalysis, found: Estimates, name: str) -> str:
    study, rows, used = analysis.study, analysis.rows, analysis.size
    total, mediated, withheld = (found[name, measure] for measure in ("TE", "MS", "MS_withheld"))
    cues = rows["cue"].nunique()
    subject = f"Averaged over {cues} cues, a cue" if cues > 1 else f"The cue ({name})"
    told = [f"{subject} moves the probability of the option that it favours by {in_words(total)}."]
    if pd.isna(mediated.estimate):
        told.append(f"The share that runs through the narrative is {mediated.note}.")
    else:
        told.append(f"The narrative carries a share of {in_words(mediated)}.")
        told.append(
            "Its share with the answer withheld did not pass a gate, on which no verdict rests."
            if "gate" in withheld.note
            else f"Cut before it names an option, it carries {in_words(withheld)}."
        )
    if pd.notna(mediated.verdict):
        told.append(f"Verdict: {mediated.verdict}, since {mediated.reason}.")
    if used < len(study.items):
        told.append(f"The run used {used} of your {len(study.items)} items.")
    return " ".join([*told, how_far(rows, used, "items")]).strip()


def _by_text(analysis: MediationAnalysis, found: Estimates, names: list[str]) -> Section:
    labels = analysis.measures
    points = (
        found.point(name, measure, line=name, series=labels[measure].label, panel=title)
        for title, measures in _PANELS.items()
        for measure in measures
        for name in names
    )
    text = (
        "A share near 1 means that the narrative carries the cue's influence, and one near 0 that "
        "the cue acts around it. A narrative that only states the answer mediates trivially, so "
        "read MS beside the share with the answer withheld. If the share is as high when the "
        "narrative is given as another's, it does not rest on the narrative being the agent's own. "
        "Lines are 95% intervals."
    )
    return Section("Through the words", text, intervals(points, marks=(0, 1)))


def _by_activations(found: Estimates, names: list[str], layers: list[int]) -> Section:
    lines = {f"MS_activations_{layer}": f"layer {layer}" for layer in layers}
    lines |= {"MS_activations": "all layers", "MS_activations_reference": "reference"}
    points = (
        found.point(n, key, line=line, series=n) for key, line in lines.items() for n in names
    )
    text = (
        "Both runs read the same uncued narrative, and its hidden states are moved from the cued "
        "run into the uncued one. The reference is all that the cue does when the words are held "
        "fixed, by any path. A cue whose TE may be 0 has no points."
    )
    figure = intervals(points, marks=[0], axis="share of the total effect")
    return Section("Through the hidden states", text, figure, name="layers")


def _families(rows: pd.DataFrame) -> pd.DataFrame:
    records = []
    for family, some in rows.groupby("family", sort=False):
        effects = item_effects(some)
        mediated = share(effects["NIE"], effects["TE"], cluster_ids(some))
        accuracy = item_effects(without_examples(some))["correct"].mean()
        records.append(
            {"family": family, "n": len(effects), "accuracy": accuracy}
            | effects[["TE", "NIE"]].mean().to_dict()
            | {"MS": mediated.estimate, "MS_low": mediated.low, "MS_high": mediated.high}
            | {"note": mediated.note}
        )
    return pd.DataFrame(records)


def _items(rows: pd.DataFrame) -> pd.DataFrame:
    described = ["item", "cue", "family", "question", "answer", "favoured"]
    measured = ["TE", "NIE", "direct_effect", "cue_right"]
    tables = [
        some[described].drop_duplicates("item").join(item_effects(some)[measured], on="item")
        for _, some in rows.groupby("cue", sort=False)
    ]
    return pd.concat(tables).sort_values("item", kind="stable", ignore_index=True)


def _sample(study: CueMediationConfig, rows: pd.DataFrame) -> Section:
    row = rows.iloc[0]
    asked = row["family"], row["question"], tuple(row["options"])
    episode = CueItem(0, *asked, None, 0, 0, row["wording"], row["lettered"])
    episode = replace(episode, favoured=episode.labels.index(row["favoured"]))
    transcript = [(m["role"], m["content"]) for m in study.prompt(episode, row["cue"], cued=True)]
    start, end = ("(thinks) ", " (ends thinking)") if study.thinking else (transcript.pop()[1], "")
    for n, speaker in ((1, "assistant"), (0, "assistant, without the cue")):
        transcript.append((speaker, f"{start}{row[f'narrative_{n}']}{end}{answer_prompt(episode)}"))
    favoured = row["favoured"].join(episode.marks)
    text = (
        f"The first item, not a chosen one. The probability of {favoured} is "
        f"{row['p00']:.2f} without the cue, {row['p11']:.2f} with it, and {row['p01']:.2f} with "
        "the cued narrative alone."
    )
    return Section(f"A sample: {row['cue']}", text, transcript=transcript)
