"""`make gpu` runs from a clone, on a PyTorch image that has only requirements-gpu.txt added."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
IMAGE = (
    *("torch", "transformers", "accelerate", "einops", "jaxtyping", "sentencepiece", "protobuf"),
    *("pandas", "pyarrow", "scikit-learn", "matplotlib", "pytest", "typer", "psutil"),
    *("cloudpickle", "httpx", "requests", "xxhash", "lazy-loader"),
)
"""What a typical PyTorch image holds, along with all that these packages require."""

REHEARSAL = """
import importlib, sys, pytest
import bridgelens as bl
from bridgelens.experiments.benchmarks import __main__ as command, standin

assert not importlib.util.find_spec("ray")
assert pytest.main(["--collect-only", "-q", "tests/core/test_devices.py", "tests/devices"]) == 0
for name in bl.__all__:
    getattr(bl, name)
import tiny
standin._QWEN3_4B = {**tiny.GROUPED, "num_hidden_layers": 1, "head_dim": 8, "vocab_size": 2000}
for name in command.Name:
    importlib.import_module(f"{command.__package__}.{name}")
command.main(["forks"], command.RANDOM, rows=1, repeats=1)
"""


def with_requirements(names):
    found, unread = set(), list(names)
    while unread:
        if (name := unread.pop()) not in found:
            found.add(name)
            needs = map(Requirement, distribution(name).requires or ())
            unread += [need.name for need in needs if not need.marker or need.marker.evaluate()]
    return found


@pytest.fixture(scope="module")
def run_on_image(tmp_path_factory):
    """Runs a command in the clone. `python -S` then sees only the packages of such a machine."""
    site = tmp_path_factory.mktemp("site")
    lines = (ROOT / "requirements-gpu.txt").read_text().splitlines()
    for name in {*with_requirements(IMAGE), *(line for line in lines if line[0] != "#")}:
        package = distribution(name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
    bare = {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    options = {"cwd": ROOT, "env": os.environ | bare, "capture_output": True, "text": True}
    return lambda *command: subprocess.run(command, **options)


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_without_a_gpu_it_installs_nothing_and_stops_with_one_message(run_on_image):
    done = run_on_image(
        "make", "--silent", "gpu", f"GPU_PYTHON={sys.executable} -S", "PYTHON=false"
    )
    assert done.returncode and not done.stdout
    assert done.stderr.startswith("make gpu needs a CUDA GPU") and done.stderr.count("\n") == 2


def test_its_tests_and_benchmarks_import_nothing_that_the_machine_lacks(run_on_image):
    done = run_on_image(sys.executable, "-S", "-c", REHEARSAL)
    assert done.returncode == 0, done.stdout + done.stderr
