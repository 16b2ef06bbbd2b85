"""The manual's examples run, and its links lead somewhere."""

import re
import runpy
from importlib import import_module
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = ROOT / "docs" / "examples"


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), flags=re.M | re.S)


@pytest.mark.real
@pytest.mark.parametrize(
    "path", [*filter(python_blocks, PAGES), *sorted(EXAMPLES.glob("*.py"))], ids=lambda p: p.name
)
def test_an_example_runs_and_shows_something(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if path.suffix == ".md":  # As a file, because nnsight reads the source of a trace.
        script = tmp_path / f"{path.stem}_page.py"
        script.write_text("\n".join(python_blocks(path)))
        path = script
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.real
def test_the_notebook_runs_and_draws():
    notebook = nbformat.read(EXAMPLES / "sweep.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600).execute()
    shown = [
        kind for c in notebook.cells for o in c.get("outputs", []) for kind in o.get("data", {})
    ]
    assert shown.count("image/png") == 2 and "image/svg+xml" in shown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_results_stay_short():
    lines = (ROOT / "docs" / "results.md").read_text().splitlines()
    assert len(lines) <= 300
    assert [line for line in lines if len(line) > 150] == []


@pytest.mark.parametrize(
    "package", ["", ".stats", ".probes", ".experiments", ".designs", ".designs.channels"]
)
def test_the_manual_covers_every_public_name(package):
    module = import_module(f"bridgelens{package}")
    manual = "\n".join(page.read_text() for page in PAGES)
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", manual, flags=re.S))
    named = set(re.findall(r"\w+", code))
    assert [name for name in module.__all__ if not (getattr(module, name) and name in named)] == []
