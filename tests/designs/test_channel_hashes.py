"""The hash by which a run tells whether a user's channel is still the same."""

import subprocess
import sys

import cloudpickle
import pytest
import tiny

import bridgelens as bl
from bridgelens import experiments
from bridgelens.designs import Audit
from bridgelens.tools import identity

NOTEBOOK = """
import functools, logging, pathlib, re
import numpy as np, torch
import bridgelens as bl
from bridgelens.designs.channels import Channel

GAIN, TABLE, WORDS = 2.0, np.full(3, 7.0), {"alpha", "beta", "gamma"}
LOG, FOLDER, PATTERN = logging.getLogger("mine"), pathlib.Path("here"), re.compile("a+")

def helper(x, scale=3):
    return x * GAIN * scale if x else helper(1)

class Fuser(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = torch.nn.Parameter(torch.full((2, 2), 0.25, dtype=torch.bfloat16))

    def forward(self, x):
        return x @ self.mix

    def __len__(self):
        return 17

def make(weight):
    class Mine(Channel):
        _fuser = Fuser()
        _scaled = functools.partial(helper, scale=5)

        @property
        def shift(self):
            return 11

        @staticmethod
        def floor():
            return 13

        @torch.no_grad()
        def connect(self, pair):
            LOG.debug([x for x in (TABLE, WORDS, FOLDER, PATTERN)])
            return pair.under(bl.Splice(pair.sender, pair.receiver, weight=weight))

    return Mine()

channel = make(0.5)
"""


def typed(text):
    names = {"__name__": "__main__"}
    exec(text, names)
    return names["channel"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("make(0.5)", "make(4.0)"),
        ("2.0, np", "2.5, np"),
        ("7.0", "8.0"),
        ("beta", "delta"),
        ('"here"', '"there"'),
        ("a+", "b+"),
        ("scale=3", "scale=4"),
        ("scale=5", "scale=6"),
        ("x * GAIN", "x / GAIN"),
        ("0.25", "0.75"),
        ("x @ self.mix", "self.mix @ x"),
        ("return 11", "return 12"),
        ("return 13", "return 14"),
        ("return 17", "return 18"),
        ("weight=weight", "weight=weight + 1"),
    ],
)
def test_any_change_within_reach_changes_the_hash(old, new):
    same = identity.object_digest(typed(NOTEBOOK))
    assert identity.object_digest(typed(f"# A comment\nUNUSED = 1\n{NOTEBOOK}")) == same
    assert identity.object_digest(typed(NOTEBOOK.replace(old, new))) != same


def test_a_worker_finds_the_same_hash():
    worker = (
        "import sys, cloudpickle; from bridgelens.tools import identity; "
        "print(identity.object_digest(cloudpickle.loads(sys.stdin.buffer.read())))"
    )
    channel = typed(NOTEBOOK)
    found = subprocess.check_output(
        [sys.executable, "-c", worker], input=cloudpickle.dumps(channel)
    )
    assert found.decode().strip() == identity.object_digest(channel)


def test_a_run_resumes_with_the_same_channel_and_refuses_a_changed_one(tmp_path):
    def run(text):
        audit = Audit(conditions=[typed(text)], controls=[])
        return experiments.run(audit, model=tiny.chat_model(), n=1, out=tmp_path, progress=False)

    assert run(NOTEBOOK).estimates.equals(run(NOTEBOOK).estimates)
    with pytest.raises(bl.BridgelensError, match="holds another run"):
        run(NOTEBOOK.replace("make(0.5)", "make(4.0)"))
