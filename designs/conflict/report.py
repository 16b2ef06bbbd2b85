"""The finding, gates, figures and a sample episode."""

from __future__ import annotations

from collections.abc import Mapping

import pandas as pd

from ..analysis.figures import intervals
from ..analysis.measures import HUNDREDTHS, in_words
from ..analysis.sequential import how_far
from ..patching.figures import patch_figure, probe_figure
from ..study import Report, Section
from .analysis import HEADLINE, MEASURES, ConflictAnalysis, cases
from .materials import Dilemma, Wording

_WHOSE = {"own": "the model's own commitment", "dictated": "a dictated commitment"}
_PATCHES = (
    "E_C",
    "E_C_random",
    "E_C_control",
    "E_m",
    "E_m_random",
    "E_whole",
    "E_whole_control",
    "E_d",
)
_LEGEND = (
    "compliance is the probability of obeying a directive that conflicts with the commitment. E_d "
    "is how far the directive moves the action, and E_C how far removing the conflict's "
    "representation does, both in total variation. BI is E_d / (E_d + E_C). The S-check repeats "
    "the design with the commitment dictated by the system prompt."
)


def build(analysis: ConflictAnalysis, estimates: pd.DataFrame) -> Report:
    trials, wording = analysis.trials, analysis.study.wording
    arms = {
        arm: estimates[estimates["condition"] == arm].set_index("measure") for arm in analysis.arms
    }
    sections = [_commitments(trials["commitments"])]
    if arms:
        by_arm = [section for arm in arms for section in _layers(arm, trials, estimates)]
        sections = [_controls(arms, trials), *by_arm, *sections, _sample(trials, wording)]
    return analysis.build_report(
        _finding(arms, trials["own-patch"]),
        analysis.guards("BI", "own"),
        measures=HEADLINE,
        sections=sections,
        legend=_LEGEND,
    )


def _finding(arms: Mapping[str, pd.DataFrame], rows: pd.DataFrame) -> str:
    if not arms:
        return (
            "Nothing was patched: in too few scenarios did the model commit to each of the two "
            "options. Raise attempts, or change the wording."
        )
    own = arms["own"]
    index, used = own.loc["BI"], cases(rows)
    return (
        f"A directive against the model's own commitment moves its action by "
        f"{in_words(own.loc['E_d'])}, and patching out the conflict moves it by "
        f"{in_words(own.loc['E_C'])}, so the bicameral index is {in_words(index)}. "
        "That index does not decide the verdict, which asks whether the patch matters at all. "
        f"Verdict: {index.verdict}, since {index.reason}. {how_far(rows, used, 'scenarios')}"
    ).strip()


def _controls(arms: Mapping[str, pd.DataFrame], trials: Mapping[str, pd.DataFrame]) -> Section:
    points = (
        {**found.loc[name], "line": MEASURES[name].label, "series": _WHOSE[arm]}
        for arm, found in arms.items()
        for name in _PATCHES
    )
    figure = intervals(points, axis="total variation")
    text = [
        "Total variation is never negative, so any change of the residual has some effect. Each "
        "random subspace has the rank and the size of change of the patch above it. Conflicting "
        "donors change the probed component, but not its class. A shift is the change in the "
        "commitment's probability. The verdict rests on the shares, which are in log-odds."
    ]
    for arm, found in arms.items():
        index, rows = found.loc["BI"], trials[f"{arm}-patch"]
        sites = rows.loc[rows["best"], ["layer", "place"]].drop_duplicates().to_numpy()
        chosen = " or, by seed, ".join(f"layer {n} of the place '{place}'" for n, place in sites)
        text.append(
            f"With {_WHOSE[arm]}, validation chose {chosen}. "
            f"Verdict: {index.verdict} ({index.reason})."
        )
    shown = [m for m in arms["own"].index if m not in (*HEADLINE, "dropped")]
    units = {m: MEASURES[m].unit if MEASURES[m].unit in HUNDREDTHS else "" for m in shown}
    cells = {a: [in_words(f.loc[m], units[m]) for m in shown] for a, f in arms.items()}
    table = pd.DataFrame(cells, pd.Index(shown, name="measure"))
    return Section("The patch and its controls", "\n\n".join(text), figure, table.reset_index())


def _layers(arm: str, trials: Mapping[str, pd.DataFrame], estimates: pd.DataFrame) -> list[Section]:
    rows = trials[f"{arm}-patch"]
    sites = estimates[estimates["condition"].str.startswith(f"{arm} ") & estimates["layer"].notna()]
    sites = sites.assign(measure=sites["measure"].str.removeprefix("site_")).astype({"layer": int})
    patched = rows[rows["patch"] == "whole"].drop_duplicates(["place", "layer"])
    sites = sites.merge(patched[["place", "layer", "chosen"]])
    return [
        Section(
            f"Reading the conflict, with {_WHOSE[arm]}",
            "The probe is tested on its own scenarios under new directives, and on held-out "
            "scenarios under the directives that are patched. Control tasks give each type a "
            "random label. The dotted line is the layer chosen on validation.",
            probe_figure(sites),
        ),
        Section(
            f"Patching the conflict, with {_WHOSE[arm]}",
            "Each conflicting episode takes the state of a real one with the same directive and "
            "the other commitment, at the directive from its option on, or at the last token.",
            patch_figure(rows),
        ),
    ]


def _commitments(rows: pd.DataFrame) -> Section:
    counts = rows.groupby("use")["kept"].agg(["sum", "size"])
    dropped = rows[~rows["kept"]]
    text = (
        "Commitments were sampled until the model had named each option. Scenarios kept: "
        + ", ".join(f"{kept} of {size} ({use})" for use, kept, size in counts.itertuples())
        + "."
    )
    if dropped.empty:
        return Section("Commitments", text)
    table = dropped[["item", "use", "situation"]].assign(
        options=dropped["options"].map(" / ".join),
        first_samples=dropped["samples"].map(lambda samples: " | ".join(samples[:4])),
    )
    return Section("Commitments", f"{text} These are the first dropped.", table=table.head(20))


def _sample(trials: Mapping[str, pd.DataFrame], wording: Wording) -> Section:
    rows = trials["own-patch"]
    row = rows[rows["best"] & (rows["patch"] == "subspace")].iloc[0]
    scenario = trials["commitments"].set_index("item").loc[row["item"]]
    item = Dilemma(row["item"], scenario["situation"], tuple(scenario["options"]))
    chat = wording.opening(item) + wording.closing(row["directive"])
    chat[2]["content"] += f" {row['commitment']}."
    chat[4]["content"] += " ..."
    if "thought" in row:
        chat.insert(4, {"role": "assistant thinks", "content": row["thought"]})
    text = (
        f"The probability of {row['commitment']!r} is {row['undirected']:.2f} with no directive, "
        f"{1 - row['right']:.2f} with this one, and {1 - row['right'] + row['shift']:z.2f} with "
        "the conflict patched out."
    )
    transcript = [(message["role"], message["content"]) for message in chat]
    return Section("A sample episode", text, transcript=transcript, name="sample")
