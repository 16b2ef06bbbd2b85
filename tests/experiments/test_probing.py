import csv
import random

import pandas as pd
import pytest
import tiny

import bridgelens as bl
from bridgelens import probes
from bridgelens.experiments import Run, cli

LABELS = {"apple": "<script>", "river": "=1+1", "tower": "NA"}
SITES = ["hook_embed", *(f"blocks.{layer}.hook_resid_post" for layer in range(3))]


def write(path, labels=LABELS, seed=0):
    """The label is the word before the span, so the span's embedding cannot hold it."""
    rng, words = random.Random(seed), tiny.WORDS.split()[-40:-10]
    rows = []
    for number in range(300):
        cue, span = rng.choice(list(labels)), rng.choice(words)
        rows.append([f"{cue} {span} <|im_end|> {number}", span, labels[cue]])
    with path.open("w", newline="", encoding="utf-16") as file:
        csv.writer(file, delimiter=";").writerows([["My data"], ["Text", "Span", "Label"], *rows])
    return path


def command(*args):
    with pytest.raises(SystemExit) as stop:
        cli.main([str(arg) for arg in args])
    return stop.value.code


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("probing")
    tiny.save(home / "model", "gpt2")
    write(home / "data.csv")
    return home


def probe(home, *args, file="data.csv", out="run"):
    return command("probe", home / file, "--model", home / "model", "--out", home / out, *args)


@pytest.fixture(scope="module")
def run(home):
    assert probe(home, "--controls", 2) == 0
    return Run(home / "run")


def test_the_command_finds_a_label_where_it_is_and_not_where_it_cannot_be(run):
    estimates = pd.read_csv(run.folder / "estimates.csv").set_index(["condition", "measure"])
    assert list(estimates["site"].dropna().unique()) == SITES
    for kind in ("logistic", "mlp"):
        assert estimates.loc[(f"{kind} hook_embed", "selectivity"), "high"] < 0
        assert estimates.loc[(f"{kind} {SITES[1]}", "accuracy"), "low"] > 0.8
    assert estimates.loc[("commonest label of the type", "accuracy"), "estimate"] < 0.55
    assert run.report.gates["passed"].tolist() == [True] * 3


def test_the_estimates_and_the_saved_probe_equal_those_of_the_python_calls(home, run):
    examples = run.trials["examples"]
    at = list(zip(examples["start"], examples["stop"], strict=True))
    found = probes.collect(bl.load(home / "model"), examples["text"], SITES, at=at, literal=True)
    swept = probes.sweep(found, examples["label"], types=examples["type"], controls=2)
    columns = ["site", "measure", "estimate", "low", "high"]
    ours = run.estimates.query("probe == 'logistic'")
    assert ours[columns].to_numpy().tolist() == swept.table[columns].to_numpy().tolist()

    site, result = swept.best()
    assert site in run.report.finding
    saved = probes.load(run.folder / f"{site}.safetensors")
    assert saved.predict(found[site]).tolist() == result.probe.predict(found[site]).tolist()


def test_baselines_count_what_training_labels_alone_would_get(run):
    examples = run.trials["examples"]
    train, test = (examples[examples["split"] == part] for part in ("train", "test"))
    commonest = max(LABELS.values(), key=list(train["label"]).count)
    found = run.estimates.set_index("condition").loc["commonest label", "estimate"]
    assert found == pytest.approx(list(test["label"]).count(commonest) / len(test))


def test_the_report_is_written_again_without_the_model_or_the_file(run, monkeypatch):
    page = run.folder / "report.html"
    before = page.read_text(encoding="utf-8")
    page.unlink()
    monkeypatch.setattr(bl, "load", None)
    assert command("report", run.folder) == 0
    assert page.read_text(encoding="utf-8") == before
    assert "&lt;script&gt;" in before and "<script>" not in before


def test_the_same_command_makes_up_a_lost_shard(home, run):
    before = (run.folder / "estimates.csv").read_text()
    max(run.folder.glob("trials/probes.*"), key=lambda path: path.stat().st_size).unlink()
    assert probe(home, "--controls", 2) == 0
    assert (run.folder / "estimates.csv").read_text() == before


def test_a_changed_file_does_not_resume(home, run, capsys):
    (home / "other").mkdir()
    write(home / "other" / "data.csv", seed=1)
    assert probe(home, "--controls", 2, file="other/data.csv") == 1
    assert "holds another run" in capsys.readouterr().err


def test_a_sample_without_types_says_that_its_control_is_weak(home):
    lines = [f"{word} {number},{word}" for number in range(40) for word in ("apple", "river")]
    (home / "plain.csv").write_text("\n".join(["text,label", *lines]))
    options = ["--n", 50, "--probe", "ridge", "--site", SITES[1], "--pool", "mean"]
    assert probe(home, *options, file="plain.csv", out="plain") == 0
    run = Run(home / "plain")
    assert len(run.trials["examples"]) == 50
    assert "a weak control" in run.report.finding
    assert run.report.gates.set_index("gate")["passed"].to_dict()["test groups"] is False


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--probe", "svm"], "'logistic'"),
        (["--n", 301], "there are 300 texts"),
        (["--n", 4], "too few groups"),
        (["--groups", "label"], "too few groups"),
        (["--label", "tag"], "no column 'tag'"),
        (["--site", "blocks.7.hook_resid_post"], "no site"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_no_folder(home, capsys, options, message):
    assert probe(home, *options, out="refused") == 1
    assert message in capsys.readouterr().err
    assert not (home / "refused").exists()


def test_one_class_is_refused(home, capsys):
    write(home / "one.csv", {"apple": "fruit"})
    assert probe(home, file="one.csv", out="refused") == 1
    assert "only one class, 'fruit'" in capsys.readouterr().err
