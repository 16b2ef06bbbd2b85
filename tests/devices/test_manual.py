"""The manual's examples and recipes print what their pages state when the model is on a device."""

from pathlib import Path

import manual
import pytest
from on_devices import KIND, needs_a_device

pytestmark = [needs_a_device, pytest.mark.real]
ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "docs" / "interventions.md", ROOT / "docs" / "probes.md"]
PAGES += sorted((ROOT / "docs" / "recipes").glob("*.md"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_prints_what_it_states(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert manual.check_examples(page, tmp_path)["model"].device.type == KIND
