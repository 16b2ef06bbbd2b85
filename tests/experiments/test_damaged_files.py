"""Every reader of files, on samples that are damaged at random."""

import random
from pathlib import Path

import pytest
from item_files import SAVED, saved

from bridgelens import BridgelensError
from bridgelens.experiments.config import protocol
from bridgelens.experiments.datasets.probe_files import Layout, read_labelled


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


PROTOCOL = """extends = "cue-mediation"
n = 2
[settings]
cues = ["earlier"]
template = "{letter}"
temperature = 0.5
items = [{ question = "Q", options = ["x", 2], answer = "A" }]
"""
TREEBANK = "# text\n1\tHi\thi\tINTJ\tUH\tA=b\t0\troot\t0:root\t_\n2-3\tx\t_\t_\t_\t_\t_\t_\t_\t_\n"
SPLINTERS = [
    *(bytes([byte]) for byte in b"\0\t\n\r \"'\\,;|.=#[]{}():-1A\xff\xc3"),
    *(b"null", b"true", b"1e999", b"nan", b"\\ud800", b"\\u0000", b"[[]]", b"{}", b"x" * 300),
]


def damaged(content, rng):
    data = bytearray(content.encode() if isinstance(content, str) else content)
    for _ in range(rng.randint(1, 3)):
        start, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        new = rng.choice([b"", rng.choice(SPLINTERS), data[other : other + 12]])
        data[start : start + rng.choice([0, 1, 4, 16])] = new
    return bytes(data)


@pytest.mark.parametrize(
    ("samples", "read"),
    [
        ({"p.toml": PROTOCOL, "q.toml": PROTOCOL.split("items")[0] + 'items = "x"'}, protocol.plan),
        (SAVED, lambda name: protocol.plan("cue-mediation", {"items": name}).study.stages(1, 0)),
        (
            {
                "t.csv": "text,label,span,start\na b a,x,a,0\nc,y,c,\n",
                "t.jsonl": '{"text": ["a", "b"], "label": ["x", "y"], "group": 1}',
                "t.conllu": TREEBANK,
                "t.conll": "a\tO\nb\tB-X\n\nc\tO\n",
                "c.jsonl": '{"messages": [{"role": "user", "content": "a"}], "label": 1.5}\n' * 3,
            },
            lambda name: read_labelled(Path(name), None, Layout()),
        ),
    ],
    ids=["protocols", "items", "examples"],
)
def test_a_damaged_file_gives_a_result_or_a_message(samples, read):
    rng, refused, tries = random.Random(0), 0, 400
    for _ in range(tries):
        name = rng.choice(list(samples))
        try:
            read(saved(name, damaged(samples[name], rng)))
        except BridgelensError:
            refused += 1
    assert 0 < refused < tries
