"""A run folder of every shipped study, as format 1 stored it, still says all that it said.

The runs are as small as they can be, on tiny models. Never write them again: migrate them.
"""

import pandas as pd
import pinned
import pytest

from bridgelens import designs, experiments


@pytest.mark.draws
@pytest.mark.parametrize("study", designs.STUDIES)
def test_a_stored_run_gives_the_same_estimates_gates_verdicts_and_finding(study, tmp_path, command):
    folder = pinned.stored_run(study, tmp_path)
    stored = {file: pd.read_csv(file) for file in folder.glob("*estimates.csv")}
    assert len(stored) == 1 + (study == "ownership")  # That one has outside labels too.
    for file in stored:
        file.unlink()

    command("report", folder)
    assert (folder / "report.html").is_file()
    for file, table in stored.items():
        assert table["estimate"].notna().any()
        # The samples are older than some of the release's notes and figures. The pins hold those.
        compared = table.columns.difference(["note", "paper", "paper_source"])
        pd.testing.assert_frame_equal(pd.read_csv(file)[compared], table[compared], atol=1e-3)
    said = pinned.said_by(experiments.Run(folder))
    assert list(pinned.differences(said, pinned.read(f"stored/{study}"))) == []
