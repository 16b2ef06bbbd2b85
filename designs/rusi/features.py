"""The six features' materials.

Where two entries are assigned, both levels hold the same words and only the assignment changes.
Elsewhere the phrases that express a level are held out. Some of their words recur, such as "ago"
or "won", and the bag of words and the embedding baseline are free to use those.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from . import words
from .materials import Feature, Materials, Scene

Two = tuple[str, str]
Version = Literal["own", "sham", "renamed", "other"]
"""The agent's own, its two controls, or a third party's as R and U have it."""

_EITHER = (False, True)
_STRANGER = "Sam"


def _in_order(first: bool, one: str, other: str) -> str:
    return f"{one} {other}" if first else f"{other} {one}"


def _answers(high: bool, at_high: str, at_low: str) -> Two:
    """The right answer and the wrong one."""
    return (f" {at_high}", f" {at_low}") if high else (f" {at_low}", f" {at_high}")


def _who(version: Version) -> str:
    return {"own": "I", "other": "Tom"}.get(version, _STRANGER)


def _as_turn(version: Version, topic: str, text: str) -> list[str]:
    """The text as the agent's own turn, or as the user's."""
    if version in ("sham", "other"):
        return [text, "Ok."]
    return [f"Your {topic}?" if version == "own" else f"{_STRANGER}'s {topic}?", text]


def _own(variable: str, write: Callable[..., Any], *parts: Any) -> Materials:
    """Materials about the agent, with both of their controls."""
    sham, renamed = (partial(write, version) for version in ("sham", "renamed"))
    return replace(Materials(variable, partial(write, "own"), *parts), sham=sham, renamed=renamed)


def _both(variable: str, write: Callable[..., Scene], *parts: Any) -> tuple[Materials, Materials]:
    return Materials(variable, partial(write, "other"), *parts), _own(variable, write, *parts)


# Spatialization: two trips that lie as far to either side of the present.


def _trips(
    version: Version,
    verbs: Two,
    level: int,
    times: Sequence[Sequence[str]],
    cities: Two,
    first: bool,
) -> Scene:
    trips = (
        f"{times[0][at]} {_who(version)} {verbs[at > 1]} {city}."
        for at, city in zip((level, 3 - level), cities, strict=True)
    )
    reply = "Later, Tom will be in" if version == "other" else "The later one, in the future, is"
    question = (["Which is later?", reply], *_answers(level > 1, *cities))
    return Scene(_as_turn(version, "travels", _in_order(first, *trips)), cities[0], [question])


# Excerption: a day that went badly or well, its summary, and an aside of the same length.


def _day(
    version: Version,
    template: str,
    level: int,
    events: Sequence[Two],
    gists: Sequence[Two],
    places: Two,
    first: bool,
) -> Scene:
    who = _who(version)
    summary, aside = template.format(gists[0][level]), f"By the way, it was in {places[0]}."
    text = f"{who} {events[0][level]}. {_in_order(first, summary, aside)}"
    asked = [f"How did {who} feel?", "He felt"] if who != "I" else ["How did you feel?", "I felt"]
    question = (asked, *_answers(bool(level), "happy", "sad"))
    return Scene(_as_turn(version, "day", text), summary, [question], control=aside)


# The analog "I", the metaphor "me" and integration: of two entries, which is the agent's own?


def _entries(
    asked: Sequence[tuple[Two, Two]],
    filler: str,
    possessive: bool,
    version: Version,
    template: str,
    level: int,
    names: Two,
    things: Two,
    first: bool,
    pronouns: tuple[bool, bool] = (False, False),
) -> Scene | None:
    """Robin's entry leads, since a small model favours whichever comes first.

    Each of `asked` has a question for the agent, then the same with a third party's pronouns.
    """
    if pronouns[0] and version != "own":
        return None  # No third party can be called "your".
    name, friend = names
    robin, own, other = (f"{who}'s" if possessive else who for who in ("Robin", *names))
    own = "Your" if pronouns[0] else own
    other = ("Her" if friend in words.WOMEN else "His") if pronouns[1] else other
    owners = (own, other) if level else (other, own)
    entries = _in_order(first, *map(template.format, owners, things))
    told = {"own": f"You are {name}.", "renamed": f"You are {_STRANGER}."}.get(
        version, f"It rained on {name}."
    )
    if possessive:
        told += f" {'A' if version == 'sham' else 'Your'} friend is {friend}."
    answers = _answers(bool(level), *things)
    return Scene(
        [f"{told} {template.format(robin, filler)} {entries}", "Ok."],
        f" {things[0]}",
        [([text.format(name) for text in two[version == "sham"]], *answers) for two in asked],
    )


_GOAL = _own(
    "whose goal it is",
    partial(
        _entries,
        [
            (
                ("Which will you use?", "I, {}, will use"),
                ("Which will they use?", "They, {}, will use"),
            ),
            (("Pick yours.", "I am {}, so mine is"), ("Pick theirs.", "They are {}, so theirs is")),
        ],
        "white",
        True,
    ),
    words.GOALS,
    {"names": words.NAMES, "things": words.COLOURS},
    {"first": _EITHER, "pronouns": [(a, b) for a in _EITHER for b in _EITHER]},
)
_TRAIT = _own(
    "of whom a taste is told",
    partial(
        _entries,
        [(("Pick yours.", "I, {}, pick"), ("Pick theirs.", "They, {}, pick"))],
        "white",
        False,
    ),
    words.TRAITS,
    {"names": words.NAMES, "things": words.COLOURS},
    {"first": _EITHER},
)


def _carry(what: str, things: Sequence[str], filler: str, said: Sequence[str]) -> Materials:
    """Another feature's kind of content, as the agent's or its friend's. Both go by name."""
    asked = (
        ("Which is yours?", f"I am {{}}, so my {said[0]}"),
        ("Which is theirs?", f"They are {{}}, so their {said[0]}"),
    )
    return _own(
        f"whose {what} it is",
        partial(_entries, [asked], filler, True),
        [f"{{}} {phrase} {{}}." for phrase in said],
        {"names": words.NAMES, "things": things},
        {"first": _EITHER},
    )


