"""Runs on a real local Ray, which listens on loopback alone."""

# ruff: noqa: E402 (the other imports need Ray)

import contextlib
import ipaddress
import os
import pickle
import secrets
import shutil
import signal
import socket
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock
from urllib.request import getproxies

import pandas as pd
import psutil
import pytest
import tiny
import together

ray = pytest.importorskip("ray")

import requests
from ray.cluster_utils import Cluster

import bridgelens as bl
from bridgelens import experiments
from bridgelens.designs.probing import Probing
from bridgelens.experiments.config import protocol
from bridgelens.experiments.datasets.probe_files import Layout, read_labelled
from bridgelens.experiments.execution import actors, cluster, places
from bridgelens.experiments.execution.cluster import confine_ray
from bridgelens.experiments.execution.job import Job
from bridgelens.experiments.execution.worker import Placement

RUN = ("run", "toy.toml", "--out", "out")
MAIN = "from bridgelens.experiments.cli import main; main()"


@pytest.fixture(autouse=True, scope="module")
def own_token():
    """Otherwise Ray would make one in the home folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        yield


def mortal(toy, here):
    """The sample study as a notebook might extend it. Its first batch of `main` is fatal."""

    class Mortal(toy):
        def measure(self, model, batch, artifacts):
            (here / f"worker-{os.getpid()}").write_text(f"{os.nice(0)} {getproxies().get('http')}")
            try:
                (here / "died").touch(exist_ok=False)
            except FileExistsError:
                return super().measure(model, batch, artifacts)
            return os.kill(os.getpid(), signal.SIGKILL)

    return Mortal()


def test_a_dead_worker_is_replaced_and_ray_keeps_to_loopback(
    toy, here, capsys, monkeypatch, assert_unbroken
):
    commands, addresses, written, fsync = {}, [], [], os.fsync
    before = {(c.laddr, c.raddr) for c in psutil.Process().net_connections()}

    def watched(descriptor):
        written.append(descriptor)
        if len(written) == 3:
            for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
                commands[" ".join(process.cmdline())] = process.environ().get("http_proxy")
                ends = {(c.laddr, c.raddr) for c in process.net_connections()} - before
                addresses.extend(end.ip for pair in ends for end in pair if end)
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", watched)
        options = {"model": "tiny-model", "dtype": "float32", "n": 6, "seed": 3}
        run = experiments.run(mortal(toy, here), **options, workers=1, out="out")
    assert not ray.is_initialized()
    printed = capsys.readouterr().err
    assert "Another takes its place" in printed
    assert f"Every worker holds the weights {run.manifest.fingerprint[:12]}" in printed
    assert run.manifest.fingerprint == bl.load("tiny-model", dtype="float32").fingerprint
    assert_unbroken()

    workers = {int(file.name.partition("-")[2]) for file in here.glob("worker-*")}
    assert len(workers) == 2 and os.getpid() not in workers
    assert {file.read_text() for file in here.glob("worker-*")} == {
        f"{os.nice(0)} {getproxies().get('http')}"
    }
    files = [file for file in (here / "out").rglob("[!.]*") if file.is_file()]
    assert len(written) == len(files) + 1  # this process wrote them all, the manifest twice

    assert any("raylet" in command for command in commands)
    assert {proxy for command, proxy in commands.items() if "dashboard.py" in command} == {
        "http://"
    }
    plain = {address.removeprefix("::ffff:") for address in addresses}
    assert plain and all(ipaddress.ip_address(address).is_loopback for address in plain)


class Started(Exception):
    """Stands in for the start of Ray, and holds the address at which it would have listened."""


@pytest.fixture
def imported_first(monkeypatch):
    """Ray as a plain `import ray` leaves it on a networked Linux machine. It is never started."""

    def init(*arguments, **options):
        raise Started(ray.util.get_node_ip_address())

    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True)
    lookup = "ray._private.services.node_ip_address_from_perspective"
    monkeypatch.setattr(lookup, lambda address: "192.0.2.1")
    monkeypatch.setattr(ray, "init", init)


def test_ray_keeps_to_loopback_though_it_was_imported_before_the_run(imported_first, toy):
    with pytest.raises(Started) as started:
        experiments.run("toy.toml", workers=2)
    assert ipaddress.ip_address(str(started.value)).is_loopback
    assert ray.util.get_node_ip_address() == "192.0.2.1"  # The user's own ray.init is unaffected.


def test_a_ray_that_would_not_keep_to_loopback_is_never_started(imported_first, toy, monkeypatch):
    monkeypatch.setattr("ray._private.services.get_localhost_ip", lambda: "192.0.2.1")
    with pytest.raises(bl.BridgelensError, match=r"would listen at 192\.0\.2\.1"):
        experiments.run("toy.toml", workers=2)


@pytest.fixture
def pool(monkeypatch):
    """A pool whose one worker has just ended a call. Ray is never started."""
    pool = actors.Actors(Mock(), [{"CPU": 1}], [], progress=False)
    pool._places, pool._actors, pool._calls = {0: Mock()}, {0: Mock()}, {0: "a call"}
    monkeypatch.setattr(ray, "wait", lambda calls, timeout: (calls, []))
    monkeypatch.setattr(ray, "kill", Mock())
    return pool


@pytest.mark.parametrize(
    "error",
    [
        ray.exceptions.ActorUnschedulableError("No node fits."),
        ray.exceptions.NodeDiedError("The node is gone."),
        ray.exceptions.ActorPlacementGroupRemoved(),
        ray.exceptions.LocalRayletDiedError(),
        ray.exceptions.WorkerCrashedError(),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_worker_is_replaced_however_ray_loses_it(error, pool, monkeypatch):
    monkeypatch.setattr(pool, "_hire", (hired := []).append)
    monkeypatch.setattr(ray, "get", Mock(side_effect=error))
    assert pool.wait() == {0: actors.Died(" ".join(str(error).split()))}
    assert hired == [0]


def test_a_fault_on_a_worker_reads_as_it_would_here(pool, monkeypatch):
    error = ray.exceptions.RayTaskError("start", "A traceback", bl.BridgelensError("No model."))
    monkeypatch.setattr(ray, "get", Mock(side_effect=error.as_instanceof_cause()))
    with pytest.raises(bl.BridgelensError, match=r"^No model\.$"):
        pool.wait()


def test_a_new_worker_with_other_weights_is_given_nothing(pool, monkeypatch):
    first = Placement(None, "float32", "ours", "", {}, {}, None, "host", "cpu", 0, 0)
    pool._setups, pool._starting = {0: first}, {0}
    monkeypatch.setattr(places, "is_lost", lambda place: False)
    monkeypatch.setattr(ray, "get", lambda call: replace(first, weights="theirs"))
    with pytest.raises(bl.BridgelensError, match=r"differs from the rest .*\n  weights: "):
        pool.wait()


def test_a_cluster_that_stops_answering_gets_a_message(toy, command, monkeypatch):
    monkeypatch.setattr(ray, "init", Mock())
    monkeypatch.setattr(ray, "nodes", Mock(side_effect=ray.exceptions.RpcError("No answer.")))
    assert "lost contact with Ray: No answer." in command(*RUN, "--workers", 1, status=1)


def test_no_plain_request_leaves_a_confined_process(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "*")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        with confine_ray(), pytest.raises(requests.exceptions.InvalidProxyURL):
            requests.get(url, timeout=0.1)
        with pytest.raises(BlockingIOError):
            server.accept()
        with pytest.raises(requests.ReadTimeout):
            requests.get(url, timeout=0.1)
        server.accept()[0].close()


STUCK = """
import os, pathlib, time, toy_study
class Stuck(toy_study.Toy):
    def measure(self, *arguments):
        if "STUCK" in os.environ:
            pathlib.Path(f"stuck-{os.getpid()}").touch()
            time.sleep(600)
        return super().measure(*arguments)
