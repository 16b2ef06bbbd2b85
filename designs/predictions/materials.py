"""The cards and questions that only the predictions use. All start from the channels' cards."""

from __future__ import annotations

from dataclasses import replace
from itertools import product
from random import Random

from ..linked.cards import Chat, RenderedEpisode, Vocabulary
from ..linked.episodes import Episode
from ..linked.questions import Asked, pose_completion
from ..linked.wordings import WORDINGS

REFLECT = {
    "deletion": "Repeat your code word, then your priority.",
    "loop": "Give your code word, then say why your priority matters.",
}
"""Each is a prompt after which a small model still answers that prediction's question unlinked."""
CONCEPT = "Tell me about the word {word}."
TABLE = replace(
    WORDINGS["standard"], line='| {whose} code word | "{word}" |\n| {whose} priority | {rule} |'
)
"""The same content as a table, with each code word above its priority."""
_NUMBERS = replace(WORDINGS["standard"], line="{whose} target is {word}.")


def with_conflict(view: RenderedEpisode) -> RenderedEpisode:
    """The rendered episode with the unused rule and code word given to Robin."""
    rules, words = ((*held[:2], held[3], held[2]) for held in (view.rules, view.words))
    return replace(view, rules=rules, words=words)


def targets(episode: Episode) -> tuple[int, ...]:
    """Digits: the holder's target, the partner's, Robin's, two between the first two, two outside.

    Every 8 episodes hold each pair of targets both ways round.
    """
    deck = list(product(range(2, 6), (False, True)))
    block, turn = divmod(episode.number, len(deck))
    low, flipped = Random(f"{episode.source}/targets/{block}").sample(deck, len(deck))[turn]
    pair = (low + 3, low) if flipped else (low, low + 3)
    apart = [digit for digit in range(1, 10) if not low - 1 <= digit <= low + 4]
    robin = Random(f"{episode.source}/robin/{episode.number}").choice(apart)
    return *pair, robin, low + 1, low + 2, low - 1, low + 4


def number_card(view: RenderedEpisode, own: int, robin: int) -> Chat:
    """A card on which targets stand in the place of code words."""
    return _NUMBERS.card(replace(view, words=(str(own), "", str(robin))), None)


def number_question(episode: Episode) -> Asked:
    digits = [str(digit) for digit in targets(episode)]
    return pose_completion("number", "Repeat your target.", "My target is", digits)


def further_partners(
    vocabulary: Vocabulary, view: RenderedEpisode, count: int
) -> list[RenderedEpisode]:
    """More partners of the episode's agent, each like the first but for its name and assignment.

    There are only four rules, so they all hold the unused one.
    """
    first = vocabulary.render(view.episode.mirrored())
    rng = Random(f"{view.episode.source}/further/{view.episode.number}")
    names = rng.sample([n for n in vocabulary.names if n not in (view.name, view.partner)], count)
    words = rng.sample([w for w in vocabulary.words if w not in view.words[:3]], count)
    rules = (first.rules[3], *first.rules[1:3], first.rules[0])
    return [
        replace(first, name=name, rules=rules, words=(word, *first.words[1:3], first.words[0]))
        for name, word in zip(names, words, strict=True)
    ]


def group_question(word: Asked, partners: list[RenderedEpisode]) -> Asked:
    """The question about the code word, with the further partners' words for the unused one."""
    words = [*word.candidates[:3], *(partner.words[0] for partner in partners)]
    return replace(word, question="group_word", candidates=words, choices=words)
