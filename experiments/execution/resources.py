"""What a run may use. None of it is part of a protocol, and all of it may change on resuming."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from pydantic import ByteSize, TypeAdapter, ValidationError

from bridgelens import BridgelensError

from ..config.protocol import Plan


@dataclass(frozen=True)
class Resources:
    device: str | None = None
    memory: int | str | None = None
    workers: int | None = None
    ray: str | None = None

    def __post_init__(self) -> None:
        if self.workers is not None and (type(self.workers) is not int or self.workers < 1):
            raise BridgelensError(
                f"--workers must be a whole number of at least 1, not {self.workers!r}. Leave it "
                "out to run in this process."
            )
        if self.ray is not None and not (isinstance(self.ray, str) and self.ray.strip()):
            raise BridgelensError(f"--ray takes an address such as HOST:6379, not {self.ray!r}.")
        if self.memory is not None and (self.budget or 0) < 10**6:
            raise BridgelensError(
                f"--memory must be a size of at least 1MB, such as 8GB, not {self.memory!r}."
            )

    @property
    def uses_ray(self) -> bool:
        return self.workers is not None or self.ray is not None

    def adjust(self, plan: Plan, batch_size: int | None, allow_changed_code: bool) -> Plan:
        """The plan as it is to be run. `--memory` overrides the batch size in a protocol's file."""
        if self.memory is not None:
            if batch_size is not None:
                raise BridgelensError("--memory and --batch-size both size the batches. Keep one.")
            plan = replace(plan, protocol=plan.protocol.model_copy(update={"batch_size": None}))
        return replace(plan, allow_changed_code=allow_changed_code)

    @cached_property
    def budget(self) -> int | None:
        """`memory` in bytes."""
        try:
            return int(TypeAdapter(ByteSize).validate_python(self.memory))
        except (ValidationError, OverflowError):
            return None
