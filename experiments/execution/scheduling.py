"""Handing a stage's items to a pool, until each has its rows exactly once."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

from bridgelens import BridgelensError
from bridgelens.designs import Artifact

from ..utils.console import warn
from .pool import Died, Pool
from .sizing import Sizer
from .worker import BatchResult

MOST_DEATHS = 3


def batches(
    pool: Pool,
    number: int,
    name: str,
    gaps: Iterable[range],
    sizers: Sequence[Sizer],
    artifacts: Mapping[str, Artifact],
) -> Iterator[tuple[range, BatchResult]]:
    """Batches that cover the gaps of stage `number`, as they end."""
    waiting = deque(gaps)
    running: dict[int, range] = {}
    deaths: Counter[int] = Counter()
    while waiting or running:
        for worker in pool.idle():
            if waiting:
                gap, size = waiting.popleft(), sizers[worker].size
                running[worker] = gap[:size]
                if gap[size:]:
                    waiting.appendleft(gap[size:])
                pool.submit(worker, number, running[worker], artifacts)

        for worker, outcome in pool.wait().items():
            span = running.pop(worker)
            if isinstance(outcome, BatchResult):
                sizers[worker].record_batch(len(span), outcome.peak_bytes, outcome.seconds)
                yield span, outcome
                continue
            if isinstance(outcome, Died):
                deaths[span.start] += 1
                if len(span) == 1 and deaths[span.start] >= MOST_DEATHS:
                    raise BridgelensError(
                        f"Workers keep dying on item {span.start} of stage {name!r}. If memory is "
                        "short, lower --workers. Finished batches are kept. Ray says: "
                        f"{outcome.reason}"
                    )
                if deaths[span.start] > 1:  # the system may be killing them for their memory
                    for sizer in sizers:
                        sizer.halve(len(span))
            elif len(span) == 1:
                raise too_large(name)
            else:
                sizer = sizers[worker]
                sizer.halve(len(span))
                warn(f"Memory ran out on a batch of {len(span)}. Going on with {sizer.size}.")
            if waiting and waiting[0].start == span.stop:
                span = range(span.start, waiting.popleft().stop)
            waiting.appendleft(span)


def too_large(stage: str) -> BridgelensError:
    return BridgelensError(
        f"Memory ran out in stage {stage!r}, on a single item. Free some, or use fewer --workers "
        "or a larger device, and give the command again: finished batches are kept."
    )
