"""Starting or joining Ray, and dividing its devices among workers."""

from __future__ import annotations

import logging
import math
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import ray
import torch

from bridgelens import BridgelensError

from ..terminal import Logger
from .confinement import confined
from .resources import Resources

Claim = dict[str, int]
"""What Ray sets aside for one worker: how many of `CPU` and of `GPU`."""


@contextmanager
def connected(resources: Resources, logger: Logger) -> Iterator[list[Claim]]:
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
    is_local = ours and resources.ray in (None, "local")
    if is_local and resources.device == "cuda" and not torch.cuda.is_available():
        raise BridgelensError("This machine has no GPU. Give --device cpu, or join a cluster.")
    try:
        if is_local:
            start_local(resources.workers or 1)
            if not (at := ray.get_runtime_context().gcs_address).startswith(("127.", "[::1]")):
                logger.warn(
                    f"Ray listens at {at}, and not on loopback alone, since it was imported before "
                    "this run. To keep it there, set RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0."
                )
        elif ours:
            _join(str(resources.ray))
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        wanted = claims(nodes, resources.workers, resources.device)
        if not is_local and resources.device in (None, "auto") and "GPU" not in wanted[0]:
            logger.warn(
                "No node of this Ray has a GPU, so the run is on CPUs. Give --device cuda to wait "
                "for one, or --device cpu if you mean this."
            )
        yield wanted
    finally:
        if ours:
            ray.shutdown()


def start_local(workers: int) -> None:
    with confined() as own:
        ray.init(
            "local",
            num_cpus=max(min(workers, os.cpu_count() or 1), torch.get_num_threads()),
            num_gpus=torch.cuda.device_count(),
            resources={"TPU": 0},  # or Ray would look for some
            object_store_memory=256 << 20,  # only rows and artifacts pass, and more spills to disk
            include_dashboard=False,
            runtime_env={"env_vars": own},
            logging_level=logging.ERROR,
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
    if kind == "GPU" and not counts:  # A cluster may add nodes once it is asked for them.
        return [{"CPU": 1, "GPU": 1}] * workers
    if workers > sum(counts):
        raise BridgelensError(
            f"Ray has {sum(counts)} {kind}s, and {workers} workers need one each. Lower --workers"
            f"{', or give --device cpu' if kind == 'GPU' else ''}."
        )
    shares = range(1 if whole else math.ceil(sum(counts) / workers), 0, -1)
    share = next(k for k in shares if sum(count // k for count in counts) >= workers)
    return [{"CPU": 1, kind: share}] * workers


def _join(address: str) -> None:
    host, _, port = address.rpartition("://")[2].rpartition(":")
    try:
        if address != "auto":  # Ray would go on trying for minutes
            if not (host and port.isdecimal() and int(port) < 2**16):
                raise ValueError("it is not HOST:PORT")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        raise BridgelensError(
            f"Cannot join Ray at {address}: {error}. On a machine of the cluster, give --ray the "
            "address that `ray start --head` printed, or auto."
        ) from None
