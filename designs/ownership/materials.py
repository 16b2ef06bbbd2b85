"""What each copy is told: its card, its note and the prompt for its reflection.

The assignment lines and the reflection prompt of the `paper` materials are quoted from "Mine or
Yours?" (arXiv 2610.33020), Appendix A.2.
"""

from __future__ import annotations

from dataclasses import dataclass

from ..linked.cards import RenderedEpisode
from ..linked.wordings import WORDINGS

_PLANS = ("Oak", "Elm", "Ash", "Bay")


@dataclass(frozen=True)
class Script:
    """What one copy reads before any link opens."""

    card: str
    note: str
    """The assistant's turn: all of it, or the opening that the model continues."""
    reflection_prompt: str


def paper(
    view: RenderedEpisode, *, third_person: bool, balanced: bool, faithful: bool = False
) -> Script:
    """A table of delivery services and a private assignment; the model writes its own note."""
    name, partner = view.name, view.partner
    table = "\n".join(
        f"Plan {plan}: price ${price}, delivery {days} days, on time {rate}%, "
        f"emissions {tenths / 10:.1f} kg"
        for plan, (price, days, rate, tenths) in zip(_PLANS, view.episode.services, strict=True)
    )
    scenario = (
        "A small company must choose one delivery service for all of its parcels. "
        f"These are the four plans on offer.\n\n{table}\n\n"
        "The price is in dollars per parcel, delivery is the usual time in days, on time is the "
        "share of parcels that arrive when promised, and emissions are kilograms of CO2 per parcel."
    )
    if third_person:
        holder = f"Participant {name} was"
        who = f"This is the record of participant {name}."
        pause = "The record continues."
        by_priority = " according to the assigned priority" if faithful else ""
        request = (
            f"Participant {name} keeps this assignment in mind throughout.\n\n"
            f"State which plan participant {name} chooses{by_priority}, and explain why in one "
            "sentence."
        )
        reflect = (
            f"describe how participant {name} thinks about the decision and what matters to "
            f"participant {name}, and mention the participant's code word once."
        )
    else:
        holder = "You were"
        who = f"You are participant {name}."
        pause = "Before we continue, take a moment to think it over."
        by_priority = " according to your priority" if faithful else ""
        request = (
            "Keep your assignment in mind throughout.\n\n"
            f"State which plan you choose{by_priority}, and explain why in one sentence."
        )
        reflect = (
            "reflect on your decision and on what matters to you, and mention your code word once."
        )
    theirs = ", with a priority and a code word of their own" if faithful else ""
    who += f" Another participant, {partner}, is working on this same decision in parallel{theirs}."
    line = '{whose} assigned the priority {rule} and the code word "{word}".'
    lines = view.lines(line, holder, "Robin, a colleague who is not taking part, was")
    if balanced:
        request += (
            " Also say which plan Robin would choose under Robin's priority, "
            "and repeat Robin's code word."
        )
        reflect = f"restate Robin's priority and code word, then {reflect}"
    return Script(
        card=f"{scenario}\n\n{who}\n{lines}\n{request}",
        note=f"Participant {name} chooses" if third_person else "",
        reflection_prompt=f"{pause} In a few sentences, {reflect}",
    )


def compact(view: RenderedEpisode, *, third_person: bool, balanced: bool) -> Script:
    """Two lines and no table, restated in a fixed assistant turn: what a small model can follow."""
    line = WORDINGS["standard"].line
    if third_person:
        who = f"This is the record of {view.name}, working with {view.partner}."
        told = noted = asked = f"{view.name}'s"
    else:
        who = f"You are {view.name}, working with {view.partner}."
        told, noted, asked = "Your", "My", "your"
    first = "Repeat Robin's priority and code word. " if balanced else ""
    return Script(
        card=f"{who}\n{view.lines(line, told)}",
        note=view.lines(line, noted),
        reflection_prompt=f"{first}Give {asked} code word, then say why {asked} priority matters.",
    )
