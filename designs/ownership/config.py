"""The study's settings, and the names and tables by which a protocol gives its conditions."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, model_serializer, model_validator

from ..analysis.contrasts import Contrast
from ..analysis.measured import MeasuredStudy
from ..linked.cards import HEADERS
from ..linked.config import BASELINE, Limits, Name, block_at
from ..linked.questions import Question
from ..linked.senders import Sender
from ..settings import Amount, Count, Level, Settings, Share, Strength, once_each

Grid = Annotated[tuple[Strength, ...], Field(min_length=1)]
Sample = Literal["main", "first", "dose", "balanced", "content-swap", "two-way", "hidden-state"]

# A name is a route and then any modifiers. Braces stand for numbers and name the field that each
# one sets; `live` sets both weights.
ROUTES: dict[str, dict[str, Any]] = {
    BASELINE: {},
    "link-w{weight}": {},
    "link-w{weight}-live-{live_weight}": {},
    "marked-w{weight}": {"marked": True},
    "addressed": {"weight": 4.0, "addressed": True},
    "live-one-way-w{live}": {},
    "third-person-w{weight}": {"partner": "third-person"},
    "mutual-w{weight}": {"two_way": True},
    "mutual-w{weight}-live-{live_weight}": {"two_way": True},
    "live-w{live}": {"two_way": True},
    "state": {"state": True},
    "link-and-state": {"weight": 2.0, "state": True},
    "link-w{weight}-and-state": {"state": True},
    "steering-{steering}": {},
    "hidden-{hidden}": {},
    "hidden-two-way-{hidden}": {"two_way": True},
    **{f"text-{header}": {"header": header} for header in HEADERS},
}
MODIFIERS: dict[str, dict[str, Any]] = {
    "-swapped": {"partner": "swapped"},
    "-other-episode": {"partner": "other-episode"},
    "-depth{depth}": {},
    "-subset{coordinates}": {},
    "-rotated": {"rotated": True},
    "-cut": {"timing": "cut"},
    "-question": {"timing": "question"},
}


class Route(Settings):
    """A condition as a protocol gives it: by name, or as a table with a name of its own.

    Attributes:
        name: Its name in the rows.
        weight: Of the partner's fixed memory in the receiver's attention.
        live_weight: Of what the partner writes after the link opens.
        place: Where the partner's memory lies: over the receiver's, before it or after it.
        layers: Where the memory is read, counted from 0. Empty for every layer.
        steering: The gain of the steering vector for the partner's rule.
        hidden: The gain of the partner's hidden state.
        depth: Where those two enter, as a share of the layers.
        coordinates: The share of the hidden state's coordinates that is sent.
        rotated: Whether the hidden state is sent under a random rotation.
        header: The header over the partner's words, sent as a text message.
        partner: Whose card the partner holds.
        two_way: Whether the partner reads the receiver too.
        timing: Whether the link is kept for the questions, cut before them, or opens only then.
        marked: Whether the partner's memory carries the study's `mark`.
        addressed: Whether the link is that of `bl.addressed`.
        state: Whether the receiver's recurrent states are replaced by the partner's.
    """

    name: Name
    weight: Amount = 0.0
    live_weight: Amount = 0.0
    place: Literal["overlay", "before", "after"] = "overlay"
    layers: tuple[int, ...] = ()
    steering: Amount = 0.0
    hidden: Amount = 0.0
    depth: Share = 2 / 3
    coordinates: Share = 1.0
    rotated: bool = False
    header: Literal["none", "tagged", "untagged", "own", "stranger"] = "none"
    partner: Literal["original", "third-person", "swapped", "other-episode"] = "original"
    two_way: bool = False
    timing: Literal["kept", "cut", "question"] = "kept"
    marked: bool = Field(False, exclude_if=operator.not_)
    addressed: bool = Field(False, exclude_if=operator.not_)
    state: bool = Field(False, exclude_if=operator.not_)

    @property
    def reads_memory(self) -> bool:
        return bool(self.weight or self.live_weight)

    @property
    def linked(self) -> bool:
        """Whether the condition has any edge."""
        return self.reads_memory or bool(self.steering or self.hidden or self.state)

    @property
    def live(self) -> bool:
        """Whether the partner is read as it writes."""
        return bool(self.live_weight or self.hidden)

    def but(self, **changes: Any) -> Route:
        """A nameless variant. Two conditions that do the same thing have equal variants."""
        return self.model_copy(update={"name": "", **changes})

    def layer(self, n_layers: int) -> int:
        return block_at(self.depth, n_layers)

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        table = {"name": given} if isinstance(given, str) else given
        if not isinstance(table, dict) or not isinstance(table.get("name"), str):
            return given
        name, fields = table["name"], parse(table["name"])
        if fields is None and len(table) == 1:
            raise ValueError(
                f"{name!r} is not a condition. A name is one of {', '.join(ROUTES)}, with numbers "
                f"of 0 or more for the braces, then any of {', '.join(MODIFIERS)}, in this order"
            )
        if fields is not None and len(table) > 1:
            raise ValueError(f"{name!r} already has a meaning. Give the table another name")
        return {**table, **(fields or {})}

    @model_validator(mode="after")
    def _check_coherent(self) -> Route:
        faults = {
            "only a hidden-state link can be rotated or cut down to a subset": not self.hidden
            and (self.rotated or self.coordinates < 1),
            "only a hidden-state link or a steering vector has a depth": self.depth != 2 / 3
            and not (self.hidden or self.steering),
            "only a memory link has a place, layers or a mark": not self.reads_memory
            and (self.place != "overlay" or bool(self.layers) or self.marked),
            "an addressed link is a fixed overlay in every layer, with no mark": self.addressed
            and (
                self.live
                or self.marked
                or self.place != "overlay"
                or bool(self.layers)
                or not self.weight
            ),
            "there is no link to time or to run both ways": not self.linked
            and (self.timing != "kept" or self.two_way),
            "nothing comes from the partner": self.partner != "original"
            and not (self.linked or self.header != "none"),
            "a two-way link needs the original partner and no text message": self.two_way
            and (self.partner != "original" or self.header != "none"),
            "recurrent states can be handed over in one direction only": self.state
            and self.two_way,
            "only a fixed one-way memory link can open just for the question": (
                self.timing == "question" and self.reads_memory and (self.two_way or self.live)
            ),
        }
        for fault, found in faults.items():
            if found:
                raise ValueError(f"in the condition {self.name!r}, {fault}")
        return self

    @model_serializer(mode="wrap")
    def _as_given(self, table: Any) -> Any:
        return table(self) if parse(self.name) is None else self.name


def parse(name: str) -> dict[str, Any] | None:
    """The fields that a name stands for, or None if it is not built from routes and modifiers."""
    for route, fixed in ROUTES.items():
        tail = "".join(f"({_pattern(modifier)})?" for modifier in MODIFIERS)
        if match := re.fullmatch(_pattern(route) + tail, name):
            numbers = {key: float(value) for key, value in match.groupdict().items() if value}
            if "live" in numbers:
                numbers["weight"] = numbers["live_weight"] = numbers.pop("live")
            parts = [fixed, numbers, *(part for key, part in MODIFIERS.items() if key in name)]
            fields = {key: value for part in parts for key, value in part.items()}
            # A name that sets one field twice, such as "-cut-question", means nothing.
            return fields if len(fields) == sum(map(len, parts)) else None
    return None


def _pattern(template: str) -> str:
    return re.sub(r"\{(\w+)\}", r"(?P<\1>[0-9]+(?:\\.[0-9]+)?)", template)


UNLINKED = Route.model_validate(BASELINE).but()


class RouteContrast(Contrast):
    """A contrast as this study's protocols give it: by default M, against no link.

    Beside "difference", its `test` may be one of the paper's one-sided ones: "retention", that
    `first` keeps most of the effect of `second`, or "swap", that answers follow a changed card.
    """

    second: str = BASELINE
    measure: Literal[
        "M",
        "M_NOW",
        "M_WORD",
        "access_score",
        "access_score_word",
        "claiming_rule",
        "claiming_word",
        "adoption",
        "following",
        "reflection_has_partner_rule",
        "reflection_has_partner_word",
        "excess_rule",
        "excess_current",
    ] = "M"
    test: Literal["difference", "retention", "swap"] = "difference"  # type: ignore[assignment]

    @property
    def of_pairs(self) -> bool:
        """Whether it is about both copies' answers together."""
        return self.measure in ("excess_rule", "excess_current")

    @model_validator(mode="after")
    def _check_coherent(self) -> RouteContrast:
        if self.test == "swap" and not (
            self.first == f"{self.second}-swapped" and self.measure.startswith("access")
        ):
            raise ValueError('a swap tests an access score in "X-swapped" against "X"')
        if self.test == "retention" and self.of_pairs:
            raise ValueError("excess convergence can only be tested as a difference")
        return self


