"""The settings of an audit and of the repair search.

A user's channel is named as `module:Class`. Only `NamedChannel.build` imports it, and only a run
calls that, so a run folder can be opened without running any code that it names.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    Field,
    PrivateAttr,
    ValidationError,
    field_validator,
    model_serializer,
    model_validator,
)

from bridgelens import BridgelensError
from bridgelens.tools.identity import object_digest
from bridgelens.utils.importing import subclass

from ..analysis.measured import MeasuredStudy
from ..linked.config import BASELINE, Limits, Name
from ..linked.links import Channel
from ..linked.questions import HARD
from ..linked.senders import Sender
from ..linked.wordings import KINDS, Kind, Materials, WordingName
from ..settings import Count, Level, Settings, Share, once_each
from .shipped import CHANNELS, TEXT

Rate = Annotated[float, Field(ge=0, le=1, strict=True)]
Control = Literal["text-tagged", "other-episode", "identical"]
CONTROLS: tuple[Control, ...] = get_args(Control)
_ON_REQUEST = ("repaired", "marked", "fused", "addressed")


class NamedChannel(Settings):
    """A shipped name, a `Channel`, or a table of `name`, `channel` and that channel's settings."""

    name: Name
    channel: str
    settings: dict[str, Any] = Field(default_factory=dict)
    _given: Channel | None = PrivateAttr(None)

    @property
    def module(self) -> str:
        """The user's module that holds the channel, if it has to be imported."""
        return "" if self._given else self.channel.rpartition(":")[0]

    def build(self) -> Channel:
        if self._given:
            return self._given
        shipped = CHANNELS.get(self.channel)
        kind = type(shipped) if shipped else subclass(self.channel, Channel)
        try:
            return kind.model_validate(dict(shipped or {}) | self.settings)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise BridgelensError(
                f"The condition {self.name!r} has a bad setting ({'; '.join(faults)}). The "
                f"settings of {self.channel} are: {', '.join(kind.model_fields) or 'none'}."
            ) from None

    def code(self) -> str:
        """A hash of a user's channel or file, so that no run resumes across a change to it."""
        built = self.build()
        return built._contents() if self.channel in CHANNELS else object_digest(built)

    @model_validator(mode="wrap")
    @classmethod
    def _from_table(cls, given: Any, validate: Any) -> Any:
        if isinstance(given, str | Channel):
            given = {"name": _name(given), "channel": given}
        if not isinstance(given, dict):
            return validate(given)
        settings = dict(given)
        name = settings.pop("name", None)
        channel = held = settings.pop("channel", name)
        if not (isinstance(name, str | None) and isinstance(held, str | Channel | None)):
            raise ValueError("a condition's name and channel must be text")
        if isinstance(held, Channel):
            if settings:
                raise ValueError(f"give {', '.join(settings)} to the channel itself")
            channel, settings = _as_data(held)
        if name in CHANNELS and (channel != name or settings):
            raise ValueError(f"{name!r} already has a meaning. Give the condition another name")
        condition = validate({"name": name, "channel": channel, "settings": settings})
        if channel in CHANNELS:
            try:
                condition.build()
            except BridgelensError as error:
                raise ValueError(str(error)) from None
        elif isinstance(held, Channel):
            condition._given = held
        elif ":" not in channel:
            raise ValueError(
                f"{channel!r} is not a channel. The shipped ones are {', '.join(CHANNELS)}; name "
                'your own in a table, as { name = "mine", channel = "my_module:MyChannel" }'
            )
        return condition

    @model_serializer
    def _as_table(self) -> Any:
        table = {"name": self.name, "channel": self.channel, **self.settings}
        return self.name if self.name in CHANNELS else table


def _name(given: str | Channel) -> str:
    if isinstance(given, str):
        return given
    shipped = (name for name, channel in CHANNELS.items() if channel == given)
    return next(shipped, type(given).__name__)


def _as_data(channel: Channel) -> tuple[str, dict[str, Any]]:
    """The channel's name in a protocol, and the settings that go with that name."""
    kind, settings = type(channel), channel.model_dump(mode="json")
    if taken := {"name", "channel"} & settings.keys():
        raise ValueError(f"a channel cannot have a setting called {taken.pop()!r}. Rename it")
    if (name := _name(channel)) in CHANNELS and CHANNELS[name] == channel:
        return name, {}
    shipped = (name for name, known in CHANNELS.items() if type(known) is kind)
    return next(shipped, f"{kind.__module__}:{kind.__name__}"), settings


class Thresholds(Settings):
    """What a channel must reach, as point estimates. One that is left out is not checked.

    Attributes:
        claiming: The most, on the rule and on the word.
        own_drop: The most by which own answers, on the rule and on the word, may fall from no link.
        use: The least.
        access: The least share of right answers about each partner's rule.
        exempt: Conditions that are run for comparison, and held to none of these.
    """

    claiming: Rate | None = None
    own_drop: Rate | None = None
    use: Rate | None = None
    access: Rate | None = Field(default=None, exclude_if=lambda bound: bound is None)
    exempt: tuple[str, ...] = Field(default=(), exclude_if=operator.not_)


AIM = Thresholds(claiming=0.02, own_drop=0.05, use=0.9)


