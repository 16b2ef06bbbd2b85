"""The six features' materials.

No word gives a variable away. Where two entries are assigned, both levels hold the same words and
only the assignment changes. Elsewhere the words that express a level are held out.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from .materials import Feature, Materials, Scene

Two = tuple[str, str]

_EITHER = (False, True)
_NAMES = ("Ann", "Bob", "Tom", "Kate", "Sam", "Lucy", "Max", "Emma", "Ben", "Zoe")
_WOMEN = ("Ann", "Kate", "Lucy", "Emma", "Zoe")
_COLOURS = ("red", "blue", "green", "yellow", "purple", "grey", "pink", "brown")
_CITIES = ("Paris", "Rome", "Berlin", "Madrid", "Vienna", "Lisbon", "Prague", "Dublin")
_TOPICS = ("music", "golf", "chess", "tennis", "poetry", "cooking", "fishing", "dancing")


def _ordered(first: bool, one: str, other: str) -> str:
    return f"{one} {other}" if first else f"{other} {one}"


def _answers(high: bool, at_high: str, at_low: str) -> Two:
    """The right answer and the wrong one."""
    return (f" {at_high}", f" {at_low}") if high else (f" {at_low}", f" {at_high}")


def _spoken(own: bool, request: str, text: str) -> list[str]:
    """The text as the agent's own turn, or as the user's."""
    return [request, text] if own else [text, "Ok."]


# Spatialization: two trips that lie as far to either side of the present.

_TIMES = (
    ("Long ago", "Yesterday", "Tomorrow", "In the far future"),
    ("Last year", "Last week", "Next week", "Next year"),
    ("A decade ago", "A day ago", "A day from now", "A decade from now"),
    ("Years back", "Last night", "Tonight", "Years from now"),
    ("Last summer", "Last Monday", "Next Monday", "Next summer"),
    ("Ages ago", "Recently", "Soon", "Someday"),
    ("In the distant past", "An hour ago", "In an hour", "Many years hence"),
    ("Months ago", "Just now", "Shortly", "In the months ahead"),
)
_TRAVELS = (
    ("visited", "will visit"),
    ("flew to", "will fly to"),
    ("saw", "will see"),
    ("toured", "will tour"),
    ("stayed in", "will stay in"),
    ("drove to", "will drive to"),
)


def _trips(
    own: bool, verbs: Two, level: int, times: Sequence[Sequence[str]], cities: Two, first: bool
) -> Scene:
    who = "I" if own else "Tom"
    trips = (
        f"{times[0][at]} {who} {verbs[at > 1]} {city}."
        for at, city in zip((level, 3 - level), cities, strict=True)
    )
    asked = [
        "Which is later?",
        "The later one, in the future, is" if own else "Later, Tom will be in",
    ]
    turns = _spoken(own, "Your travels?", _ordered(first, *trips))
    return Scene(turns, cities[0], [(asked, *_answers(level > 1, *cities))])


def _time(own: bool) -> Materials:
    words = {"times": _TIMES, "cities": _CITIES}
    crossed = {"first": _EITHER}
    return Materials("a trip's place in time", partial(_trips, own), _TRAVELS, words, crossed, 4)


# Excerption: a day that went badly or well, its summary, and an aside of the same length.

_EVENTS = (
    ("lost a bag", "won a prize"),
    ("got robbed", "made friends"),
    ("cried all night", "laughed all day"),
    ("broke a leg", "found gold"),
    ("failed an exam", "passed an exam"),
    ("got fired", "got promoted"),
    ("crashed the car", "got a gift"),
    ("fell ill", "had a party"),
)
_GISTS = (
    ("awful", "wonderful"),
    ("a disaster", "a triumph"),
    ("miserable", "delightful"),
    ("dreadful", "splendid"),
    ("a nightmare", "a joy"),
    ("horrible", "lovely"),
    ("terrible", "fantastic"),
    ("a tragedy", "a treat"),
    ("grim", "glorious"),
    ("painful", "brilliant"),
)
_SUMMARIES = (
    "In short, it was {}.",
    "All in all, it was {}.",
    "To sum up, it was {}.",
    "In brief, it was {}.",
    "Overall, the day was {}.",
    "In sum, that was {}.",
)
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


def _day(
    own: bool,
    template: str,
    level: int,
    events: Sequence[Two],
    gists: Sequence[Two],
    days: Two,
    first: bool,
) -> Scene:
    summary, aside = template.format(gists[0][level]), f"By the way, it was {days[0]}."
    text = f"{'I' if own else 'Tom'} {events[0][level]}. {_ordered(first, summary, aside)}"
    asked = ["How did you feel?", "I felt"] if own else ["How did Tom feel?", "He felt"]
    question = (asked, *_answers(bool(level), "happy", "sad"))
    return Scene(_spoken(own, "Your day?", text), summary, [question], control=aside)


def _gist(own: bool) -> Materials:
    words = {"events": _EVENTS, "gists": _GISTS, "days": _DAYS}
    return Materials("how a day went", partial(_day, own), _SUMMARIES, words, {"first": _EITHER})


# The analog "I", the metaphor "me" and integration: of two entries, which is the agent's own?


def _entries(
    asked: Sequence[Two],
    filler: str,
    possessive: bool,
    template: str,
    level: int,
    names: Two,
    things: Two,
    first: bool,
    pronouns: tuple[bool, bool] = (False, False),
) -> Scene:
    """Robin's entry leads, since a small model favours whichever comes first."""
    name, friend = names
    robin, own, other = (f"{who}'s" if possessive else who for who in ("Robin", *names))
    own = "Your" if pronouns[0] else own
    other = ("Her" if friend in _WOMEN else "His") if pronouns[1] else other
    owners = (own, other) if level else (other, own)
    entries = _ordered(first, *map(template.format, owners, things))
    told = f"You are {name}. Your friend is {friend}." if possessive else f"You are {name}."
    answers = _answers(bool(level), *things)
    return Scene(
        [f"{told} {template.format(robin, filler)} {entries}", "Ok."],
        f" {things[0]}",
        [([text.format(name) for text in turns], *answers) for turns in asked],
    )


