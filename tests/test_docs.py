"""The manual's examples print what it states, and its links lead somewhere."""

import re
import runpy
from importlib import import_module
from pathlib import Path

import manual
import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES += sorted((ROOT / "docs" / "tutorials").glob("*.md"))
RECIPES = sorted((ROOT / "docs" / "recipes").glob("*.md"))
"""test_recipes.py runs these."""
EXAMPLES = ROOT / "docs" / "examples"


@pytest.mark.real
@pytest.mark.parametrize(
    "page", [*filter(manual.examples, PAGES)], ids=lambda page: str(page.relative_to(ROOT))
)
def test_a_page_prints_what_it_states(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual.check_examples(page, tmp_path)


def page_that_states(folder, first, second):
    page = folder / "page.md"
    page.write_text(
        f"```python\nx = 0.25\nprint('share', x)\n```\n\n```output\n{first}\n```\n\n"
        "```python\nprint('unstated')\n```\n\n"
        f"```python\nprint('twice', 2 * x, sep='   ')\n```\n\n```output\n{second}\n```\n"
    )
    return page


@pytest.mark.parametrize("second", ["twice 0.5", "... 0.5"])
def test_a_right_result_passes(second, tmp_path):
    manual.check_examples(page_that_states(tmp_path, "share 0.25", second), tmp_path)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("share 0.26", "twice 0.5", "prints\nshare 0.25"),
        ("share 0.2", "twice 0.5", "prints\nshare 0.25"),
        ("share 0.25", "... 0.6", "prints\ntwice   0.5"),
        ("twice 0.5", "share 0.25", "prints\nshare 0.25"),
        ("share 0.25", "...", "states nothing"),
        ("share 0.25\n```\n```output\nmore", "twice 0.5", "follows no example"),
    ],
)
def test_a_wrong_result_fails(first, second, message, tmp_path):
    with pytest.raises(AssertionError, match=message):
        manual.check_examples(page_that_states(tmp_path, first, second), tmp_path)


@pytest.mark.real
@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda script: script.name)
def test_a_script_runs_and_shows_something(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.real
def test_the_notebook_runs_and_draws():
    notebook = nbformat.read(EXAMPLES / "sweep.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600).execute()
    shown = [
        kind for c in notebook.cells for o in c.get("outputs", []) for kind in o.get("data", {})
    ]
    assert shown.count("image/png") == 2 and "image/svg+xml" in shown


@pytest.mark.parametrize("page", PAGES + RECIPES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    assert manual.broken_links(page) == []


def test_a_broken_link_is_found(tmp_path):
    (tmp_path / "other.md").write_text("## The paper's `R/U` test\n```sh\n# comment\n```\n")
    good = ["#top", "other.md", "other.md#the-papers-ru-test", "https://example.org/#x"]
    bad = ["#the-papers-ru-test", "gone.md", "other.md#top", "other.md#comment"]
    page = tmp_path / "page.md"
    page.write_text("# Top\n" + " ".join(f"[text]({link})" for link in good + bad))
    assert manual.broken_links(page) == bad


@pytest.mark.parametrize(
    "package", ["", ".stats", ".probes", ".experiments", ".designs", ".designs.channels"]
)
def test_the_manual_covers_every_public_name(package):
    module = import_module(f"bridgelens{package}")
    text = "\n".join(page.read_text() for page in PAGES)
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, flags=re.S))
    named = set(re.findall(r"\w+", code))
    assert [name for name in module.__all__ if not (getattr(module, name) and name in named)] == []
