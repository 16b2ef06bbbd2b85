"""Starting or joining Ray, and dividing its devices among workers."""

from __future__ import annotations

import logging
import math
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import ray
import torch

from bridgelens import BridgelensError

from .resources import Resources

Claim = dict[str, int]
"""What Ray sets aside for one worker: `num_cpus` and `num_gpus`."""

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this means loopback only
    "RAY_worker_niceness": "0",  # at Ray's own 15, any other program would starve the run
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


@contextmanager
def connected(resources: Resources) -> Iterator[list[Claim]]:
    """A claim for each worker. A Ray that the caller has started is used, and left running."""
    if resources.device not in (None, "cpu", "cuda", "mps", "auto"):
        raise BridgelensError(
            f"Ray gives each worker its device, so --device cannot be {resources.device!r}. Use "
            "cpu, cuda or auto, and choose GPUs with CUDA_VISIBLE_DEVICES."
        )
    ours = not ray.is_initialized()
    if not ours and resources.ray not in (None, "auto", ray.get_runtime_context().gcs_address):
        raise BridgelensError(
            f"This process is connected to another Ray than {resources.ray}. Use that one with "
            "ray='auto', or call ray.shutdown() first."
        )
    try:
        if ours and resources.ray in (None, "local"):
            start_local(resources.workers or 1)
        elif ours:
            _join(str(resources.ray))
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        yield claims(nodes, resources.workers, resources.device)
    finally:
        if ours:
            ray.shutdown()


def start_local(workers: int) -> None:
    """A Ray that listens on loopback and contacts no other address.

    Even with the dashboard and usage reports off, Ray starts the dashboard's process, which asks
    the metadata services of three clouds where it is. No option stops that, so the method that
    starts it is replaced. Ray also asks Google's about any TPUs, unless told that there are none.
    """
    with patch.dict(os.environ, _ENVIRONMENT), patch("ray._private.node.Node.start_api_server"):
        _init(
            "local",
            num_cpus=max(min(workers, os.cpu_count() or 1), torch.get_num_threads()),
            num_gpus=torch.cuda.device_count(),
            resources={"TPU": 0},
            object_store_memory=256 << 20,  # only rows and artifacts pass, and more spills to disk
            include_dashboard=False,
        )


def claims(
    nodes: Sequence[Mapping[str, float]], workers: int | None, device: str | None
) -> list[Claim]:
    """By default a worker for each GPU, or where there are none, for each machine."""
    has_gpus = any(node.get("GPU") for node in nodes)
    kind = "GPU" if device == "cuda" or (has_gpus and device in (None, "auto")) else "CPU"
    counts = [int(node[kind]) for node in nodes if node.get(kind, 0) >= 1]
    whole = kind == "GPU" and device != "auto"
    workers = workers or max(1, sum(counts) if whole else len(counts))
    if workers > sum(counts):
        raise BridgelensError(
            f"Ray has {sum(counts)} {kind}s, and {workers} workers need one each. Lower --workers"
            f"{', or give --device cpu' if kind == 'GPU' else ''}."
        )
    shares = range(1 if whole else math.ceil(sum(counts) / workers), 0, -1)
    share = next(k for k in shares if sum(count // k for count in counts) >= workers)
    claim = {"num_cpus": 1, "num_gpus": share} if kind == "GPU" else {"num_cpus": share}
    return [claim] * workers


def _join(address: str) -> None:
    host, _, port = address.rpartition("://")[2].rpartition(":")
    try:
        if address != "auto":  # Ray would go on trying for minutes
            if not (host and port.isdecimal() and int(port) < 2**16):
                raise ValueError("it is not HOST:PORT")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        _init(address)
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        raise BridgelensError(
            f"Cannot join Ray at {address}: {error}. On a machine of the cluster, give --ray the "
            "address that `ray start --head` printed, or auto."
        ) from None


def _init(address: str, **options: Any) -> None:
    # Otherwise Ray finds this machine's address by opening a socket to a public DNS server.
    with patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False):
        ray.init(address, logging_level=logging.ERROR, **options)
