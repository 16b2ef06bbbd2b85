"""A device's memory: how much is free, how much a batch takes, and whether it ran out."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread

import psutil
import torch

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
    """The memory of the device that a model is on. For one that spans GPUs, the first of them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._process = psutil.Process()
        self.peak = 0
        """The most that was in use during the last `watching`."""

    def used(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.memory_allocated(self._device)
        if self._device.type == "mps":
            return torch.mps.current_allocated_memory()
        return self._process.memory_info().rss

    def free(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.mem_get_info(self._device)[0]
        # Weights that are mapped from their file count as free, since the system could drop them.
        mapped = getattr(self._process.memory_info(), "shared", 0)
        return max(0, min([psutil.virtual_memory().available, *_room_in_cgroups()]) - mapped)

    def release(self) -> None:
        """Hand back what allocators keep for later, so that `used` and `free` are true."""
        if self._device.type in ("cuda", "mps"):
            torch.get_device_module(self._device).empty_cache()
        with suppress(AttributeError, OSError, TypeError):  # only glibc has it
            ctypes.CDLL(None).malloc_trim(0)

    @contextmanager
    def watching(self) -> Iterator[None]:
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
            yield
            self.peak = torch.cuda.max_memory_allocated(self._device)
            return
        self.peak, over = self.used(), Event()

        def sample() -> None:
            while not over.wait(_SECONDS_BETWEEN_SAMPLES):
                self.peak = max(self.peak, self.used())
            self.peak = max(self.peak, self.used())

        sampler = Thread(target=sample, daemon=True)
        sampler.start()
        try:
            yield
        finally:
            over.set()
            sampler.join()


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
