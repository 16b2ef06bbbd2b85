"""Coming back to a probe's run: to finish it, or to apply its probe."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pinned
import pytest
import tiny

import bridgelens as bl
from bridgelens import experiments
from bridgelens.experiments import probe_resuming
from bridgelens.experiments.sources import Source

QUICK = {"sites": "hook_embed", "controls": 1, "baselines": False, "erase": 0, "progress": False}
CUES = ["apple", "river"] * 20
DATA = pd.DataFrame({"text": [f"{cue} {n} tower" for n, cue in enumerate(CUES)], "word": CUES})


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, model_folder):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model_folder, "tiny-model")


def test_apply_scores_as_the_run_would_from_anywhere(command, monkeypatch):
    data = DATA.assign(label=DATA["word"] == "apple")
    data.to_csv("d.csv")
    experiments.probe("d.csv", span="word", model="tiny-model", out="runs/a", **QUICK)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    data.assign(label=[None, None, False, *data["label"][3:]]).to_json("d.json", orient="records")
    printed = command("apply", "../runs/a", "d.json")
    assert f"Accuracy on 38 examples with labels, of 40: {37 / 38:.1%}" in printed
    assert pd.read_csv("predictions.csv")["predicted"].tolist() == data["label"].tolist()

    shutil.rmtree("../tiny-model")
    assert "which is not here" in command("apply", "../runs/a", "d.json", status=1)
    with pytest.raises(bl.BridgelensError, match="none of the probe's classes"):
        experiments.apply_probe("../runs/a", DATA.assign(label=1))


def test_tables_of_one_size_get_their_own_folders_and_a_classifier_means_classes():
    options = {"model": tiny.chat_model(), "probes": "logistic", **QUICK}
    data = DATA.assign(label=[0, 0.5, 1, 1] * 10)
    first, second = (experiments.probe(d, **options) for d in (data, data[::-1]))
    assert first.folder != second.folder and first.study.task == "classification"
    with pytest.raises(bl.BridgelensError, match=r"held in Python.* model="):
        experiments.apply_probe(first.folder, data)


def test_a_run_goes_on_when_only_its_description_is_worded_otherwise():
    for name in ("a.csv", "b.csv"):
        DATA.to_csv(name)
    options = {"label": "word", "model": "tiny-model", "probes": "ridge", **QUICK}
    first, second = (experiments.probe(name, **options) for name in ("a.csv", "b.csv"))
    assert first.folder == second.folder != experiments.probe("b.csv", seed=1, **options).folder


@pytest.mark.parametrize("out", [[], ["--out", "runs/probe-old"]])
def test_the_first_releases_command_finishes_its_run(command, tmp_path, out):
    Path("runs").mkdir()
    folder = pinned.stored_run("probe", tmp_path).rename("runs/probe-old")
    examples = experiments.Run(folder).trials["examples"]
    examples[["text", "label"]].to_csv("d.csv", index=False)
    # The sample's weights are not kept, so it is taken for a run of ours with no rows yet.
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["fingerprint"] = bl.load("tiny-model")._hash({})
    (folder / "manifest.json").write_text(json.dumps(manifest))
    shutil.rmtree(folder / "trials")

    given = ["probe", "d.csv", "--model", "tiny-model", "--site", "blocks.1.hook_resid_post"]
    given += ["--probe", "logistic", "--controls", 2, *out]
    assert "no baselines" in command(*given)
    pd.testing.assert_frame_equal(experiments.Run(folder).trials["examples"], examples)
    assert "already holds every row" in command(*given)
    if out:
        assert "seed: 0 -> 1" in command(*given, "--seed", 1, status=1)


def test_the_first_release_named_an_arrays_rows_by_line_and_its_columns_in_words():
    Path("d.json").write_text(json.dumps({"v": [1], "data": [{"a": 1}, {"a": 2}]}, indent=1))
    assert probe_resuming._lines(Source("d.json")) == {1: 6, 2: 9}
    source = "d.csv has 8 examples of 'gold'. The column 'word' says where to probe. Types are..."
    expected = {"label": "gold", "span": "word"}, "parts of texts"
    assert probe_resuming.fitted_on({"source": source}) == expected