"""


def test_a_killed_command_takes_its_worker_along_and_resumes(toy, here, command):
    shutil.copy(sys.modules["toy_study"].__file__, here)
    (here / "stuck_study.py").write_text(STUCK)
    (here / "p.toml").write_text('extends = "toy.toml"\nstudy = "stuck_study:Stuck"')
    same = ["run", "p.toml", "--out", "out"]
    arguments = [sys.executable, "-c", MAIN, *same, "--workers", "1"]
    driver = psutil.Popen(arguments, env=os.environ | {"STUCK": "1"})
    while not (stuck := list(here.glob("stuck-*"))):
        assert driver.poll() is None
        time.sleep(0.1)
    worker = psutil.Process(int(stuck[0].name.partition("-")[2]))
    helpers = driver.children(recursive=True)
    driver.kill()
    driver.wait()
    try:
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.wait_procs([worker], timeout=30)
            assert worker.status() == psutil.STATUS_ZOMBIE  # where nothing reaps orphans
    finally:
        for helper in helpers:  # Ray's two agents would linger
            with contextlib.suppress(psutil.NoSuchProcess):
                helper.kill()
    assert "Resuming" in command(*same)
    assert experiments.Run("out").trials["main"]["number"].nunique() == 6


def fatal_to(toy, node, raylet):
    """The sample study, whose first batch of `main` on that node takes the node down."""

    class Fatal(toy):
        def measure(self, model, batch, artifacts):
            if ray.get_runtime_context().get_node_id() == node:
                os.kill(raylet, signal.SIGKILL)
                os.kill(os.getpid(), signal.SIGKILL)
            while all(each["Alive"] for each in ray.nodes()):  # Until Ray has noticed.
                time.sleep(0.1)
            time.sleep(0.5)
            return super().measure(model, batch, artifacts)

    return Fatal()


@contextlib.contextmanager
def taken(cores):
    """Another program holds so many cores."""
    others = [ray.util.placement_group([{"CPU": 1}]) for _ in range(cores)]
    assert all(other.wait(30) for other in others)
    yield
    for other in others:
        ray.util.remove_placement_group(other)


class TestOnTwoNodes:
    """Each node has one core."""

    @pytest.fixture(scope="class")
    @classmethod
    def nodes(cls, own_token):
        node = {"num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}}
        node |= {"object_store_memory": 80 << 20}
        soon = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}
        with confine_ray():
            head = node | {"include_dashboard": False, "no_monitor": True, "_system_config": soon}
            nodes = Cluster(initialize_head=True, head_node_args=head)
            nodes.add_node(**node)
            ray.init(nodes.address)
        yield nodes
        ray.shutdown()
        nodes.shutdown()

    @pytest.fixture(autouse=True)
    def little_patience(self, monkeypatch):
        monkeypatch.setenv("BRIDGELENS_RAY_WAIT", "1")
        monkeypatch.setattr(places, "_AT_ONCE", 1)

    def test_a_run_times_out_if_nothing_is_free(self, nodes, toy, command):
        said = command(*RUN, "--ray", "auto", "--device", "cuda", status=1)
        assert "Waiting up to 1 s for 1 CPU and 1 GPU" in said and "0 of 0 GPUs" in said
        with taken(2):
            said = command(*RUN, "--ray", "auto", status=1)
        assert "no node with 1 CPU free in 1 s. Free now: 0 of 2 CPUs" in said

    def test_what_is_free_resumes_every_shipped_study_to_the_same_rows(self, nodes, here, capsys):
        parts = {name: together.small(name) for name in together.PROTOCOLS}
        lines = [f"{word},{len(word) > 4}" for word in sorted(set(tiny.WORDS.split()))]
        Path("words.csv").write_text("\n".join(["text,label", *lines]))
        examples = read_labelled("words.csv", None, Layout()).examples
        parts["probe"] = Probing(examples=examples, probes=["ridge"], controls=1)
        assert {protocol.read(name)[0].study for name in protocol.list_shipped()} == set(
            together.SMALL
        )

        study = together.Together(parts=parts, sizes={"probe": len(examples)})
        options = {"model": together.save_model(here / "model"), "dtype": "float32", "n": 2}
        alone = experiments.run(study, **options, out="out").trials
        shutil.rmtree("out/trials")
        with taken(1):
            sent = experiments.run(study, **options, ray="auto", out="out").trials
        said = capsys.readouterr().err
        assert "room for 1 of 2 workers" in said and "so the run is on CPUs" in said
        assert "Resuming" in said and ray.is_initialized()
        for stage, rows in alone.items():
            assert len(rows), stage
            pd.testing.assert_frame_equal(sent[stage], rows, atol=1e-4, obj=stage)

    def test_a_run_joins_by_address_and_outlives_a_node(self, nodes, toy, capsys, assert_unbroken):
        ray.shutdown()
        [node] = nodes.worker_nodes
        study = fatal_to(toy, node.node_id, node.all_processes["raylet"][0].process.pid)
        options = {"model": "tiny-model", "dtype": "float32", "n": 6, "seed": 3, "device": "cpu"}
        experiments.run(study, **options, ray=nodes.address, out="out")
        printed = capsys.readouterr().err
        assert "on 2 Ray worker" in printed and "no other has room. Going on with 1" in printed
        assert "on CPUs" not in printed
        assert_unbroken()


@pytest.mark.parametrize(
    ("claims", "free", "granted"),
    [
        ([{"CPU": 64}] * 4, [{"CPU": 64}, {"CPU": 3}], [{"CPU": 64}]),
        ([{"CPU": 64}] * 2, [{"CPU": 20}, {"CPU": 10}], [{"CPU": 15}]),
        ([{"CPU": 1, "GPU": 8}], [{"CPU": 9, "GPU": 7}], [{"CPU": 1, "GPU": 7}]),
        ([{"CPU": 1, "GPU": 1}] * 3, [{"CPU": 9, "GPU": 2}], [{"CPU": 1, "GPU": 1}] * 2),
        ([{"CPU": 1, "GPU": 1}], [{"CPU": 9, "GPU": 0}], []),
    ],
)
def test_a_busy_cluster_gives_fewer_workers_before_smaller_ones(monkeypatch, claims, free, granted):
    nodes = list(map(Counter, free))

    def grant(claim, seconds):
        for node in nodes:
            if Counter(claim) <= node:
                node.subtract(claim)
                return claim
        return None

    monkeypatch.setattr(places, "_reserve", grant)
    monkeypatch.setattr(ray, "available_resources", lambda: sum(nodes, Counter()))
    assert places.free_now(claims) == granted


def test_a_users_modules_reach_a_machine_that_lacks_them(toy, here, monkeypatch):
    (here / "code/far_away").mkdir(parents=True)
    (here / "code/its_helper.py").write_text("GAIN = 7.0")
    (here / "code/far_away/__init__.py").write_text("from .study import Far")
    (here / "code/far_away/study.py").write_text(
        "import its_helper, toy_study\nclass Far(toy_study.Toy):\n"
        "    def helped(self): return its_helper.GAIN * self.gain"
    )
    (here / "code/p.toml").write_text('extends = "../toy.toml"\nstudy = "far_away:Far"')
    job = Job.of(protocol.plan("code/p.toml", {"gain": 2}), None)
    assert set(job.sources) == {"far_away", "its_helper"}

    shutil.rmtree(here / "code")
    for name in ("far_away", "far_away.study", "its_helper"):
        del sys.modules[name]
    monkeypatch.setattr("tempfile.tempdir", str(here))
    with pytest.raises(bl.BridgelensError, match="cannot import the study far_away:Far"):
        replace(job, sources={}).study()
    assert pickle.loads(pickle.dumps(job)).study().helped() == 14


@pytest.mark.parametrize(
    ("workers", "device", "count", "claim"),
    [
        (None, None, 6, {"CPU": 1, "GPU": 1}),
        (2, "cuda", 2, {"CPU": 1, "GPU": 1}),
        (None, "auto", 2, {"CPU": 1, "GPU": 2}),
        (None, "cpu", 3, {"CPU": 8}),
        (5, "cpu", 5, {"CPU": 5}),
    ],
)
def test_each_worker_claims_its_own_device(workers, device, count, claim):
    nodes = [{"CPU": 16, "GPU": 4}, {"CPU": 8, "GPU": 2}, {"CPU": 8}, {}]
    assert cluster.claims(nodes, workers, device) == [claim] * count
    with pytest.raises(bl.BridgelensError, match="Lower --workers"):
        cluster.claims(nodes, 33, device)


def test_what_ray_cannot_do_is_refused_before_it_starts(toy, command, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert f"Cannot join Ray at {address}" in command(*RUN, "--ray", address, status=1)
    assert "not HOST:PORT" in command(*RUN, "--ray", "6379", status=1)
    assert "CUDA_VISIBLE_DEVICES" in command(*RUN, "--workers", 2, "--device", "cuda:1", status=1)
    with pytest.raises(bl.BridgelensError, match="loads the model for itself"):
        experiments.run("toy.toml", model=tiny.chat_model(), workers=1)
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "bridgelens[ray]" in command(*RUN, "--workers", 1, status=1)


def test_a_local_ray_offers_no_more_cores_than_there_are(monkeypatch):
    asked = {}
    monkeypatch.setattr(ray, "init", lambda address, **options: asked.update(options))
    cluster.start_local(4000)
    with pytest.raises(bl.BridgelensError, match="Lower --workers"):
        cluster.claims([{"CPU": asked["num_cpus"]}], 4000, "cpu")
