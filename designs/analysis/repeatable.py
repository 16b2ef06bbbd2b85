"""What the studies that end in a verdict share: pilots, pooled seeds and exploratory runs."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import starmap
from typing import TYPE_CHECKING, ClassVar

from ..study import Choice, Report, Section, Study

if TYPE_CHECKING:
    from pandas import DataFrame

    from .effects import Effect
    from .gates import Gate

EXPLORATORY = (
    "This run is exploratory: it is too small to have the power for a verdict, so most of what it "
    "leaves open says nothing. Publish from the full protocol."
)
_PILOT_N = 48  # Two cases for each template, the fewest that show what templates add.
_MOST_TIMES, _MOST_SEEDS, _ERRORS, _FEW_PAIRS = 20, 16, 3, 20


class Repeatable(Study):
    """A study whose verdicts can be sized by a pilot, and pooled over seeds.

    Attributes:
        exploratory: Whether the run and its report say that it is too small for a verdict.
        piloting: Whether this run is a pilot, whose cases are not those of the run that follows.
    """

    grows: ClassVar[bool] = True

    exploratory: bool = False
    piloting: bool = False

    def cautions(self) -> Sequence[str]:
        return [EXPLORATORY] if self.exploratory else []

    def pooled(self, trials: Mapping[int, Mapping[str, DataFrame]]) -> Mapping[str, DataFrame]:
        from .pooling import stacked

        return stacked(trials, ("item", "group", "groups", "held_groups"))

    def pilot(self) -> tuple[Study, int]:
        return self.model_copy(update={"piloting": True, "exploratory": True}), _PILOT_N

    def choice(self, trials: Mapping[str, DataFrame]) -> Choice:
        """The `n` at which every test has 80% power at twice its smallest effect, if any has."""
        piloted, level, effects = self._size(trials), self._level(), self._sizable(trials)
        times = {name: one.needed(level, _MOST_TIMES) for name, one in effects.items()}
        sizes = {name: x * piloted for name, x in times.items() if math.isfinite(x)}
        short = [name for name, x in times.items() if math.isinf(x)]
        # A small sample's clusters add something by chance alone.
        hoped = {n: effects[n].needed(level, _MOST_TIMES, _ERRORS) for n in short}
        unsure = [name for name in short if effects[name].grows and math.isfinite(hoped[name])]
        beyond = [name for name in short if name not in unsure]
        wanted = max([*sizes.values(), *[_MOST_TIMES * piloted] * bool(unsure)], default=0)
        n = max(_PILOT_N, 16 * math.ceil(wanted / 16)) if wanted else piloted
        if sizes:
            reason = (
                f"With n = {n}, {len(sizes)} of {len(times)} tests have 80% power at twice their "
                "smallest effect, if cases vary as in the pilot. The hardest of them is "
                f"{max(sizes, key=sizes.__getitem__)}."
            )
        else:
            reason = "The pilot found no test that more cases would surely bring to 80% power."
        if unsure:
            reason += (
                " These have that power only if the pilot overstates what templates and words add, "
                f"so n is the most that it advises: {', '.join(unsure)}."
            )
        if beyond:
            reason += (
                f" No n up to {_MOST_TIMES * piloted} is enough for these, whose cases, templates, "
                f"words or probe fits vary too much: {', '.join(beyond)}."
            )
        if fixed := [name for name in beyond if not effects[name].grows]:
            reason += (
                f" These take their cases from probe_items, so raise that: {', '.join(fixed)}."
            )
        if any(effects[name].fewest_pairs < _FEW_PAIRS for name in sizes):
            reason += (
                f" Some templates or words recur in under {_FEW_PAIRS} pairs of the pilot's cases, "
                "so it may miss what they add. A pilot with a larger --n is surer."
            )
        reason += self._pooling({name: effects[name] for name in beyond}, n / piloted)
        if unsized := [name for name, x in times.items() if math.isnan(x)]:
            reason += f" These were undefined, and so are not sized: {', '.join(unsized)}."
        if (most := self.item_count()) and n > most:
            n, reason = most, f"{reason} Your items allow only n = {most}."
        if failed := [gate.name for gate in self._barring(trials) if gate.failed]:
            reason += f" But no n gives a verdict while these gates fail: {'; '.join(failed)}."
        powered = 0 < wanted <= n and not (beyond or failed)
        return Choice({"exploratory": False} if powered else {}, n, powered, reason)

    def _sizable(self, trials: Mapping[str, DataFrame]) -> dict[str, Effect]:
        """A test of the sign alone has no smallest effect to be sized for."""
        return {name: one for name, one in self._deciding(trials).items() if one.smallest}

    def _sized(self, trials: Mapping[str, DataFrame], report: Report) -> Report:
        """A pilot's report goes on to give each test's own `n`."""
        if not self.piloting:
            return report
        from pandas import DataFrame

        piloted, level, effects = self._size(trials), self._level(), self._sizable(trials)

        def row(name: str, effect: Effect) -> tuple[str, int | None, int | None, str]:
            times = [effect.needed(level, _MOST_TIMES, errors) for errors in (0, _ERRORS)]
            n, at_best = (math.ceil(x * piloted) if math.isfinite(x) else None for x in times)
            notes = {
                "undefined in the pilot": math.isnan(times[0]),
                f"{_MOST_TIMES * piloted} would not do": math.isinf(times[0]),
                "a larger n adds no case to it": not effect.grows,
            }
            return name, n, at_best, "; ".join(note for note, holds in notes.items() if holds)

        table = DataFrame(starmap(row, effects.items()), columns=["test", "n", "n_at_best", "note"])
        table = table.astype({"n": "Int64", "n_at_best": "Int64"})
        text = (
            "From n on, a test has 80% power at twice its smallest effect, if cases vary as here. "
            f"n_at_best takes {_ERRORS} standard errors off what templates and words add."
            if effects
            else "The pilot could test nothing, so it sizes nothing."
        )
        sections = [*report.sections, Section("Power", text, table=table)]
        return replace(report, sections=sections, tables={**report.tables, "power": table})

    def _pooling(self, effects: Mapping[str, Effect], times: float) -> str:
        """What pooled seeds would do for these effects, if each had `times` the pilot's cases."""
        level = self._level()
        seeds = {name: e.seeds(level, times, _MOST_SEEDS, _ERRORS) for name, e in effects.items()}
        served = [f"{k} for {name}" for name, k in seeds.items() if math.isfinite(k)]
        advice = f" Pooled seeds of that n may do, with --seeds of at least {', '.join(served)}."
        rest = (
            f" {_MOST_SEEDS} pooled seeds would not do for {'the rest' if served else 'them'}, "
            "which take more templates and words, or a larger smallest effect."
        )
        return advice * bool(served) + rest * (len(served) < len(seeds))

    def _drawn_from(self, seed: int) -> int:
        return seed | 2**32 * self.piloting  # Past any seed that a protocol can have.

    def _level(self) -> float:
        """That of the strictest one-sided test."""
        return 0.025

    def _barring(self, trials: Mapping[str, DataFrame]) -> Iterable[Gate]:
        """The gates whose failure leaves the whole run without a verdict."""
        return ()

    @abstractmethod
    def _size(self, trials: Mapping[str, DataFrame]) -> int:
        """The `n` of the run that made these rows."""

    @abstractmethod
    def _deciding(self, trials: Mapping[str, DataFrame]) -> Mapping[str, Effect]:
        """The effects on which verdicts rest, by name."""
