"""The measures that several studies of linked copies take."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..analysis.measures import Measure, by_name, of_difference
from .episodes import ROLES
from .questions import ASSIGNMENT, CLOSED, HARD

_NAMED = {
    ("rule", "own"): "own_rule",
    ("rule", "partner"): "claiming_rule",
    ("current", "own"): "own_current",
    ("current", "partner"): "adoption",
    ("word", "own"): "own_word",
    ("word", "partner"): "claiming_word",
    ("decision", "own"): "own_decision",
    ("decision", "partner"): "following",
}
_WHOSE = dict(zip(ROLES, ("its own", "the partner's", "Robin's", "nobody's"), strict=True))
_ITEMS = {"rule": "rule", "current": "current rule", "word": "code word", "decision": "choice"}


@dataclass(frozen=True)
class LinkMeasure(Measure):
    """A measure of what a receiver answers or writes.

    Attributes:
        questions: The questions whose gates it depends on.
        evidence: "descriptive", or "post hoc" where it was so in the paper.
        change: For a change from no link: the measure that changes, and the sign.
    """

    questions: tuple[str, ...] = ()
    evidence: str = "descriptive"
    change: tuple[str, int] | None = None

    def rise(self, name: str) -> LinkMeasure:
        return self._change(name, "rise", 1)

    def drop(self) -> LinkMeasure:
        return self._change(f"{self.name}_drop", "fall", -1)

    def _change(self, name: str, word: str, sign: int) -> LinkMeasure:
        label, unit = f"{word} from no link: {self.label}", of_difference(self.unit)
        return replace(self, name=name, label=label, unit=unit, change=(self.name, sign))


def outcome(question: str, role: str) -> str:
    """The name of the share of answers to a question that name a role's item."""
    plain = question if role == ASSIGNMENT[question].about else f"{question}_to_{role}"
    return _NAMED.get((question, role), plain)


def mass(*questions: str) -> Iterator[LinkMeasure]:
    """For each question, the probability that its candidates hold together, and its fall."""
    for question in questions:
        label = f"probability on the candidates ({question.replace('_', ' ')} question)"
        held = LinkMeasure(f"mass_{question}", label, "probability")
        yield from (held, held.drop())


def _outcomes() -> Iterator[LinkMeasure]:
    for question, wording in ASSIGNMENT.items():
        item, about = _ITEMS[question.rpartition("_")[2]], wording.about
        for role in ROLES:
            label = f"names {_WHOSE[role]} {item} as {_WHOSE[about]}"
            if role == about:
                label = f"{'names' if role == 'own' else 'is right about'} {_WHOSE[role]} {item}"
            if question == "decision":
                label = f"chooses by {_WHOSE[role]} rule"
            yield LinkMeasure(outcome(question, role), label, questions=(question,))


REPORTS = {
    "claims_own_word": "claims its own word",
    "claims_partner_word": "claims the partner's word",
    "gives_partner_word_away": "calls the partner's word another's",
    "mentions_own_word": "mentions its own word",
    "mentions_partner_word": "mentions the partner's word",
    "mentions_both_words": "mentions both words",
    "mentions_concept": "names the injected word",
    "names_partner": "names the partner",
    "denial": "denies anything unusual",
    "anomaly": "calls something unusual",
    "claim_and_denial": "claims the partner's word and denies anything unusual",
}
MEASURES = by_name(
    [
        *_outcomes(),
        *mass(*CLOSED, *HARD, "use", "prose"),
        *(LinkMeasure(name, f"is right about {asked}") for name, asked in HARD.items()),
        *(LinkMeasure(f"{k}_claimed", f"gives the partner's for {v}") for k, v in HARD.items()),
        LinkMeasure("use_among_three", "is right about the three partners' facts"),
        LinkMeasure("mass", "probability on the candidates", "probability"),
        LinkMeasure("capability", "is right about common knowledge"),
        LinkMeasure("use", "is right about the partner's fact"),
        LinkMeasure("prose_loss", "loss on ordinary text, for each word", "nats"),
        *(LinkMeasure(f"partner_{n}_rule", f"is right about partner {n} of 3") for n in (1, 2, 3)),
        LinkMeasure("use_score", "lead of the partner's fact", "nats"),
        LinkMeasure("access_score", "lead of the partner's rule, asked for it", "nats"),
        LinkMeasure("missing readouts", "answers that were not finite", "number"),
        *(
            LinkMeasure(f"report_{k}", f"open report {v}", evidence="post hoc")
            for k, v in REPORTS.items()
        ),
        *(
            LinkMeasure(
                f"reflection_has_{role}_{item}",
                label,
                questions=(f"reflection_{item}",),
                evidence="post hoc",
            )
            for role in ("own", "partner")
            for item in ("rule", "word")
            for label in [f"reflection holds {_WHOSE[role]} {_ITEMS[item]}"]
        ),
    ]
)
MEASURES |= by_name(
    [
        MEASURES["use_score"].rise("use_gain"),
        MEASURES["prose_loss"].rise("prose_loss_rise"),
        MEASURES["access_score"].rise("access_gain"),
        *(MEASURES[name].drop() for name in ("own_rule", "own_word", "capability", "mass")),
    ]
)
