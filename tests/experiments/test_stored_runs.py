"""A run folder of every shipped study, as format 1 stored it, still gives its estimates.

The runs are as small as they can be, on tiny models. Never write them again: migrate them.
"""

from pathlib import Path
from zipfile import ZipFile

import pandas as pd
import pytest

from bridgelens import designs

SAMPLE = Path(__file__).with_name("samples") / "shipped-v1.zip"


@pytest.mark.parametrize("study", designs.STUDIES)
def test_a_stored_run_gives_the_same_estimates_and_a_report(study, tmp_path, command):
    with ZipFile(SAMPLE) as archive:
        archive.extractall(tmp_path, [n for n in archive.namelist() if n.startswith(f"{study}/")])
    folder = tmp_path / study
    stored = {file: pd.read_csv(file) for file in folder.glob("*estimates.csv")}
    assert len(stored) == 1 + (study == "ownership")  # That one has outside labels too.
    for file in stored:
        file.unlink()

    command("report", folder)
    assert (folder / "report.html").is_file()
    for file, table in stored.items():
        assert table["estimate"].notna().any()
        compared = ["condition", "measure", "estimate", "n"]
        pd.testing.assert_frame_equal(pd.read_csv(file)[compared], table[compared], atol=1e-3)
