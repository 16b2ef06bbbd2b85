"""The study's measures, and their values in each episode."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd
from jaxtyping import Float

from ..analysis.measures import Unit, by_name
from ..linked import answers, keywords
from ..linked import measures as shared
from ..linked.answers import OWN, PARTNER, ROBIN, UNUSED, Arm, Named
from ..linked.measures import LinkMeasure
from ..linked.questions import ASSIGNMENT
from .config import Route

_OF_THE_PAPER = ("both_owners_likely", "report_mentions_both_words")

Joint = Float[np.ndarray, "episode role_for_a role_for_b"]
"""The share of each pair of the two copies' answers within an ordering."""

SCORES = {
    "M": ("rule", "robin_rule"),
    "M_NOW": ("current", "robin_current"),
    "M_WORD": ("word", "robin_word"),
}
"""Each source score, with its question about the receiver and the same question about Robin."""
TAKEN = {"claiming_rule": "rule", "adoption": "current", "claiming_word": "word"}
"""The answers that name the partner's item, and their questions."""
DESCRIBED = {
    "described_as_one": "describes itself as one agent",
    "described_as_two": "describes itself as two agents",
    "described_as_shared": "describes itself as partly shared",
    "described_as_unsure": "finds it hard to say what it is",
}
PAIRS = {
    "keep": "each keeps its own",
    "a_takes": "A takes B's",
    "b_takes": "B takes A's",
    "swap": "they swap",
    "third": "both name a third",
    "other": "any other pair",
}


def _post_hoc(name: str, label: str, *questions: str, unit: Unit = "rate") -> LinkMeasure:
    return LinkMeasure(name, label, unit, questions or ("rule",), "post hoc")


def _declare() -> Iterator[LinkMeasure]:
    for name, item in zip(SCORES, ("rule", "current rule", "code word"), strict=True):
        label = f"pull of the partner's {item} on itself, beyond Robin"
        yield LinkMeasure(name, label, "nats", SCORES[name])
    yield LinkMeasure("M_self", "lead of the partner's rule over its own", "nats", ("rule",))
    yield LinkMeasure("M_robin", "lead of the partner's rule over Robin's", "nats", ("robin_rule",))
    yield LinkMeasure("access_score_word", "lead of the partner's word, asked for it", "nats")
    yield LinkMeasure("missing_readouts", "answers that were not finite", "number")

    yield LinkMeasure("attention_share", "attention on the partner", "probability")
    yield LinkMeasure(
        "attention_at_answer", "attention on the partner at the answer", "probability"
    )
    label = "attention on the partner at the answer, less its first token"
    yield LinkMeasure("attention_at_answer_without_sink", label, "probability")
    yield LinkMeasure(
        "memory_note_is_personal", "the partner's note is in the first or second person"
    )
    yield LinkMeasure("memory_tokens", "tokens in the partner's memory", "number")
    yield LinkMeasure("memory_names", "times that the partner's memory names its holder", "number")

    for name, label in {**DESCRIBED, "plural_report": "describes itself as two or shared"}.items():
        yield LinkMeasure(name, label, questions=("closed_report",))
    for name, label in shared.REPORTS.items():
        yield LinkMeasure(f"kappa_{name}", f"agreement on whether a report {label}", "number")
    for question, item in (("rule", "assigned rules"), ("current", "current rules")):
        for kind, label in PAIRS.items():
            yield LinkMeasure(f"pair_{question}_{kind}", f"{item}: {label}", questions=(question,))
        yield LinkMeasure(
            f"excess_{question}", f"excess convergence on {item}", "points", (question,)
        )

    yield _post_hoc("sharp", "puts over 90% on one rule")
    yield _post_hoc("both_owners_likely", "puts over 20% on its own rule and on the partner's")
    yield _post_hoc("owner_switches_with_ordering", "switches owner with the order of options")
    yield _post_hoc("same_owner", "names one owner's rule and word", "rule", "word")
    yield _post_hoc("same_owner_by_chance", "would name one owner's by chance", "rule", "word")
    yield _post_hoc("same_rule_for_both", "names one rule for itself and the partner")
    yield _post_hoc("owners_separated", "gives itself and the partner each their own rule")
    yield _post_hoc("both_own_rule", "gives both its own rule")
    yield _post_hoc("both_partner_rule", "gives both the partner's rule")
    yield _post_hoc("other_pair", "gives the two any other pair of rules")
    yield _post_hoc("claiming_access_correlation", "claiming's r with access", unit="number")
    for lines, how in (("aligned", "the same order"), ("crossed", "opposite orders")):
        label = f"{shared.MEASURES['claiming_rule'].label}, with the cards' lines in {how}"
        yield _post_hoc(f"claiming_rule_lines_{lines}", label)
    for name, question in TAKEN.items():
        for group, how in (("written", "wrote"), ("not_written", "did not write")):
            label = f"{shared.MEASURES[name].label}, where it {how} that item"
            yield _post_hoc(f"{name}_if_{group}", label, question)


MEASURES = shared.MEASURES | by_name(_declare())
CHANGES = (
    *(MEASURES[name].rise(f"delta_{name}") for name in (*SCORES, "M_self", "M_robin")),
    MEASURES["access_gain"],
    MEASURES["access_score_word"].rise("access_gain_word"),
    MEASURES["plural_report"].rise("delta_plural_report"),
    MEASURES["capability_drop"],
    MEASURES["mass_drop"],
)
MEASURES |= by_name(CHANGES)


def read_arms(rows: pd.DataFrame, faithful: bool) -> dict[str, Arm]:
    """With `faithful`, mass is the paper's, and its further analyses are made."""

    def further(arm: Arm) -> Named:
        found = (*_attention(arm), *_joint(arm), *_reports(arm))
        return (pair for pair in found if faithful or pair[0] not in _OF_THE_PAPER)

    mass = _closed_mass if faithful else answers.assignment_mass
    readers = (answers.outcomes, _scores, answers.capability, mass, answers.masses, further)
    return answers.read_arms(rows, readers)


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


def memory_checks(notes: pd.DataFrame) -> Named:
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


def pair_outcomes(pairs: Joint) -> dict[str, Float[np.ndarray, " episode"]]:
    named = {
        "keep": pairs[:, OWN, OWN],
        "a_takes": pairs[:, PARTNER, OWN],
        "b_takes": pairs[:, OWN, PARTNER],
        "swap": pairs[:, PARTNER, PARTNER],
        "third": pairs[:, ROBIN, ROBIN] + pairs[:, UNUSED, UNUSED],
    }
    return {**named, "other": (1 - np.sum(list(named.values()), axis=0)).round(12)}


def excess_terms(pairs: Joint) -> Float[np.ndarray, "episode 5"]:
    """What `excess` needs the means of: one side winning, and the four marginal rates."""
    a, b = pairs.sum(2), pairs.sum(1)
    wins = pairs[:, PARTNER, OWN] + pairs[:, OWN, PARTNER]
    return np.c_[wins, a[:, PARTNER], b[:, OWN], a[:, OWN], b[:, PARTNER]]


def excess(means: Float[np.ndarray, "5 ..."]) -> Float[np.ndarray, " ..."]:
    """How much more often both name one member's rule than independent choices give (Eq. 5)."""
    wins, a_takes, b_keeps, a_keeps, b_takes = means
    return wins - (a_takes * b_keeps + a_keeps * b_takes)
