"""The R/U/S/I evaluation: its command, its settings and its report."""

import re
from unittest import mock
from xml.etree import ElementTree

import every_model
import pandas as pd
import pytest
import tiny
import torch
import transformers
from features import SHIPPED

from bridgelens import experiments
from bridgelens.designs.conflict.materials import deal
from bridgelens.designs.rusi import Rusi
from bridgelens.experiments.cli.app import main
from bridgelens.experiments.reporting import pages

FEATURES = [
    "spatialization",
    "excerption",
    "analog-i",
    "metaphor-me",
    "narratization",
    "conciliation",
]
CELLS = [*((name, condition) for name in FEATURES for condition in "RUS"), ("integration", "I")]
SMALL = [
    "probe_cases=8",
    "injection=false",
    "curve_cases=2",
    "narratization.narrative_tokens=3",
    "narratization.depths=1",
    "conciliation.curve_items=2",
    "conciliation.site_items=2",
    "depths=1",
    "randoms=1",
    "conciliation.probe_items=8",
    "conciliation.depths=1",
    "conciliation.attempts=2",
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Random weights. Each answer is one token, or its length would outweigh any patch."""
    scenes = [s for m in SHIPPED.values() for case in m._sample(288, 0) for s in case.scenes]
    options = {f" {option}" for item in deal((), 200, 1, 0).items for option in item.options}
    answers = sorted(options | {scene.questions[0][1] for scene in scenes})
    texts = [" ".join(scene.turns) for scene in scenes]
    tokenizer = tiny.tokenizer().train_new_from_iterator(
        [*texts, *answers, "Yes", "No"], 9000, show_progress=False
    )
    assert all(len(tokenizer.tokenize(answer)) == len(answer.split()) for answer in answers)
    stock = tiny.hf("gpt2", vocab_size=len(tokenizer), tie_word_embeddings=False)
    with torch.no_grad():
        for block in stock.transformer.h:  # Sharp attention lets one token sway an answer.
            block.attn.c_attn.weight *= 5
    folder = tmp_path_factory.mktemp("model")
    stock.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def command(model, out, *flags, status=0):
    settings = ["--n", "16", *(word for setting in SMALL for word in ("--set", setting))]
    with pytest.raises(SystemExit) as stop:
        main(["run", "rusi", "--model", str(model), "--out", str(out), *settings, *flags])
    assert stop.value.code == status
    return out


def table(folder):
    return pd.read_csv(folder / "verdicts.csv").set_index(["feature", "condition"])


@pytest.fixture(scope="module")
def ungated(model, tmp_path_factory):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # As in the tests, whose rows must round as these do.
    with mock.patch.dict(pages._TEMPLATES.filters, data_url=lambda figure: "data:,"):
        out = command(model, tmp_path_factory.mktemp("runs") / "ungated", "--no-gates")
    torch.set_num_threads(threads)
    return out


def test_verdicts_csv_has_a_row_for_each_cell(ungated):
    header = (ungated / "verdicts.csv").read_text().splitlines()[0]
    assert header == "feature,condition,verdict,estimate,low,high,reason,contrast,smallest,unit,n"
    found = table(ungated)
    assert found.index.tolist() == CELLS and found["reason"].notna().all()
    assert "by definition" not in set(found["verdict"])
    bounded = found.dropna(subset="low")
    assert len(bounded) >= 6 and bounded["estimate"].between(bounded["low"], bounded["high"]).all()


def test_a_random_model_is_tested_in_every_cell_and_uses_nothing(ungated):
    found = table(ungated)["verdict"]
    assert "not testable" not in set(found)
    used = found.drop("R", level="condition")
    assert "supported" not in set(used)
    made = experiments.Run(ungated).trials["conciliation-commitments"]
    assert made["kept"].all() and not made["own"].all()
    # There are answers that a patch could move.
    trials = experiments.Run(ungated).trials
    patches = pd.concat([rows for stage, rows in trials.items() if stage.endswith("-patch")])
    assert patches["subspace"].abs().max() > 0.05


def test_the_report_opens_with_the_matrix_and_folds_each_cells_evidence(ungated):
    page = re.sub(r'src="data:[^"]+"', "", (ungated / "report.html").read_text())
    top, *parts = page.split('<details class="part">')
    assert top.count("<table") == top.count('<table class="matrix">') == 1 and "<h2" not in page
    links = re.findall(r'<td[^>]*><a href="#([\w-]+)">([^<]+)<small>([^<]+)', top)
    assert [verdict for _, verdict, _ in links] == table(ungated)["verdict"].tolist()
    for (anchor, verdict, detail), (feature, condition) in zip(links, CELLS, strict=True):
        (part,) = [one for one in parts if f'id="{anchor}"' in one]
        assert part.startswith(f"<summary>{feature}, {condition}")
        assert f"<p>{verdict.capitalize()}: " in part and "<table" in part
        unit = "points of accuracy|of the log-odds gap"
        assert re.search(rf".+: .+\nthreshold [\d.]+ ({unit}); \d+ cases", detail)
    assert "What these criteria cannot show" in page and "conscious" not in page.lower()


def test_the_matrix_is_exported_with_every_verdict(ungated):
    verdicts = table(ungated)["verdict"].tolist()
    drawn = [node.text for node in ElementTree.parse(ungated / "matrix.svg").iter() if node.text]
    assert [text for text in drawn if text in verdicts] == verdicts
    assert re.findall(r"\\textbf\{(.+?)\}", (ungated / "matrix.tex").read_text()) == verdicts
    assert (ungated / "matrix.pdf").read_bytes().startswith(b"%PDF")


def test_a_feature_runs_singly_with_the_same_rows_and_is_gated(model, ungated, tmp_path):
    single = command(model, tmp_path / "single", "--feature", "Metaphor me")
    unbarred = command(model, tmp_path / "unbarred", "--feature", "Metaphor me", "--no-gates")
    found = table(single)
    assert found.index.tolist() == [*(("metaphor-me", c) for c in "RUS"), ("integration", "I")]
    assert found["verdict"].tolist() == ["not testable"] * 4
    assert "under the 80%" in found["reason"].iloc[0] and "analog-i" in found["reason"].iloc[3]
    alone, together = (experiments.Run(folder).trials for folder in (unbarred, ungated))
    assert set(alone) == {
        f"metaphor-me-{s}"
        for s in ("gate", "probe", "layers", "patch", "sham", "renamed", "site", "controls")
    }
    for stage, rows in alone.items():
        pd.testing.assert_frame_equal(rows, together[stage])


def test_an_unknown_feature_lists_the_known_ones(model, tmp_path, capsys):
    command(model, tmp_path / "out", "--feature", "memory", status=1)
    said = " ".join(capsys.readouterr().err.split())
    assert "no feature 'memory'" in said and ", ".join(FEATURES) in said


def test_stored_thresholds_in_probability_carry_over_only_at_their_defaults():
    stored = {"probe": 0.2, "patch": 0.05, "mask": 0.05, "share": 0.25}
    assert Rusi(smallest=stored) == Rusi(smallest={"probe": 0.2})
    with pytest.raises(ValueError, match=r"`patch` was a change in probability.* set `gap`"):
        Rusi(smallest=stored | {"patch": 0.1})


def test_a_feature_in_place_of_a_file_points_to_items(model, tmp_path, capsys):
    command(model, tmp_path / "out", "--feature", "pairs.csv", status=1)
    assert "--items pairs.csv" in capsys.readouterr().err


def test_a_partial_table_keeps_the_evaluations_own_defaults():
    study = Rusi(narratization={"samples": 2}, conciliation={"randoms": 1})
    assert study.narratization == Rusi().narratization.model_copy(update={"samples": 2})
    assert (study.conciliation.depths, study.conciliation.randoms) == (3, 1)


def test_on_a_hybrid_the_cells_that_need_a_mask_say_so(model, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    stock = every_model.build(
        "qwen3_5_text",
        vocab_size=len(tokenizer),
        num_hidden_layers=2,
        layer_types=every_model.HYBRID["layer_types"][:2],
    )
    stock.save_pretrained(tmp_path / "hybrid"), tokenizer.save_pretrained(tmp_path / "hybrid")
    flags = "--no-gates", "--feature", "excerption", "--set", "smallest.gap=1e-9"
    found = table(command(tmp_path / "hybrid", tmp_path / "run", *flags))
    verdict, reason = found.loc[("excerption", "U"), ["verdict", "reason"]]
    assert verdict == "not testable" and "needs a Mask edge, but this model's recurrent" in reason
    assert found.loc[("excerption", "S"), "n"] > 0