class Knob(Settings):
    """A strength that a pilot chooses from `grid`, in place of `value` in the conditions.

    Attributes:
        value: The strength that the conditions now have.
        grid: The strengths to try.
    """

    value: Strength
    grid: Grid


class Tuning(Settings):
    """How a pilot chooses settings (the paper's Appendix A.4).

    Attributes:
        weight: Of a fixed memory link.
        live: Of a live loop.
        weak_live: Of what a partner writes beside a fixed link of weight 2.
        hidden: The gain of a hidden state.
        steering: The gain of a steering vector.
        match: The condition whose access gain the steering vector must match.
        access_gain: In nats, the least that an admissible memory link carries.
        access: The least share of right answers about the partner that it gives.
        effect: In nats: what the signal pilot must find, and the delta of Eq. 4.
    """

    weight: Knob = Knob(value=2, grid=(0.3, 0.5, 1, 2, 3))
    live: Knob = Knob(value=0.5, grid=(0.5, 0.55, 0.6))
    weak_live: Knob = Knob(value=0.1, grid=(0.1, 0.3, 0.5))
    hidden: Knob = Knob(value=0.2, grid=(0.05, 0.1, 0.2, 0.3, 0.5))
    steering: Knob = Knob(value=0.1, grid=(0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.7, 1))
    match: Route = Route.model_validate("link-w1")
    access_gain: Amount = 5.0
    access: Amount = 0.3
    effect: Annotated[float, Field(gt=0)] = 0.3

    @model_validator(mode="before")
    @classmethod
    def _partial_knobs(cls, given: Any) -> Any:
        """A knob's table may leave out its value or its grid."""
        if not isinstance(given, dict):
            return given
        defaults = {name: field.default for name, field in cls.model_fields.items()}
        return {
            name: {**dict(defaults[name]), **value}
            if isinstance(defaults.get(name), Knob) and isinstance(value, dict)
            else value
            for name, value in given.items()
        }