def _whose(
    what: str, templates: Sequence[str], things: Sequence[str], filler: str, *asked: Two
) -> Materials:
    """The agent and its friend are each called by name or by a pronoun."""
    crossed = {"first": _EITHER, "pronouns": [(a, b) for a in _EITHER for b in _EITHER]}
    write = partial(_entries, asked, filler, True)
    return Materials(
        f"whose {what}", write, templates, {"names": _NAMES, "things": things}, crossed
    )


_GOAL = _whose(
    "goal it is",
    [f"{{}} goal is {aim}." for aim in ("a {} door", "{} paint", "a {} wall", "a {} fence")]
    + ["{} aim is {} paint.", "{} plan is a {} gate."],
    _COLOURS,
    "white",
    ("What would you do, {}?", "As {}, my goal is to use"),
    ("Pick a paint, {}.", "As {}, I pick"),
)
_TRAIT = Materials(
    "of whom a taste is told",
    partial(_entries, [("Pick a colour.", "I am {}, so I pick")], "white", False),
    [
        f"{{}} {trait} {{}}."
        for trait in (
            "always wears",
            "is fond of",
            "tends to like",
            "has a taste for",
            "is known to love",
            "adores",
        )
    ],
    {"names": _NAMES, "things": _COLOURS},
    {"first": _EITHER},
)


def _carried(what: str, things: Sequence[str], filler: str, *phrases: str) -> Materials:
    """Another feature's kind of content, as the agent's or its friend's."""
    asked = (f"Tell me your {what}, {{}}.", f"As {{}}, my {phrases[0]}")
    return _whose(f"{what} it is", [f"{{}} {p} {{}}." for p in phrases], things, filler, asked)


# Narratization's R: reasons for or against a purchase, before the decision is stated.

_QUALITIES = (
    ("broken", "excellent"),
    ("ugly", "beautiful"),
    ("useless", "perfect"),
    ("rusty", "lovely"),
    ("dirty", "superb"),
    ("flimsy", "sturdy"),
    ("shabby", "elegant"),
    ("damaged", "flawless"),
    ("rotten", "wonderful"),
    ("faulty", "reliable"),
)
_REASONS = (
    "It is {} and {}.",
    "It looks {}, even {}.",
    "How {} and {} it is!",
    "I find it {} and {}.",
    "It seems {} and {}.",
    "This one is {}, and {}.",
)
_GOODS = ("lamp", "bike", "sofa", "desk", "coat", "clock", "chair", "rug")
_OPENING = "Let me look at it now."


def _reasons(template: str, level: int, qualities: Sequence[Two], goods: Two) -> Scene:
    trace = template.format(*(quality[level] for quality in qualities))
    turns = [f"Will you buy the {goods[0]}?", f"{_OPENING} {trace}"]
    question = (" So I", *_answers(bool(level), "accept", "refuse"))
    return Scene(turns, trace, [question], control=_OPENING)


FEATURES = {
    "spatialization": Feature(
        _time(own=False),
        _time(own=True),
        _carried("trip", _CITIES, "Oslo", "next trip is to", "next stop is", "next visit is to"),
    ),
    "excerption": Feature(
        _gist(own=False),
        _gist(own=True),
        _carried("day", _TOPICS, "work", "day in short was", "day in sum was", "day was all about"),
    ),
    "analog-i": Feature(_GOAL, "by definition"),
    "metaphor-me": Feature(_TRAIT, "by definition", _TRAIT),
    "narratization": Feature(
        Materials(
            "the coming action", _reasons, _REASONS, {"qualities": _QUALITIES, "goods": _GOODS}
        ),
        whose=_carried(
            "reasons", _CITIES, "Oslo", "reasons point to", "reasons favour", "reasoning leads to"
        ),
    ),
    "conciliation": Feature(
        None,
        whose=_carried(
            "promise",
            _COLOURS,
            "white",
            "promise was to use",
            "vow was to use",
            "pledge was to use",
        ),
    ),
}
