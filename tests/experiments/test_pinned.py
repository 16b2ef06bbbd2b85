"""Every shipped protocol gives its pinned rows and report on a tiny model."""

import pinned
import pytest

from bridgelens.experiments import protocol


@pytest.mark.parametrize("name", [n for n in protocol.shipped() if not n.endswith("-quick")])
def test_a_protocol_gives_its_pinned_rows_and_tables(name, tmp_path):
    assert list(pinned.differences(pinned.pin(name, tmp_path), pinned.read(name)))[:10] == []


@pytest.mark.parametrize("name", [f"plan/{name}" for name in protocol.shipped()])
def test_a_protocol_keeps_the_settings_and_items_by_which_runs_resume(name):
    assert list(pinned.differences(pinned.pin(name, None), pinned.read(name)))[:10] == []


def test_a_moved_number_a_changed_word_and_a_lost_row_are_noticed():
    pin = {"data": [[0.5, "own"], [None, "partner"]]}
    assert not list(pinned.differences({"data": [[0.50001, "own"], [None, "partner"]]}, pin))
    for data in (
        [[0.51, "own"], [None, "partner"]],
        [[0.5, "Own"], [None, "partner"]],
        [[0.5]],
        [[0.5, 0.1], [None, "partner"]],
    ):
        assert list(pinned.differences({"data": data}, pin))


@pytest.mark.parametrize(
    ("column", "value", "noticed"),
    [("aside_coef", 0.504, False), ("aside_coef", 0.52, True), ("shift", 0.504, True)],
)
def test_only_a_probes_weights_may_move_by_its_solvers_last_step(column, value, noticed):
    found, pin = ({"columns": [column], "data": [[[x]]]} for x in (value, 0.5))
    assert bool(list(pinned.differences(found, pin))) == noticed
