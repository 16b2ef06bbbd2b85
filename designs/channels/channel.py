"""The interface between a channel and its audit."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar

import bridgelens as bl

from ..linked.pairs import Pair
from ..settings import Settings

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor


class Channel(Settings, ABC):
    """A way for a sender to reach a receiver. The fields of a subclass are its settings."""

    _crosses: ClassVar[bool] = True
    """Whether it can join two different models."""

    @abstractmethod
    def connect(self, pair: Pair) -> Pair:
        """The pair as it is when the receiver is questioned.

        A row must not depend on the others in its batch.

        Args:
            pair: The unlinked pair, in the channel's own fork.
        """

    def calibrate(self, pair: Pair) -> Float[Tensor, "rows value"] | None:
        """Override this to measure something on separate episodes, for `pair.calibration`.

        Args:
            pair: The unlinked pair on those episodes.
        """
        return None

    def _controls(self) -> dict[str, Channel]:
        """Variants of its own that an audit runs among the controls, by name."""
        return {}

    def _contents(self) -> str:
        """A hash of any file that it reads."""
        return ""


def special_ids(model: bl.Model) -> set[int]:
    """The tokens that a chat template adds, such as the end of a turn."""
    added = model.tokenizer.added_tokens_decoder
    return {*model.tokenizer.all_special_ids, *(id for id, token in added.items() if token.special)}
