import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from matplotlib.figure import Figure
from typer.main import get_command

import bridgelens as bl
from bridgelens import designs, experiments
from bridgelens.experiments.cli import app
from bridgelens.experiments.execution import starting, worker
from bridgelens.experiments.utils.model_names import folder_hashes

SAMPLES = Path(__file__).with_name("samples")
sys.path.append(str(SAMPLES))


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    import tiny

    folder = tmp_path_factory.mktemp("model")
    tiny.save(folder)
    return folder


@pytest.fixture(autouse=True)
def figures_without_layout(request, monkeypatch):
    if not request.node.get_closest_marker("draws"):
        for method in ("tight_layout", "savefig"):
            monkeypatch.setattr(Figure, method, lambda *args, **options: None)


_LOADED = {}


@pytest.fixture(autouse=True)
def each_folder_is_loaded_once(monkeypatch):
    """Runs share a model if they load the same files in the same way."""

    def load(protocol, device):
        if not (files := folder_hashes({"model": protocol.model})):
            return worker.load(protocol, device)
        options = protocol.model_dump_json(exclude={"study", "n", "seed", "settings", "batch_size"})
        if (key := (bl.load, files["model"], options, device)) not in _LOADED:
            _LOADED[key] = worker.load(protocol, device)
        return _LOADED[key]

    monkeypatch.setattr(starting, "load", load)


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A current folder that holds the sample protocol, toy.toml, and the sample run, run-v2."""
    shutil.copy(SAMPLES / "toy.toml", tmp_path)
    shutil.copytree(SAMPLES / "run-v2", tmp_path / "run-v2")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return tmp_path


@pytest.fixture
def toy(here, model_folder):
    """The sample study, with the model that its protocol names in the current folder."""
    from toy_study import Toy

    shutil.copytree(model_folder, here / "tiny-model")
    return Toy


@pytest.fixture
def batches(toy, monkeypatch):
    """The batches that the main stage is given. Set `stop_after` to press Ctrl-C."""
    seen, measure = SimpleNamespace(items=[], stop_after=None), toy.measure

    def watched(self, model, batch, artifacts):
        if len(seen.items) == seen.stop_after:
            seen.stop_after = None
            raise KeyboardInterrupt
        seen.items.append(list(batch))
        return measure(self, model, batch, artifacts)

    monkeypatch.setattr(toy, "measure", watched)
    return seen


@pytest.fixture
def shipped_toy(toy, here, monkeypatch):
    """The sample study as though bridgelens shipped it, under the name `toy`."""
    monkeypatch.setitem(designs.STUDIES, "toy", toy.__name__)
    monkeypatch.setattr(designs, toy.__name__, toy, raising=False)
    (here / "toy.toml").write_text((here / "toy.toml").read_text().replace("toy_study:Toy", "toy"))


@pytest.fixture(scope="session")
def parser():
    """Typer would build it again for each command."""
    return get_command(app.app)


@pytest.fixture
def command(parser, capsys, monkeypatch):
    """Give a command, check its exit status, and get all that it printed."""
    monkeypatch.setattr(app, "app", parser)

    def give(*args, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            app.main([str(arg) for arg in args])
        out, err = capsys.readouterr()
        assert stop.value.code == status, out + err
        return out + err

    return give


@pytest.fixture(scope="session")
def unbroken(model_folder, tmp_path_factory):
    """The rows of a plain run of toy.toml."""
    folder = tmp_path_factory.mktemp("unbroken")
    file = shutil.copy(SAMPLES / "toy.toml", folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", sys.path.copy())
        run = experiments.run(file, model=model_folder, out=folder / "out", progress=False)
    return run.trials["main"]


@pytest.fixture
def assert_unbroken(unbroken, toy, here):
    """Check a folder's rows, as `Run` and as any Parquet reader see them, against a plain run."""

    def check(out="out"):
        on_disk = pd.concat(map(pd.read_parquet, sorted((here / out).glob("trials/*main*"))))
        for rows in (experiments.Run(out).trials["main"], on_disk.reset_index(drop=True)):
            pd.testing.assert_frame_equal(rows, unbroken, atol=1e-4)

    return check


@pytest.fixture
def snapshot(here):
    """Every file and folder under the current one, with its content."""
    return lambda: {path: path.is_file() and path.read_bytes() for path in here.rglob("*")}