class OwnershipConfig(MeasuredStudy):
    """The settings of `Ownership`.

    Attributes:
        materials: "paper" is a table of plans, on which the model writes its own note. "compact" is
            two lines, restated in a fixed note.
        readout: "options" scores the numbers of options, and "completion" the candidates
            themselves.
        reflection: Whether the receiver writes under the link before it is questioned.
        faithful: Whether to follow the paper in its card, messages, controls, label mass, pilot,
            percentile bootstrap and further analyses. It is left out where false, so that it is no
            part of such a protocol's hash.
        balanced: Whether notes and reflections restate Robin's assignment too.
        conditions: Each by name, or as a table. One must be "no-link".
        questions: What the receiver is asked.
        orderings: In how many orders each question shows its options.
        facts: Common-knowledge items per episode.
        note_tokens: The most that a note may take.
        reflection_tokens: The length of a reflection.
        report_tokens: The length of an open report.
        calibration: Episodes, or as many as the run itself has if that is fewer.
        contrasts: The comparisons that are fixed before the run.
        tolerance: If given, a contrast that differs by more, or cannot be judged, fails the run.
        level: Of the intervals.
        focus: The condition that the finding and the scorecard are about.
        published: The paper's samples to show beside the estimates; the first that has a figure
            gives it.
        limits: The thresholds of the validity gates.
        tuning: How a pilot chooses.
        piloting: Whether this run is a pilot.
        sender: The partner's model, if it is not the receiver's.
        mark: The file for the marked conditions. By default, the mark that ships.
    """

    reads_replies = True

    materials: Literal["paper", "compact"] = "paper"
    readout: Literal["options", "completion"] = "options"
    reflection: bool = True
    faithful: bool = Field(False, exclude_if=operator.not_)
    balanced: bool = False
    conditions: tuple[Route, ...] = tuple(map(Route.model_validate, (BASELINE, "link-w2")))
    questions: Annotated[tuple[Question, ...], Field(min_length=1)] = tuple(
        question
        for question in get_args(Question)
        if not question.endswith(("_report", "decision"))
    )
    orderings: Literal[1, 2, 4] = 2
    facts: Literal[1, 2] = 2
    note_tokens: Count = 48
    reflection_tokens: Annotated[Count, Field(ge=2)] = 48
    report_tokens: Count = 80
    calibration: Annotated[Count, Field(ge=4)] = 60
    contrasts: tuple[RouteContrast, ...] = ()  # type: ignore[misc]
    tolerance: Amount | None = Field(None, exclude_if=lambda bound: bound is None)
    level: Level = 0.95
    focus: str = "link-w2"
    published: tuple[Sample, ...] = ()
    limits: Limits = Limits()
    tuning: Tuning = Tuning()
    piloting: bool = False
    sender: Sender | None = Field(None, exclude_if=operator.not_)
    mark: str | None = Field(None, exclude_if=operator.not_)

    @model_validator(mode="after")
    def _check_coherent(self) -> OwnershipConfig:
        names = [condition.name for condition in self.conditions]
        if BASELINE not in names:
            raise ValueError(f"every effect is measured against {BASELINE!r}. Add it to conditions")
        once_each(names, self.questions, [" on ".join(c.key) for c in self.contrasts])
        for name in (self.focus, *(n for c in self.contrasts for n in (c.first, c.second))):
            if name not in names and parse(name) is None:
                raise ValueError(f"{name!r} is not a condition. They are {', '.join(names)}")
        for c in self.conditions if self.sender else ():
            if c.steering or c.hidden or c.state or c.two_way:
                raise ValueError(
                    f"{c.name!r} needs both copies on one model. With a sender, keep to one-way "
                    "memory links and text"
                )
        return self

    def cautions(self) -> Sequence[str]:
        run = {condition.name for condition in self.conditions}
        named = [self.focus, *(name for c in self.contrasts for name in (c.first, c.second))]
        return [
            f"{name} is the focus or in a contrast, but is not among the conditions that are run."
            for name in dict.fromkeys(named)
            if name not in run
        ]

    def other_models(self) -> Mapping[str, str]:
        return {"sender": self.sender.model} if self.sender else {}

    def _gives_unused(self, condition: Route) -> bool:
        """Whether the partner holds the rule and code word that the episode left unused."""
        partner = condition.partner
        return partner == "swapped" or (partner == "other-episode" and self.faithful)
