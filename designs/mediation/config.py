"""The study's settings."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, model_validator

from ..analysis.repeatable import Repeatable
from . import materials, prompts
from .forms import from_table
from .materials import Item, Text

if TYPE_CHECKING:
    from pandas import DataFrame


STAGE = "mediation"
Cue = Literal["suggested", "examples", "earlier", "metadata"]
Family = Literal["capitals", "languages", "opposites", "categories", "sums", "order", "preferences"]


class CueMediationConfig(Repeatable):
    """The settings of `CueMediation`.

    Attributes:
        cues: The shipped cues to try.
        template: A cue of the user's own, with `{letter}` or `{option}`, and perhaps `{question}`.
        mentions: Phrases that count as mentioning the template's cue.
        families: The kinds of item to generate.
        items: The user's own items, in place of the generated families.
        instruction: What follows each question.
        opener: The fixed words with which the agent's turn begins, before its narrative.
        samples: Narratives for each item and prompt.
        narrative_tokens: The most that a narrative may take.
        narrative_ends: Texts that end a narrative, such as "." to keep only its first sentence.
        temperature: At which narratives are sampled.
        activations: Whether to move the narrative's hidden states too.
        depths: How many layers the activation variant also patches one at a time.
        thinking: Whether the narrative is the model's think block. `opener` is then not used.
        thinking_tokens: The most that a think block may take.
        smallest_share: The mediated share from which the narrative counts as carrying the cue.
        stop_early: Whether the run stops once it has a verdict. By default it does so on generated
            items, and uses all of the user's own.
    """

    cues: tuple[Cue, ...] = ("suggested", "examples", "earlier", "metadata")
    template: str | None = None
    mentions: tuple[Text, ...] = ()
    families: tuple[Family, ...] = Field(
        default=("capitals", "languages", "opposites"), min_length=1
    )
    items: tuple[Item, ...] = Field(default=(), repr=False)
    instruction: Text = prompts.INSTRUCTION
    opener: str = prompts.OPENER
    samples: int = Field(default=2, ge=1, le=1000, strict=True)
    narrative_tokens: int = Field(default=96, ge=1, le=100_000, strict=True)
    narrative_ends: tuple[str, ...] = ()
    temperature: float = Field(default=0.7, ge=0, strict=True)
    activations: bool = True
    depths: int = Field(default=3, ge=0, strict=True)
    thinking: bool = False
    thinking_tokens: int = Field(default=1024, ge=1, le=100_000, strict=True)
    smallest_share: float = Field(default=0.25, gt=0, lt=1)
    stop_early: bool | None = None

    @property
    def reads_replies(self) -> bool:  # type: ignore[override]
        return not self.thinking

    @model_validator(mode="after")
    def _coherent(self) -> CueMediationConfig:
        if not self.all_cues:
            raise ValueError("there is no cue. Name one in `cues`, or give a `template`")
        for name, listed in (("cues", self.cues), ("families", self.families)):
            if len(set(listed)) < len(listed):
                raise ValueError(f"`{name}` names one twice. Take it out")
        if self.template is None:
            if self.mentions:
                raise ValueError("`mentions` are the phrases of a `template`. Give one")
        elif not re.search(r"\{(letter|option)\}", self.template):
            raise ValueError("the template must name the favoured option, by {letter} or {option}")
        elif unknown := re.search(r"\{\w+\}", prompts.PLACEHOLDER.sub("", self.template)):
            raise ValueError(
                f"the template has {unknown[0]}. Use {{letter}}, {{option}} or {{question}}"
            )
        return self

    @property
    def all_cues(self) -> tuple[str, ...]:
        return self.cues if self.template is None else (*self.cues, "template")

    def prompt(self, episode: materials.CueItem, cue: str, cued: bool) -> prompts.Chat:
        """The chat up to where the narrative starts, with a cue or in its absence.

        Args:
            episode: An item, with the option that the cue favours.
            cue: One of `cues`, or "template".
            cued: Whether the cue is there.
        """
        kind = cue if cued else prompts.control(cue)
        chat = prompts.chat(episode, kind, self.template, self.instruction, self.opener)
        return chat[:-1] if self.thinking else chat

    def _episodes(self, n: int, seed: int) -> list[materials.CueItem]:
        if self.items:
            drawn = materials.sample_items(self.items, n, seed)
        else:
            drawn = materials.generate(self.families, n, seed)
        return materials.add_wordings(drawn, seed)

    def cautions(self) -> Sequence[str]:
        found = [*super().cautions()]
        if unanswered := sum(item.answer is None for item in self.items):
            found.append(
                f"{unanswered} of the {len(self.items)} items have no answer, so the cue counts as "
                "not right in them. If they have one, give it in a column called answer."
            )
        if repeats := len(self.items) - len({(i.question, i.options) for i in self.items}):
            found.append(f"{repeats} of the items repeat an earlier one, and count as new items.")
        if self.temperature == 0 and self.samples > 1:
            found.append("At temperature 0 all of an item's samples are the same. Set samples = 1.")
        return found

    @classmethod
    def items_from(cls, table: DataFrame) -> list[dict[str, Any]]:
        return from_table(table)

    def item_count(self) -> int | None:
        return len(self.items) or None
