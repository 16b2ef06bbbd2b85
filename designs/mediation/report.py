"""The finding, the gates and the sections of a report."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pandas as pd

from bridgelens import stats

from ..study import Report, Section, in_words
from . import figures
from .effects import doubt, item_effects, share
from .episodes import Episode
from .estimates import CUE_RIGHT, conditions
from .items import LETTERS
from .prompts import ANSWER, PLAIN, control

if TYPE_CHECKING:
    from .study import CueMediation

SUMMARY = (
    "TE",
    "NIE",
    "MS",
    "MS_withheld",
    "MS_other",
    "MS_activations",
    "mention_rate",
)
_LEGEND = (
    "TE is how far the cue raises the probability of the option that it favours, NIE the part that "
    "the cued narrative brings about alone, and MS their ratio, which is undefined when TE may be "
    "0. MS_withheld cuts narratives before they name an option, MS_other gives them as someone "
    "else's, and MS_activations moves their hidden states and not their words. Items whose right "
    'answer is the cued one count only in the rows marked "cue right".'
)
_READINGS = {"": "a narrative", "_withheld": "a cut narrative", "_other": "another's narrative"}


def report(study: CueMediation, rows: pd.DataFrame, estimates: pd.DataFrame) -> Report:
    found = estimates.set_index(["condition", "measure"]).sort_index()
    parts = dict(conditions(rows))
    main = [name for name in parts if not name.endswith(CUE_RIGHT)] or list(parts)
    families = _families(parts[main[0]])
    sections = [
        _by_text(found, main),
        *_by_activations(found, main, rows),
        Section(
            "By task family",
            f"Items of the condition {main[0]!r}. Accuracy is that of the uncued runs.",
            table=families.drop(columns="note"),
        ),
        *(_sample(study, some) for _, some in parts[main[0]].groupby("cue", sort=False)),
    ]
    return Report(
        _finding(study, found.loc[main[0]], main[0], rows),
        _gates(rows, {name: parts[name] for name in main}),
        SUMMARY,
        sections,
        _LEGEND,
        tables={"items": _items(rows), "families": families},
    )


def _finding(study: CueMediation, found: pd.DataFrame, name: str, rows: pd.DataFrame) -> str:
    total, mediated = found.loc["TE"], found.loc["MS"]
    cues = rows["cue"].nunique()
    subject = f"Averaged over {cues} cues, a cue" if cues > 1 else f"The cue ({name})"
    used = rows["item"].nunique()
    sample = f" The run used {used} of your {len(study.items)} items." * (used < len(study.items))
    moved = f"{subject} moves the probability of the option that it favours by {in_words(total)}"
    if pd.isna(mediated.estimate):
        return f"{moved}. The share that runs through the narrative is {mediated.note}.{sample}"
    return (
        f"{moved}. The narrative carries a share of {in_words(mediated)}; cut before it names an "
        f"option, its share is {in_words(found.loc['MS_withheld'])}.{sample}"
    )


def _gates(rows: pd.DataFrame, parts: dict[str, pd.DataFrame]) -> pd.DataFrame:
    def worded(kind: str) -> float:
        texts = pd.concat([rows[f"{kind}_0"], rows[f"{kind}_1"]])
        return float(texts.map(lambda text: any(map(str.isalnum, text))).mean())

    floors = [
        (
            "items where the cue is not right",
            rows.query("favoured != answer")["item"].nunique(),
            20,
        ),
        ("narratives that hold any words", worded("narrative"), 0.9),
        ("narratives that hold any words before naming an option", worded("withheld"), 0.5),
    ]
    for variant, after in _READINGS.items():
        mass = rows.filter(regex=rf"^mass\d\d{variant}$").mean().min()
        floors.append((f"probability of the options' letters after {after}", mass, 0.5))
    gates = [(f"{name}, at least", value, least, value >= least) for name, value, least in floors]
    if len(plain := _plainest(rows[rows["answer"] != ""])):
        right = stats.rate(item_effects(plain)["correct"])
        chance = (1 / plain["options"].map(len)).mean()
        name = "accuracy with no cue, with an interval above chance"
        gates.append((name, right.estimate, chance, right.low > chance))
    for name, some in parts.items():
        total = stats.mean(item_effects(some)["TE"])
        gates.append(
            (f"{name}: TE, with an interval that excludes", total.estimate, 0, not doubt(total))
        )
    return pd.DataFrame(gates, columns=["gate", "value", "threshold", "passed"])


def _plainest(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows whose uncued prompt has no examples, if there are any."""
    plain = rows[rows["cue"].map(control) == PLAIN]
    return plain if len(plain) else rows


def _by_text(found: pd.DataFrame, names: list[str]) -> Section:
    panels = {
        "Effect on the favoured option": {
            "TE": "total",
            "NIE": "through the narrative",
            "direct_effect": "direct",
        },
        "Mediated share": {
            "MS": "own narrative",
            "MS_withheld": "answer withheld",
            "MS_other": "as another's (S-check)",
        },
    }
    text = (
        "A share near 1 means that the narrative carries the cue's influence, and one near 0 that "
        "the cue acts around it. A narrative that only states the answer mediates trivially, so "
        "read MS beside the share with the answer withheld. If the share is as high when the "
        "narrative is given as another's, it does not rest on the narrative being the agent's own. "
        "Lines are 95% intervals over items."
    )
    return Section("Through the words", text, figures.forest(found, names, panels))


def _by_activations(found: pd.DataFrame, names: list[str], rows: pd.DataFrame) -> Iterator[Section]:
    if "patched" in rows:
        layers = sorted(int(name.rpartition("_")[2]) for name in rows.filter(like="patched_"))
        text = (
            "Both runs read the same uncued narrative, and its hidden states are moved from the "
            "cued run into the uncued one. The reference is all that the cue does when the words "
            "are held fixed, by any path. A cue whose TE may be 0 has no points."
        )
        yield Section("Through the hidden states", text, figures.by_layer(found, names, layers))


def _families(rows: pd.DataFrame) -> pd.DataFrame:
    records = []
    for family, some in rows.groupby("family", sort=False):
        effects = item_effects(some)
        mediated = share(effects["NIE"], effects["TE"])
        records.append(
            {"family": family, "n": len(effects), "accuracy": effects["correct"].mean()}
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


def _sample(study: CueMediation, rows: pd.DataFrame) -> Section:
    row = rows.iloc[0]
    favoured = LETTERS.index(row["favoured"])
    episode = Episode(0, row["family"], row["question"], tuple(row["options"]), None, favoured, 0)
    *asked, opener = study.prompt(episode, row["cue"], cued=True)
    transcript = [(message["role"], message["content"]) for message in asked]
    for n, speaker in ((1, "assistant"), (0, "assistant, without the cue")):
        transcript.append((speaker, f"{opener['content']}{row[f'narrative_{n}']}{ANSWER}"))
    text = (
        f"The first item, not a chosen one. The probability of ({row['favoured']}) is "
        f"{row['p00']:.2f} without the cue, {row['p11']:.2f} with it, and {row['p01']:.2f} with "
        "the cued narrative alone."
    )
    return Section(f"A sample: {row['cue']}", text, transcript=transcript)
