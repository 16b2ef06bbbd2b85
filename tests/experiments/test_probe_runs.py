"""Coming back to a probe's run: to finish it, or to apply its probe."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import tiny
from safetensors.torch import load_file, save_file

import bridgelens as bl
from bridgelens import experiments
from bridgelens.experiments.cli import main
from bridgelens.experiments.store.earlier_results import read_probe_columns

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


def test_the_same_command_finds_its_folder_again():
    DATA.to_csv("d.csv")
    options = {"label": "word", "model": "tiny-model", "probes": "ridge", **QUICK}
    first, again, other = (experiments.probe("d.csv", seed=k, **options) for k in (0, 0, 1))
    assert first.folder == again.folder != other.folder


def test_a_probe_is_applied_to_other_weights_only_when_that_is_asked_for(command):
    DATA.assign(label=CUES, span=CUES).to_csv("d.csv")
    options = {"model": "tiny-model", "probes": "ridge", **QUICK}
    experiments.probe("d.csv", out="run", **options)
    shutil.copy("run/hook_embed.safetensors", "copy")
    copied = ["copy", "d.csv", "--model", "tiny-model", "--site", "hook_embed", "--pool", "last"]
    command("apply", *copied)

    weights = load_file("tiny-model/model.safetensors")
    weights["model.embed_tokens.weight"] *= -1
    save_file(weights, "changed", {"format": "pt"})
    Path("changed").replace("tiny-model/model.safetensors")
    for given in (["run", "d.csv"], copied):
        assert "--allow-other-weights" in command("apply", *given, status=1)
    assert "40 examples: 0.0%" in command("apply", "run", "d.csv", "--allow-other-weights")


def test_a_loaded_model_renders_chats_as_the_run_did():
    model = bl.load(tiny.hf(), tokenizer=tiny.tokenizer("{{ mood }}" + tiny.TEMPLATE))
    chats = [[{"role": "user", "content": text}] for text in DATA["text"]]
    data = pd.DataFrame({"chat": chats, "label": range(40)})
    options = QUICK | {"sites": "blocks.1.hook_resid_post", "chat_template_kwargs": {"mood": "Kim"}}
    run = experiments.probe(data, model=model, task="regression", **options)
    tested = run.trials["examples"]["split"] == "test"
    applied = experiments.apply_probe(run.folder, data, model=model)["predicted"][tested]
    assert list(applied) == pytest.approx(list(run.trials["probes"]["predicted"][0]), abs=1e-3)


def test_apply_repeats_the_warning_that_a_threshold_flagged_too_much(command):
    def write(name, words, labels):
        texts = [f"{n} {name} {word}" for n, word in enumerate(words)]
        pd.DataFrame({"text": texts, "label": labels}).to_csv(f"{name}.csv", index=False)

    write("train", CUES * 5, [1, 0] * 100)
    write("alike", CUES, [1, 0] * 20)
    write("shifted", ["apple"] * 10, 0)
    flags = "--model tiny-model --site hook_embed --probe ridge --no-baselines --erase 0"
    command("probe", "train.csv", "--test", "alike.csv", "--out", "good", *flags.split())
    assert "may not keep its rate" not in command("apply", "good", "alike.csv")

    tests = "--test alike.csv --test shifted.csv --out bad"
    trained = command("probe", "train.csv", *tests.split(), *flags.split())
    (warning,) = (line for line in trained.splitlines() if "shifted.csv. On such data" in line)
    assert "for 5% false positives flagged 100" in warning
    shutil.copy("bad/hook_embed.safetensors", "copy")
    for given in ("bad", "copy --model tiny-model --site hook_embed --pool last"):
        assert warning in command("apply", *given.split(), "alike.csv")


def test_the_terminal_leads_with_the_finding_and_leaves_the_table_to_the_report(command, capsys):
    DATA.assign(label=CUES, span=CUES).to_csv("d.csv")
    flags = "d.csv --model tiny-model --probe ridge --no-baselines --erase 0 --out run"
    with pytest.raises(SystemExit):
        main(["probe", *flags.split()])
    printed = capsys.readouterr().out.strip()
    assert printed.startswith("The ridge probe does best on validation at hook_embed.\n")
    assert len(printed.splitlines()) < 20 and "test groups" in printed  # a gate that failed
    assert "blocks.2" not in printed and "blocks.2" in command("report", "run")


def test_the_first_release_named_its_columns_in_words():
    source = "d.csv has 8 examples of 'gold'. The column 'word' says where to probe. Types are..."
    expected = {"label": "gold", "span": "word"}, "parts of texts"
    assert read_probe_columns({"source": source}) == expected


@pytest.mark.draws
def test_a_monitor_is_trained_on_one_file_and_tested_on_several(command):
    def chats(name, words, count):
        rows = [
            (f"{'tower ' * (n % 5)}{word} {n} {name}", "fruit" if word == "apple" else "other")
            for n, word in enumerate(words * count)
        ]
        pd.DataFrame(rows, columns=["text", "label"]).to_csv(f"{name}.csv", index=False)

    chats("short", ["apple", "river", "queen"], 45)
    chats("near", ["apple", "river"], 15)
    chats("quiet", ["zebra"], 10)
    flags = "--test near.csv --test quiet.csv --positive Fruit --site hook_embed --controls 1"
    kinds = "--probe rolling --probe logistic --pool max --erase 2"
    printed = command(
        "probe",
        "short.csv",
        "--model",
        "tiny-model",
        "--out",
        "run",
        *flags.split(),
        *kinds.split(),
    )
    assert "AUROC for 'fruit' is 1" in printed
    run = experiments.Run("run")
    found = run.estimates.set_index(["condition", "measure"])["estimate"]
    assert found["test file 1", "auroc"] == 1 and pd.isna(found["test file 2", "auroc"])
    assert found["rolling hook_embed", "control_auroc"] < 0.9
    assert run.trials["transfer"][["train", "test"]].drop_duplicates().shape == (6, 2)
    page = Path("run/report.html").read_text()
    assert all(words in page for words in ("By length", "quiet.csv", "Training sets against"))
    applied = experiments.apply_probe("run", "near.csv")
    assert applied["predicted"].tolist() == applied["label"].tolist()
    assert bl.probes.load("run/hook_embed.safetensors").positive_ == "fruit"
