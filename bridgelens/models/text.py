"""Text to ids, and places in text back to tokens."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..errors import BridgelensError

_UNFINISHED = "\ufffd"
"""How the first bytes of a character decode."""


@dataclass(frozen=True)
class Spelling:
    """The text of some tokens."""

    text: str
    begun: list[int]
    """For each token, how many characters have begun by its end."""
    finished: list[int]

    def tokens(self, start: int, stop: int) -> range:
        """The tokens that overlap these characters."""
        return range(bisect_right(self.begun, start), bisect_left(self.finished, stop) + 1)


class Text:
    def __init__(self, tokenizer: Any, model_name: str) -> None:
        self._tokenizer = tokenizer
        self.model_name = model_name
        self._alone: dict[int, str] = {}

    @property
    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise BridgelensError(
                f"{self.model_name} was loaded without a tokenizer, so it works on token ids only. "
                "Pass tokenizer= to bl.load."
            )
        return self._tokenizer

    @cached_property
    def special(self) -> re.Pattern[str]:
        """Matches the spelling of any special token."""
        added = self.tokenizer.added_tokens_decoder.values()
        spellings = {*self.tokenizer.all_special_tokens, *(t.content for t in added if t.special)}
        ordered = sorted(spellings, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, ordered)) or '(?!)'})")

    def ids(self, text: str, special: bool = False, **options: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BridgelensError(
                f"The text is not valid Unicode at character {error.start}. "
                "Read it again with the right encoding."
            ) from None
        return self.tokenizer.encode(text, add_special_tokens=special, verbose=False, **options)

    def started(self, ids: list[int]) -> list[int]:
        """An agent's first ids, after the special tokens that the tokenizer starts texts with.

        They get no second BOS, and none of the tokens that would end a text.
        """
        return ids if ids[: len(self._prefix)] == self._prefix else self._prefix + ids

    def continuation_ids(self, text: str, **options: bool) -> list[int]:
        """Later text. Some tokenizers would put a space before it, unless something precedes it."""
        for anchor, start in self._anchors.items():
            ids = self.ids(anchor + text, **options)
            if ids[: len(start)] == start:
                return ids[len(start) :]
        return self.ids(text, **options)

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text that `ids` add to other text, with any space that they begin with.

        After a special token, such as a reply's header, they begin a text of their own.
        """
        if after and self.special.fullmatch(self._fragment(after[-1:]).strip()):
            return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)
        spelling = self.spell([*after, *ids])
        return spelling.text[spelling.finished[len(after) - 1] if after else 0 :]

    def spell(self, ids: Sequence[int]) -> Spelling:
        """It works from the ids alone, since generated ids need not be how their text tokenises."""
        parts: list[str] = []
        begun: list[int] = []
        finished: list[int] = []
        prefixes: list[str] = []
        for place, token in enumerate(ids, 1):
            if token not in self._alone:
                self._alone[token] = self._fragment([token])
            # Tokens that end inside a character are decoded together with the next.
            waiting = ids[len(begun) : place]
            whole = self._fragment(waiting) if prefixes else self._alone[token]
            prefixes.append(whole)
            if whole.endswith(_UNFINISHED) and place < len(ids):
                continue
            done = finished[-1] if finished else 0
            for prefix in prefixes:
                is_whole = whole.startswith(prefix)
                complete = len(prefix if is_whole else prefix.rstrip(_UNFINISHED))
                finished.append(done + complete)
                begun.append(done + min(complete + (not is_whole), len(whole)))
            parts.append(whole)
            prefixes = []
        return Spelling("".join(parts), begun, finished)

    def find(self, ids: Sequence[int], text: str, within: str | None = None) -> list[int]:
        """The tokens that overlap a match of `text`, inside a match of `within` if it is given.

        A match takes in all of a special token, or none of it.
        """
        spelling = self.spell(ids)
        ends = zip(ids, [0, *spelling.finished], spelling.finished, strict=False)
        inside = {at for token, a, b in ends if token in self.markup for at in range(a + 1, b)}

        def matches(wanted: str, start: int, stop: int) -> list[tuple[int, int]]:
            found = re.compile(f"(?={re.escape(wanted)})").finditer(spelling.text, start, stop)
            spans = ((match.start(), match.start() + len(wanted)) for match in found)
            return [span for span in spans if inside.isdisjoint(span)]

        whole = (0, len(spelling.text))
        regions = matches(within, *whole) if within else [whole]
        spans = (span for region in regions for span in matches(text, *region))
        return sorted({token for span in spans for token in spelling.tokens(*span)})

    @cached_property
    def markup(self) -> set[int]:
        """The special tokens, and added ones such as <think>."""
        added = self.tokenizer.added_tokens_decoder.items()
        tags = {i for i, t in added if t.special or re.fullmatch(r"<.+>|\[.+\]", t.content)}
        return tags | {*self.tokenizer.all_special_ids}

    @cached_property
    def _prefix(self) -> list[int]:
        plain, framed = self.ids("a"), self.ids("a", special=True)
        starts = (at for at in range(len(framed)) if framed[at : at + len(plain)] == plain)
        return framed[: next(starts, 0)]

    @cached_property
    def _anchors(self) -> dict[str, list[int]]:
        """Texts to put in front, one of which will not merge with what follows."""
        if self.ids("\na") == self.ids("\n") + self.ids("a"):
            return {}
        return {anchor: self.ids(anchor) for anchor in ("\n", ".", "0", "a")}

    @cached_property
    def _lead(self) -> tuple[list[int], int]:
        """Ids to decode others after, and the length of their text."""
        ids = self.ids("a")
        return ids, len(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _fragment(self, ids: Sequence[int]) -> str:
        lead, length = self._lead
        return self.tokenizer.decode([*lead, *ids], clean_up_tokenization_spaces=False)[length:]
