"""Text to ids, and places in text back to tokens."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ..errors import BridgelensError


class Text:
    def __init__(self, tokenizer: Any, model_name: str) -> None:
        self._tokenizer = tokenizer
        self.model_name = model_name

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

    def opening(self, text: str) -> list[int]:
        """An agent's first text, with the default special tokens but never a doubled BOS."""
        ids = self.ids(text, special=True)
        bos = self.tokenizer.bos_token_id
        return ids[1:] if ids[:2] == [bos, bos] and self.ids(text)[:2] != ids[:2] else ids

    def continuing(self, text: str, **options: bool) -> list[int]:
        """Later text. SentencePiece would put a space before it, unless something precedes it."""
        if self._anchor:
            ids = self.ids("\n" + text, **options)
            if ids[: len(self._anchor)] == self._anchor:
                return ids[len(self._anchor) :]
        return self.ids(text, **options)

    @cached_property
    def _anchor(self) -> list[int]:
        newline = self.ids("\n")
        return [] if self.ids("\na") == newline + self.ids("a") else newline

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def find(self, ids: Sequence[int], text: str, within: str | None = None) -> list[int]:
        """The tokens that overlap a match of `text`, inside a match of `within` if it is given.

        It works from the ids alone, since generated ids need not be how their text would tokenise.
        """
        whole = self.decode(ids)
        regions = _matches(whole, within, 0, len(whole)) if within else [(0, len(whole))]

        def begun(token: int) -> int:
            return len(self.decode(ids[: token + 1]))

        def finished(token: int) -> int:
            # A token may end inside a character, which then decodes as a placeholder.
            prefix = self.decode(ids[: token + 1])
            return len(prefix if whole.startswith(prefix) else prefix.rstrip("\ufffd"))

        found: set[int] = set()
        for region in regions:
            for start, stop in _matches(whole, text, *region):
                first = bisect_left(range(len(ids)), start + 1, key=begun)
                last = bisect_left(range(len(ids)), stop, key=finished)
                found.update(range(first, last + 1))
        return sorted(found)


def _matches(whole: str, text: str, start: int, stop: int) -> list[tuple[int, int]]:
    starts = re.compile(f"(?={re.escape(text)})").finditer(whole, start, stop)
    return [(match.start(), match.start() + len(text)) for match in starts]
