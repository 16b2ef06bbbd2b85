"""Reserving room for workers, from what a cluster has free."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Sequence
from itertools import takewhile

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.placement_group import PlacementGroup

from bridgelens import BridgelensError

from ..utils.console import warn
from .cluster import Claim

_WAIT, _DEFAULT_WAIT = "BRIDGELENS_RAY_WAIT", "300"
_AT_ONCE = 3
"""Seconds in which Ray grants what is free."""


def free_now(claims: Sequence[Claim]) -> list[PlacementGroup]:
    """Places for as many of these like claims as are free, or else for one with a smaller share."""
    claim = claims[0]
    whole = takewhile(bool, (_reserve(claim, _AT_ONCE) for _ in claims))
    if places := list(whole):
        return places
    # Ray says what is free in all, and not on which node.
    kind = _resource(claim)
    share = min(claim[kind] - 1, int(ray.available_resources().get(kind, 0)))
    while share and not (place := _reserve(claim | {kind: share}, _AT_ONCE)):
        share //= 2
    return [place] if share else []


def wait_for_room(claims: Sequence[Claim]) -> list[PlacementGroup]:
    """What is free once there is the least that a worker can run on."""
    least, deadline = dict.fromkeys(claims[0], 1), time.monotonic() + patience()
    needed = " and ".join(f"1 {kind}" for kind in least)
    warn(f"Waiting up to {patience():g} s for {needed} on one node. {_stock(least)}")
    while (left := deadline - time.monotonic()) > 0 and (place := _reserve(least, left)):
        if least == claims[0]:
            return [place, *(free_now(claims[1:]) if claims[1:] else [])]
        remove_placement_group(place)
        if places := free_now(claims):
            return places
    raise BridgelensError(
        f"Ray had no node with {needed} free in {patience():g} s. {_stock(least)} Free some, or "
        f"set {_WAIT} to more seconds, and give the command again: finished batches are kept."
    )


def shortfall(claim: Claim, place: PlacementGroup) -> str:
    """How a place is smaller than its claim, if it is."""
    kind = _resource(claim)
    granted = int(place.bundle_specs[0][kind])
    return f"{granted} of the {claim[kind]} {kind}s" if granted < claim[kind] else ""


def _resource(claim: Claim) -> str:
    return "GPU" if "GPU" in claim else "CPU"


def patience() -> float:
    given = os.environ.get(_WAIT, _DEFAULT_WAIT)
    if not given.isdecimal():
        raise BridgelensError(f"{_WAIT} must be a whole number of seconds, not {given!r}.")
    return min(float(given), 2**31 - 1)


def is_lost(place: PlacementGroup) -> bool:
    """Whether its node has gone, and no other has room."""
    return bool(placement_group_table(place)["state"] != "CREATED")


def _reserve(claim: Claim, seconds: float) -> PlacementGroup | None:
    place, is_ready = placement_group([{**claim}]), False
    try:
        is_ready = place.wait(math.ceil(seconds))
    finally:
        if not is_ready:
            remove_placement_group(place)
    return place if is_ready else None


def _stock(claim: Claim) -> str:
    free, total = ray.available_resources(), ray.cluster_resources()
    counts = (f"{free.get(kind, 0):g} of {total.get(kind, 0):g} {kind}s" for kind in claim)
    return f"Free now: {', '.join(counts)}."
