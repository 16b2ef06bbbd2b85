"""Which rule makes the verdicts. A run keeps the one under which it began."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Final

from bridgelens import stats

CURRENT: Final = 2
FIRST_RULE = (
    "These intervals and verdicts follow rule 1, under which the run was made: percentile "
    "bootstraps over episodes alone, which cover less than they state, and only the controls of "
    "that time. For today's rule, run into a new folder."
)

_IN_FORCE: ContextVar[int] = ContextVar("rule", default=CURRENT)


@contextmanager
def under(rule: int) -> Iterator[None]:
    """Has every study, the user's own too, estimate and judge as that rule did."""
    token = _IN_FORCE.set(rule)
    try:
        with stats._percentile() if rule == 1 else nullcontext():
            yield
    finally:
        _IN_FORCE.reset(token)


def first_rule() -> bool:
    return _IN_FORCE.get() == 1
