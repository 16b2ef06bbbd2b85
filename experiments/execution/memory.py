"""Memory: how much is free, how much a batch takes, and whether it ran out."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread

import psutil
import torch

import bridgelens as bl
from bridgelens.utils.devices import release

_EXHAUSTED = re.compile(
    "can't allocate memory|not enough memory|out of memory|bad_alloc|STATUS_ALLOC_FAILED"
)
_SECONDS_BETWEEN_SAMPLES = 0.02


def ran_out(error: BaseException | None) -> bool:
    """Only CUDA's allocator has an exception of its own. The others raise a RuntimeError."""
    if error is None:
        return False
    return (
        isinstance(error, MemoryError | torch.OutOfMemoryError)
        or (isinstance(error, RuntimeError) and bool(_EXHAUSTED.search(str(error))))
        or ran_out(error.__cause__)
    )


class Meter:
    """Measures memory on each device that a model occupies.

    A batch has to fit on all of them, so each figure is that of the device where it is worst.

    Attributes:
        resting: The most bytes in use on one device at the last call of `reset`.
        growth: The most bytes that the last `watching` block added to that on one device.
    """

    def __init__(self, model: bl.Model) -> None:
        held = {weight.device for weight in model.module.parameters() if not weight.is_meta}
        self._devices = [*held | {model.device}]
        self.reset()

    def reset(self) -> None:
        """Count what is in use now as the resting level."""
        release(*self._devices)
        self._levels = {device: _usage(device) for device in self._devices}
        self.resting, self.growth = max(self._levels.values()), 0

    def free(self) -> int:
        return min(map(_free, self._devices))

    @contextmanager
    def watching(self) -> Iterator[None]:
        """CUDA records its own peaks. Other devices are sampled from a thread."""
        gpus = [device for device in self._devices if device.type == "cuda"]
        peaks = {device: _usage(device) for device in self._devices if device not in gpus}
        over = Event()

        def sample() -> None:
            is_over = not peaks
            while not is_over:
                is_over = over.wait(_SECONDS_BETWEEN_SAMPLES)
                peaks.update({device: max(peak, _usage(device)) for device, peak in peaks.items()})

        for gpu in gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        sampler = Thread(target=sample, daemon=True)
        sampler.start()
        try:
            yield
        finally:
            over.set()
            sampler.join()
        peaks |= {gpu: torch.cuda.max_memory_allocated(gpu) for gpu in gpus}
        self.growth = max(0, *(peak - self._levels[device] for device, peak in peaks.items()))


def _usage(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    if device.type == "mps":
        return torch.mps.current_allocated_memory()
    return psutil.Process().memory_info().rss


def _free(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    # Weights that are mapped from their file count as free, since the system could drop them.
    mapped = getattr(psutil.Process().memory_info(), "shared", 0)
    return max(0, min([psutil.virtual_memory().available, *_room_in_cgroups()]) - mapped)


def _room_in_cgroups(
    listing: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> Iterator[int]:
    """What is left under each limit that a container or a job scheduler has put on this process."""
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, group = line.split(":", 2)
        limit = "memory.limit_in_bytes" if controller else "memory.max"
        for level in (Path(group), *Path(group).parents):
            folder = root / controller / str(level).lstrip("/")
            with suppress(OSError, ValueError):  # no such file, or the word "max"
                stat = (folder / "memory.stat").read_text()
                if held := re.search(r"^(?:anon|total_rss) (\d+)", stat, re.M):
                    yield int((folder / limit).read_text()) - int(held[1])