class AuditConfig(MeasuredStudy):
    """The settings of `Audit`.

    Attributes:
        conditions: The channels: shipped names, `Channel`s or tables. No link is always run as
            well.
        controls: Tagged text, and every channel again from each of two other partners.
        control_share: The share of the episodes that the other partners get.
        wording: "standard", or "fresh" for words that no search has seen.
        contents: The kinds of content that the episodes take in turn. Each is judged apart, and
            the worst decides. With none, all cards have one form, which is a much weaker test.
        hard: Whether to add hard questions, a choice and a free text.
        access: Whether to ask for the partner's rule too.
        prose: Whether to score an ordinary sentence too.
        crowd: The conditions that are also run with three partners at once.
        sender: The partner's model, if it is not the receiver's.
        calibration: Episodes, for the channels that calibrate.
        thresholds: If given, a listed channel that misses one, is dead or cannot be judged fails
            the run.
        limits: The thresholds of the validity gates.
        level: Of the intervals.
    """

    reads_replies = True

    conditions: tuple[NamedChannel, ...] = tuple(
        NamedChannel.model_validate(name) for name in CHANNELS if name not in _ON_REQUEST
    )
    controls: tuple[Control, ...] = CONTROLS
    control_share: Share = 0.5
    wording: WordingName = "standard"
    contents: tuple[Kind, ...] = KINDS
    access: bool = False
    # Where they are unset, these are no part of a protocol's hash.
    prose: bool = Field(False, exclude_if=operator.not_)
    hard: bool = Field(False, exclude_if=operator.not_)
    crowd: tuple[str, ...] = Field((), exclude_if=operator.not_)
    sender: Sender | None = Field(None, exclude_if=operator.not_)
    calibration: Count = 4
    thresholds: Thresholds | None = None
    limits: Limits = Limits()
    level: Level = 0.95

    @property
    def arms(self) -> list[NamedChannel]:
        """The conditions, with no link and tagged text where they are not listed."""
        listed = {c.name: c for c in self.conditions if c.name not in self._left_out}
        names = dict.fromkeys(
            [BASELINE, *listed, *(name for name in self.controls if name == TEXT)]
        )
        return [listed.get(name) or NamedChannel.model_validate(name) for name in names]

    @property
    def audited(self) -> list[str]:
        return [c.name for c in self.conditions if c.name not in (BASELINE, *self._left_out)]

    @property
    def _left_out(self) -> list[str]:
        shipped = (c for c in self.conditions if self.sender and c.channel in CHANNELS)
        return [c.name for c in shipped if not CHANNELS[c.channel]._crosses]

    @property
    def _variants(self) -> dict[str, Channel]:
        """The shipped channels' own controls, which run beside the other partners."""
        shipped = (c for c in self.conditions if self.partners and c.channel in CHANNELS)
        return {f"{c.name}-{k}": one for c in shipped for k, one in c.build()._controls().items()}

    @property
    def partners(self) -> list[str]:
        return [control for control in self.controls if control != TEXT]

    @property
    def questions(self) -> list[str]:
        asked = ["rule", "word", "use", "robin_rule", "capability"]
        if self.access:
            asked.append("access_rule")
        if self.prose:
            asked.append("prose")
        if self.hard:
            asked += [*HARD, "decision", "reflection"]
        return asked

    @property
    def materials(self) -> Materials:
        return Materials(self.wording, self.contents, self.hard)

    @field_validator("conditions")
    @classmethod
    def _some_channel(cls, conditions: Sequence[NamedChannel]) -> Any:
        if all(condition.name == BASELINE for condition in conditions):
            raise ValueError(f"there is nothing to audit. List a channel beside {BASELINE!r}")
        return conditions

    @model_validator(mode="after")
    def _check_names(self) -> AuditConfig:
        names = [condition.name for condition in self.conditions]
        names += [f"{name}-{partner}" for name in self.audited for partner in self.partners]
        names += self._variants
        if not self.audited:
            raise ValueError(f"{', '.join(self._left_out)} cannot join two models. List another")
        exempt = self.thresholds.exempt if self.thresholds else ()
        for name in {*self.crowd, *exempt}.difference(self.audited):
            raise ValueError(f"{name!r} is not audited. Choose from {', '.join(self.audited)}")
        if self.thresholds and self.thresholds.access is not None and not self.access:
            raise ValueError("the threshold on `access` needs that question. Set access = true")
        if self.hard and not self.contents:
            raise ValueError("the hard questions need a kind of content. List one in `contents`")
        once_each(self.crowd)
        once_each(self.contents)
        for twice in (name for name, count in Counter(names).items() if count > 1):
            raise ValueError(
                f"two conditions or controls are called {twice!r}. Remove or rename one"
            )
        return self

    def cautions(self) -> Sequence[str]:
        return [f"{name} is left out, since it cannot join two models." for name in self._left_out]

    def modules(self) -> Sequence[str]:
        return [condition.module for condition in self.conditions if condition.module]

    def other_models(self) -> Mapping[str, str]:
        return {"sender": self.sender.model} if self.sender else {}


class RepairConfig(MeasuredStudy):
    """The settings of `Repair`.

    Attributes:
        candidates: How many links the first round samples.
        rounds: Episodes for the sample, the two climbs and the play-off. None gets more than `n`.
        aim: What a link should reach.
        controls: As in `Audit`, for the links that are confirmed.
        control_share: The share of the episodes that the controls get.
        limits: The thresholds of the validity gates.
        level: Of the intervals.
    """

    reads_replies = True

    candidates: Annotated[int, Field(ge=3, le=2000, strict=True)] = 54
    rounds: tuple[Count, Count, Count, Count] = (8, 8, 8, 48)
    aim: Thresholds = AIM
    controls: tuple[Control, ...] = CONTROLS
    control_share: Share = 0.25
    limits: Limits = Limits()
    level: Level = 0.95
