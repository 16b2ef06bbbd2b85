"""A freeze outlasts moved code, ours or the user's, and notices changed code."""

import importlib
import json
import shutil
from pathlib import Path
from zipfile import ZipFile

import pytest

from bridgelens import designs
from bridgelens.experiments.config import protocol, study_code
from bridgelens.experiments.store import freezing
from bridgelens.tools.identity import source_digest

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture
def frozen_by_the_release(tmp_path, monkeypatch):
    """Protocols, two studies of a user's, and the files that commit 7aca75a froze them in."""
    ZipFile(SAMPLES / "frozen.zip").extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def departures(name):
        plan = protocol.plan(f"my-{name}.toml")
        frozen = freezing.find(plan)
        freezing.frozen_path(plan).unlink()
        return freezing.departures(frozen, freezing.freeze(plan), type(plan.study))

    return departures


@pytest.mark.parametrize("name", sorted(designs.STUDIES.keys() - {"probe"}))
def test_what_the_release_froze_opens_and_is_told_that_the_study_has_changed(
    frozen_by_the_release, name
):
    assert "the study's code" in frozen_by_the_release(name)


def test_a_study_of_the_same_version_has_the_hash_that_a2eb8d0_froze(tmp_path, monkeypatch):
    ZipFile(SAMPLES / "releases.zip").extractall(tmp_path)
    frozen = json.loads((tmp_path / "a2eb8d0/channels/manifest.json").read_text())["frozen"]
    monkeypatch.setattr(designs.Audit, "study_version", 2)
    assert study_code.code_digest(designs.Audit) == frozen["code_hash"]


def test_a_new_version_changes_the_hash_of_those_who_use_it_alone(toy, tmp_path, monkeypatch):
    source = "from bridgelens import designs, probes\nclass Mine(designs.Localize): ..."
    write(tmp_path, {"probing_study.py": source})
    monkeypatch.syspath_prepend(tmp_path)
    mine = importlib.import_module("probing_study").Mine
    kinds = (designs.Ownership, designs.Localize, toy, mine)
    before = list(map(study_code.code_digest, kinds))
    for holder, name, affected in [
        (designs.Ownership, "study_version", [designs.Ownership]),
        (designs.Localize, "study_version", [designs.Localize, mine]),
        (designs.Probing, "study_version", [mine]),
        (study_code, "SHARED_VERSION", [toy, mine]),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(holder, name, 99)
            pairs = zip(kinds, before, strict=True)
            assert [kind for kind, old in pairs if study_code.code_digest(kind) != old] == affected


@pytest.mark.parametrize(
    ("study", "line", "helper"),
    [
        ("lab_a/mine/s", "from ..tools import LEVEL", "lab_a/tools/__init__"),
        ("lab_b/mine/s", "from .sub.h import LEVEL", "lab_b/mine/sub/h"),
        ("lab_c/mine/s", "from ..h import LEVEL", "lab_c/h"),
        ("lab_d/mine/s", "from lab_d.tools.h import LEVEL", "lab_d/tools/h"),
        ("loose_study", "from loose_helper import LEVEL", "loose_helper"),
    ],
)
def test_a_definition_may_move_to_a_helper_where_it_is_still_watched(
    tmp_path, monkeypatch, study, line, helper
):
    source = "from bridgelens.designs import Study\n{}\nclass Mine(Study): ...".format
    write(tmp_path, {f"{folder}/__init__.py": "" for folder in Path(study).parents[:-1]})
    write(tmp_path, {f"{study}.py": source("LEVEL = 0.95")})
    monkeypatch.syspath_prepend(tmp_path)
    kind = importlib.import_module(study.replace("/", ".")).Mine
    before = study_code.code_digest(kind)
    write(tmp_path, {f"{study}.py": source(line), f"{helper}.py": "LEVEL = 0.95", "x.py": "X = 1"})
    assert study_code.code_digest(kind) == before
    write(tmp_path, {f"{helper}.py": "LEVEL = 0.5"})
    assert study_code.code_digest(kind) != before


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def hashed(folder, files):
    shutil.rmtree(folder, ignore_errors=True)
    write(folder, files)
    return source_digest(folder.glob("*.py"))


FLOOR = "from math import floor as cut\n"
SCORE = "def score(x):\n    return cut(x) * GAIN\n"
START = {"a.py": f"{FLOOR}GAIN = 2\n{SCORE}"}


@pytest.mark.parametrize(
    "files",
    [
        {"a.py": f'"Doc."\r\n{FLOOR}def score(x):\n "Doc."\n return (cut(x)*GAIN) # !\nGAIN=2'},
        {"b.py": f"{FLOOR}from .c import GAIN\n{SCORE}", "c.py": "GAIN = 2"},
    ],
)
def test_code_that_is_moved_or_commented_keeps_its_hash(tmp_path, files):
    assert hashed(tmp_path, files) == hashed(tmp_path, START)


TWO = {"b.py": "N = 1", "c.py": "N = 2"}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (START, {"a.py": START["a.py"].replace("2", "2.0")}),
        (START, {"a.py": START["a.py"].replace("floor", "ceil")}),
        (START, {"a.py": START["a.py"].replace("math", "numpy")}),
        ({"a.py": "N = 0"}, {"a.py": "N = None"}),
        ({"a.py": "N = 1\nN = 2"}, {"a.py": "N = 2\nN = 1"}),
        ({"a.py": "L = []\nL.append(1)\nM = L[:]"}, {"a.py": "L = []\nM = L[:]\nL.append(1)"}),
        ({"a.py": "A = draw()\nB = draw()"}, {"a.py": "B = draw()\nA = draw()"}),
        ({"a.py": "from .b import round", "b.py": "round = 1"}, {"b.py": "round = 1"}),
        (TWO, {"b.py": "N = 2", "c.py": "N = 1"}),
        (TWO | {"a.py": "from .b import N"}, TWO | {"a.py": "from .c import N"}),
        (
            {"a.py": "from math import floor as cut", "b.py": "from math import ceil as cut"},
            {"a.py": "from math import ceil as cut", "b.py": "from math import floor as cut"},
        ),
    ],
)
def test_code_that_computes_something_else_has_another_hash(tmp_path, old, new):
    assert hashed(tmp_path, old) != hashed(tmp_path, new)
