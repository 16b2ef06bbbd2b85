"""Reserving room for workers, from what a cluster has free."""

from __future__ import annotations

import os
from collections.abc import Sequence

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.placement_group import PlacementGroup

from bridgelens import BridgelensError

from ..terminal import Logger
from .cluster import Claim

_WAIT, _DEFAULT_WAIT = "BRIDGELENS_RAY_WAIT", "300"
_AT_ONCE = 3
"""Seconds in which Ray grants what is free."""


def free_now(claims: Sequence[Claim]) -> list[PlacementGroup]:
    """Places for as many of these like claims as are free. One on CPUs settles for fewer cores."""
    claim, places = claims[0], list[PlacementGroup]()
    cores = max(1, min(claim["CPU"], int(ray.available_resources().get("CPU", 0)) // len(claims)))
    while cores and len(places) < len(claims):
        if place := _granted(claim | {"CPU": cores}, _AT_ONCE):
            places.append(place)
        else:  # Ray says what is free in all, and not on which node.
            cores //= 2
    return places


def awaited(claim: Claim, logger: Logger) -> PlacementGroup:
    """The least that a worker can run on, once that is free."""
    least, seconds = claim | {"CPU": 1}, patience()
    needed = " and ".join(f"{count} {kind}" for kind, count in least.items())
    logger.warn(f"Waiting up to {seconds:g} s for {needed} on one node. {_stock(least)}")
    if place := _granted(least, seconds):
        return place
    raise BridgelensError(
        f"Ray had no node with {needed} free in {seconds:g} s. {_stock(least)} Free some, or set "
        f"{_WAIT} to more seconds, and give the command again: finished batches are kept."
    )


def patience() -> float:
    given = os.environ.get(_WAIT, _DEFAULT_WAIT)
    if not given.isdecimal():
        raise BridgelensError(f"{_WAIT} must be a whole number of seconds, not {given!r}.")
    return min(float(given), 2**31 - 1)


def is_lost(place: PlacementGroup) -> bool:
    """Whether its node has gone, and no other has room."""
    return bool(placement_group_table(place)["state"] != "CREATED")


def _granted(claim: Claim, seconds: float) -> PlacementGroup | None:
    place, is_ready = placement_group([{**claim}]), False
    try:
        is_ready = place.wait(seconds)
    finally:
        if not is_ready:
            remove_placement_group(place)
    return place if is_ready else None


def _stock(claim: Claim) -> str:
    free, total = ray.available_resources(), ray.cluster_resources()
    counts = (f"{free.get(kind, 0):g} of {total.get(kind, 0):g} {kind}s" for kind in claim)
    return f"Free now: {', '.join(counts)}."
