"""Starting or joining Ray, and dividing its devices among workers."""

from __future__ import annotations

import ipaddress
import logging
import math
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from unittest.mock import patch

import ray
import torch
from ray._private import ray_constants
from ray.exceptions import RayError, RayTaskError

from bridgelens import BridgelensError

from ..utils.console import warn
from .resources import Resources

Claim = dict[str, int]
"""What Ray sets aside for one worker: how many of `CPU` and of `GPU`."""

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # or a cluster may report that reports are off
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this means loopback only
    "RAY_worker_niceness": "0",  # at Ray's own 15, any other program would starve the run
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
# Even with usage reports off, Ray asks the metadata services of three clouds where it is. No option
# stops that. Under a proxy with no host, such a request fails before it opens a socket.
_NO_HTTP = {"http_proxy": "http://", "no_proxy": "localhost"}


@contextmanager
def connect(resources: Resources) -> Iterator[list[Claim]]:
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
        elif ours:
            _join(str(resources.ray))
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        wanted = claims(nodes, resources.workers, resources.device)
        if not is_local and resources.device in (None, "auto") and "GPU" not in wanted[0]:
            warn(
                "No node of this Ray has a GPU, so the run is on CPUs. Give --device cuda to wait "
                "for one, or --device cpu if you mean this."
            )
        yield wanted
    except RayTaskError:  # This is an error in the study's own code, whose traceback helps.
        raise
    except RayError as error:
        raise BridgelensError(
            f"The run lost contact with Ray: {error}\nCheck that the cluster is running, and give "
            "the command again. Finished batches are kept."
        ) from None
    finally:
        if ours:
            ray.shutdown()


@contextmanager
def confine_ray() -> Iterator[dict[str, str]]:
    """A Ray that is started inside this block listens on loopback and contacts no other machine.

    Yields the user's own proxy settings, which the workers need in order to download a model.
    """
    own = {name: os.environ.get(name, os.environ.get(name.upper(), "")) for name in _NO_HTTP}
    with patch.dict(os.environ, _SETTINGS | _NO_HTTP), _keeping_loopback():
        if not ipaddress.ip_address(address := ray.util.get_node_ip_address()).is_loopback:
            raise BridgelensError(
                f"Ray {ray.__version__} would listen at {address}, where other machines can reach "
                "it, so it was not started. Install the version that bridgelens[ray] asks for, or "
                "start Ray yourself and give --ray auto."
            )
        yield own


def _keeping_loopback() -> AbstractContextManager[object]:
    """Stop Ray from using the machine's network address in place of loopback in this process.

    Ray reads its environment variable for this only once, when it is first imported.
    """
    return patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False, create=True)


def start_local(workers: int) -> None:
    with confine_ray() as own:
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
        with _keeping_loopback():
            ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        raise BridgelensError(
            f"Cannot join Ray at {address}: {error}. On a machine of the cluster, give --ray the "
            "address that `ray start --head` printed, or auto."
        ) from None
