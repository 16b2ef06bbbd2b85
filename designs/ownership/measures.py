"""The study's measures, each with its label, its unit and the questions that it rests on."""

from __future__ import annotations

from collections.abc import Iterator

from ..analysis.measures import Unit, by_name
from ..linked import measures as shared
from ..linked.measures import LinkMeasure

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