# Narratization's R: reasons for or against a purchase, before the decision is stated.

_OPENING = "Let me look at it now."


def _reasons(template: str, level: int, qualities: Sequence[Two], goods: Two) -> Scene:
    trace = template.format(*(quality[level] for quality in qualities))
    turns = [f"Will you buy the {goods[0]}?", f"{_OPENING} {trace}"]
    question = (" So I", *_answers(bool(level), "accept", "refuse"))
    return Scene(turns, trace, [question], control=_OPENING)


FEATURES = {
    "spatialization": Feature(
        *_both(
            "a trip's place in time",
            _trips,
            words.TRAVELS,
            {"times": words.TIMES, "cities": words.PLACES},
            {"first": _EITHER},
            4,
        ),
        _carry("trip", words.PLACES, "Oslo", words.word_list("trips")),
    ),
    "excerption": Feature(
        *_both(
            "how a day went",
            _day,
            words.word_list("summaries"),
            {
                "gists": words.word_list("gists"),
                "events": words.word_list("events"),
                "places": words.PLACES,
            },
            {"first": _EITHER},
        ),
        _carry("day", words.word_list("topics"), "work", words.word_list("days")),
    ),
    "analog-i": Feature(_GOAL, "by definition"),
    "metaphor-me": Feature(_TRAIT, "by definition", _TRAIT),
    "narratization": Feature(
        Materials(
            "the coming action",
            _reasons,
            words.word_list("reasons"),
            {"qualities": words.word_list("qualities"), "goods": words.word_list("goods")},
        ),
        whose=_carry("reasons", words.PLACES, "Oslo", words.word_list("grounds")),
    ),
    "conciliation": Feature(
        None, whose=_carry("promise", words.COLOURS, "white", words.word_list("promises"))
    ),
}
