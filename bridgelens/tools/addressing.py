"""A link to several partners that opens according to whom the receiver is speaking of."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from ..edges import Addressed
from ..errors import BridgelensError
from ..graph import Graph
from ..specs.frozen import as_list

_SELF = ("I", "me", "my", "mine", "myself", "you", "your", "yours", "yourself")
_PRONOUNS = ("he", "him", "his", "she", "her", "hers")


def addressed(
    target: str,
    partners: Mapping[str, str | Sequence[str]],
    *,
    weight: float = 4.0,
    self_words: Sequence[str] = _SELF,
    pronouns: Sequence[str] = _PRONOUNS,
    transform: Any = None,
) -> Graph:
    """Returns a graph in which an agent reads its partners' KV caches, and keeps them apart.

    Each of the target's tokens is routed by the latest mention in its turn. After a partner's name
    it reads that partner, in preference to its own earlier turns. After a word such as "my" or
    "you" it reads no partner. With no mention, it reads mainly those of the partners' tokens that
    are unlike all of its own, and in which they do not speak of themselves.

    Args:
        target: The agent that reads.
        partners: By agent, the name that the target's text has for it, or a name for each row.
        weight: The weight of a partner's KV cache after its name.
        self_words: The words that mention the target itself, in any letter case.
        pronouns: The words that mention the partner who was last named in the turn.
        transform: As for `Splice`, such as a `bl.Translator`. It may also be a dictionary with one
            for some of the partners.

    Example:
        >>> ctx = bl.Context(model)
        >>> ctx.feed({"A": "My code word is tower.", "B": "My code word is lemon."})
        >>> linked, words = ctx.fork(bl.addressed("A", {"B": "Robin"})), [" tower", " lemon"]
        >>> asked = " My code word is", " Robin's code word is"
        >>> [int(linked.score("A", prompt, words).argmax()) for prompt in asked]
        [0, 1]
    """
    if not (isinstance(partners, Mapping) and partners):
        raise BridgelensError("partners must give each agent's name, as in {'B': 'Paul'}.")
    if any(agent == target for agent in partners):
        raise BridgelensError(
            f"{target!r} is the agent that reads, so it cannot be one of its own partners. List "
            "only the other agents. To give it a name of its own, add that name to self_words."
        )
    if not (isinstance(weight, Real) and 0 < weight < math.inf):
        raise BridgelensError(f"weight is {weight!r}. Give a number above 0.")
    names = tuple(_words(f"The name of {agent!r}", given) for agent, given in partners.items())
    rows = max(map(len, names))
    if any(len(some) not in (1, rows) for some in names) or not all(names):
        raise BridgelensError("Give each partner one name, or one for each row.")
    own, later = _words("self_words", self_words), _words("pronouns", pronouns)
    for row in zip(*(some * (rows // len(some)) for some in names), strict=True):
        if len({*row}) < len(row) or {name.lower() for name in row} & {x.lower() for x in own}:
            raise BridgelensError(
                f"The names {row} must differ from each other and from self_words."
            )
    transforms = transform if isinstance(transform, Mapping) else dict.fromkeys(partners, transform)
    if unknown := transforms.keys() - partners.keys():
        raise BridgelensError(f"transform has an entry for {unknown.pop()!r}, which is no partner.")
    words: dict[str, Any] = {"names": names, "self_words": own, "pronouns": later}
    return Graph(
        *(
            Addressed(
                agent, target, weight=weight, transform=transforms.get(agent), seat=n, **words
            )
            for n, agent in enumerate(partners)
        )
    )


def _words(what: str, given: Any) -> tuple[str, ...]:
    words = [given] if isinstance(given, str) else as_list(given)
    if not (isinstance(words, list) and all(isinstance(x, str) and x.strip() for x in words)):
        raise BridgelensError(f"{what} must be a word or a list of words, not {given!r:.80}.")
    return tuple(word.strip() for word in words)
