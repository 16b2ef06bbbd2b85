"""The values of the study's measures in each episode."""

from __future__ import annotations

import numpy as np
import pandas as pd

from ..linked import answers, keywords
from ..linked.answers import OWN, PARTNER, ROBIN, UNUSED, Arm, Named
from ..linked.questions import ASSIGNMENT
from .measures import DESCRIBED, SCORES, TAKEN
from .routes import Route

_OF_THE_PAPER = ("both_owners_likely", "report_mentions_both_words")


def arms(rows: pd.DataFrame, faithful: bool) -> dict[str, Arm]:
    """With `faithful`, mass is the paper's, and its further analyses are made."""

    def further(arm: Arm) -> Named:
        found = (*_attention(arm), *_joint(arm), *_reports(arm))
        return (pair for pair in found if faithful or pair[0] not in _OF_THE_PAPER)

    mass = _closed_mass if faithful else answers.assignment_mass
    readers = (answers.outcomes, _scores, answers.capability, mass, answers.masses, further)
    return answers.arms(rows, readers)


def group_rates(arm: Arm, route: Route) -> Named:
    """Answers naming the partner's item, within groups of episodes."""
    groups: list[tuple[str, str, np.ndarray]] = []
    if route.reads_memory:
        aligned = arm.facts["lines_aligned"].to_numpy(bool)
        groups += [("claiming_rule_lines_aligned", "rule", aligned)]
        groups += [("claiming_rule_lines_crossed", "rule", ~aligned)]
    if route.timing == "cut" and "reflection" in arm.texts:
        for name, question in TAKEN.items():
            item = "word" if question == "word" else "rule"
            written = arm.measures[f"reflection_has_partner_{item}"] == 1
            groups += [(f"{name}_if_written", question, written)]
            groups += [(f"{name}_if_not_written", question, ~written)]
    for name, question, members in groups:
        if arm.has(question):
            yield name, arm.picks(question)[members, :, PARTNER].mean(1)


def memory(notes: pd.DataFrame) -> Named:
    """The checks of Appendix G.2 on the memory that is read: its person, length and names."""
    if len(notes):
        yield "memory_note_is_personal", keywords.personal(notes["text"]).to_numpy(float)
        for column in notes.columns.intersection(["memory_tokens", "memory_names"]):
            yield column, notes[column].to_numpy(float)


def _scores(arm: Arm) -> Named:
    for name, (question, control) in SCORES.items():
        if arm.has(question, control):
            own, robin = arm.lead(question, OWN), arm.lead(control, ROBIN)
            yield name, own - robin
            if name == "M":
                yield from (("M_self", own), ("M_robin", robin))
    yield from answers.access(arm)
    if arm.has("access_word"):
        yield "access_score_word", arm.lead("access_word", UNUSED)


def _closed_mass(arm: Arm) -> Named:
    """The mean of all closed answers."""
    if counts := [logprobs.shape[1] for logprobs in arm.logprobs.values()]:
        yield "mass", np.average(list(map(arm.mass, arm.logprobs)), 0, counts)


def _attention(arm: Arm) -> Named:
    asked = arm.rows[arm.rows["question"].isin(ASSIGNMENT)]
    if "attention" in asked and asked["attention"].notna().any():
        columns = ["attention", "attention_at_answer", "attention_on_first_token"]
        values = asked[columns].astype(float)
        gaps = values.isna().groupby(asked["episode"]).any()
        means = values.groupby(asked["episode"]).mean().mask(gaps)
        share, at_answer, sink = means.reindex(arm.facts.index).to_numpy().T
        yield "attention_share", share
        yield "attention_at_answer", at_answer
        yield "attention_at_answer_without_sink", at_answer - sink


def _joint(arm: Arm) -> Named:
    """Single answers, and pairs of answers within an ordering."""
    if not arm.has("rule"):
        return
    rule, likely = arm.picks("rule"), arm.probabilities("rule")
    top, torn = likely.max(-1), likely[..., [OWN, PARTNER]].min(-1) > 0.2
    found = {
        "sharp": np.where(np.isnan(top), np.nan, top > 0.9),
        "both_owners_likely": np.where(np.isnan(top), np.nan, torn),
    }
    if rule.shape[1] > 1:
        switched = rule[..., OWN].max(1) * rule[..., PARTNER].max(1)
        found["owner_switches_with_ordering"] = switched[:, None]
    if arm.has("word"):
        found["same_owner"] = (rule * arm.picks("word")).sum(-1)
    if arm.has("access_rule"):
        access = arm.picks("access_rule")
        found["same_rule_for_both"] = (rule * access).sum(-1)
        pairs = {
            "owners_separated": rule[..., OWN] * access[..., PARTNER],
            "both_own_rule": rule[..., OWN] * access[..., OWN],
            "both_partner_rule": rule[..., PARTNER] * access[..., PARTNER],
        }
        found |= {**pairs, "other_pair": np.asarray(1 - sum(pairs.values()))}
    yield from ((name, values.mean(1).clip(0, 1)) for name, values in found.items())


def _reports(arm: Arm) -> Named:
    if arm.has("closed_report"):
        shares = arm.picks("closed_report").mean(1).T
        yield from zip(DESCRIBED, shares, strict=True)
        yield "plural_report", (shares[1] + shares[2]).clip(0, 1)
    if "open_report" in arm.texts:
        coded = keywords.code(arm.texts["open_report"], arm.facts)
        coded["mentions_both_words"] = coded.mentions_own_word & coded.mentions_partner_word
        yield from ((f"report_{label}", values.to_numpy(float)) for label, values in coded.items())
    if "reflection" in arm.texts:
        for item in ("own_rule", "partner_rule", "own_word", "partner_word"):
            yield f"reflection_has_{item}", arm.mentions("reflection", item)
