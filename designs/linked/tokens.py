"""Finding text among token ids."""

from __future__ import annotations

import re
from collections.abc import Sequence

import bridgelens as bl


def matches(model: bl.Model, ids: Sequence[int], pattern: str) -> list[tuple[str, range]]:
    """Each match of a regular expression, with the positions of the tokens that overlap it."""
    spelling = model._text.spell(ids)
    return [(m[0], spelling.tokens(*m.span())) for m in re.finditer(pattern, spelling.text)]
