"""Runs on models whose templates think, print the date, or insist that roles alternate."""

import datetime
import json
import time
import tomllib
from pathlib import Path
from zipfile import ZipFile

import pandas as pd
import pytest
import templates
import tiny
import torch

import bridgelens as bl
from bridgelens import designs, experiments
from bridgelens.designs import Stage
from bridgelens.designs.chats import answering
from bridgelens.experiments.config import protocol
from bridgelens.experiments.execution import progress
from bridgelens.models import template

SAMPLE = Path(__file__).with_name("samples") / "shipped-v1.zip"
SMALL = {"conditions": ["no-link", "link-w2"], "questions": ["rule"]}


def loaded(source, **options):
    return bl.load(tiny.hf("qwen3"), tokenizer=templates.tokenizer(source), **options)


def run(model, out, **options):
    options = {"n": 2, "settings": SMALL, "progress": False} | options
    return experiments.run("ownership", model=model, out=out, **options)


@pytest.mark.parametrize("name", sorted(designs.STUDIES.keys() - {"probe"}))
def test_every_study_runs_where_roles_must_alternate(name):
    with ZipFile(SAMPLE) as archive:
        settings = json.loads(archive.read(f"{name}/manifest.json"))["protocol"]["settings"]
    study = getattr(designs, designs.STUDIES[name])(**settings)
    assert study.reads_replies
    model, fitted, made = loaded(templates.SPACE_BEFORE_REPLY), {}, 0
    for stage in study.stages(2, 0):
        rows = stage.rows(model, stage.items, fitted) if len(stage.items) else []
        made += len(rows)
        if stage.fit:
            fitted[stage.name] = stage.fit(pd.DataFrame(rows), fitted)
    assert made


def test_a_study_turns_thinking_off_says_so_and_leaves_a_held_model_alone(tmp_path, capsys):
    model = loaded(templates.MAY_THINK)
    found = run(model, tmp_path / "found")
    assert "Thinking is turned off (enable_thinking = false)" in capsys.readouterr().err
    assert "Thinking is turned off" in (tmp_path / "found" / "report.html").read_text()
    assert model.chat_template_kwargs == {}

    asked = run(model, tmp_path / "asked", chat_template_kwargs={"enable_thinking": False})
    assert asked.cautions == []
    assert asked.estimates.equals(found.estimates)
    on = run(loaded(templates.MAY_THINK.replace("enable_thinking", "other")), tmp_path / "on")
    assert not on.estimates.equals(found.estimates)


def test_a_switch_that_stops_thinking_by_being_true_is_found():
    source = tiny.TEMPLATE + "{% if add_generation_prompt and not no_think %}<think>{% endif %}"
    for given in ({}, {"no_think": True}):
        model = answering(loaded(source, chat_template_kwargs=given))
        assert model.chat_template_kwargs == {"no_think": True}


def test_a_study_stops_before_any_row_if_the_model_must_think(tmp_path):
    eager = tiny.hf("qwen3", vocab_size=1000)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<think>"])
    favoured = 1e4 * (torch.arange(1000) == tokenizer.convert_tokens_to_ids("<think>"))
    eager.lm_head.register_forward_hook(lambda module, args, logits: logits + favoured)
    causes = {
        "opens a think block": loaded(templates.ALWAYS_THINKS),
        "starts to think": bl.load(eager, tokenizer=tokenizer),
        "turns thinking on": loaded(
            templates.MAY_THINK, chat_template_kwargs={"enable_thinking": True}
        ),
    }
    for cause, model in causes.items():
        with pytest.raises(bl.BridgelensError, match=cause):
            run(model, tmp_path)
        assert not list(tmp_path.glob("trials/*"))
    assert answering(loaded(templates.CHANNELS)).chat_template_kwargs == {}


def test_a_run_that_resumes_tomorrow_keeps_its_date(toy, batches, here, monkeypatch):
    seen = []
    monkeypatch.setattr(toy, "calibrate", lambda _, model, batch, __: [{"score": 0.0}] * len(batch))
    measure = toy.measure
    monkeypatch.setattr(
        toy,
        "measure",
        lambda self, model, *rest: seen.append(model.date) or measure(self, model, *rest),
    )
    batches.stop_after = 1
    with pytest.raises(KeyboardInterrupt):
        experiments.run("toy.toml", out="out", progress=False)

    class Tomorrow(datetime.date):
        @classmethod
        def today(cls):
            return seen[0] + datetime.timedelta(1)

    monkeypatch.setattr(template, "datetime", type("Clock", (), {"date": Tomorrow}))
    assert bl.load("tiny-model").date > seen[0]
    with pytest.raises(bl.BridgelensError, match=f'date: "{seen[0]}" -> "2020-01-01"'):
        experiments.run("toy.toml", out="out", date="2020-01-01", progress=False)
    assert experiments.run("toy.toml", out="out", progress=False).manifest.date == str(seen[0])
    assert len(seen) > 2
    assert set(seen) == {seen[0]}


def test_every_shipped_protocol_fixes_a_date_that_only_a_chosen_one_overrides(tmp_path):
    assert all(protocol.read(name)[0].date for name in protocol.list_shipped())
    undated, dated = (loaded(templates.CHANNELS, date=date) for date in (None, "2020-02-02"))
    first, second = run(undated, tmp_path / "a"), run(dated, tmp_path / "b")
    assert (first.manifest.date, second.manifest.date) == ("2026-01-31", "2020-02-02")
    assert not first.estimates.equals(second.estimates)


@pytest.mark.parametrize("given", ["enable_thinking=false", '{"enable_thinking": false}'])
def test_the_flags_and_a_file_give_the_same_protocol(command, here, given):
    shown = command("show", "ownership", "--date", "2027-03-04", "--chat-template-kwargs", given)
    assert tomllib.loads(shown)["chat_template_kwargs"] == {"enable_thinking": False}
    (here / "own.toml").write_text(shown.replace('"2027-03-04"', "2027-03-04"))
    assert command("show", "own.toml") == shown


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--date", "tomorrow", "2026-01-31"),
        ("--chat-template-kwargs", "enable_thinking", "KEY=VALUE"),
        ("--chat-template-kwargs", "enable_thinking=False", "Write true or false"),
        ("--chat-template-kwargs", "{enable_thinking}", "not JSON"),
    ],
)
def test_a_bad_flag_is_refused_with_its_fix(command, flag, value, message):
    assert message in command("show", "ownership", flag, value, status=1)


def test_progress_moves_within_a_batch_and_within_a_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LOG_LINES", 0.001)
    lines, moved = [], []
    monkeypatch.setattr(progress, "inform", lambda words, shown: lines.append(words))
    stock = tiny.hf("qwen3")
    model = bl.load(stock, tokenizer=tiny.tokenizer())

    def wait_for_news(*_):
        if (tmp_path / "manifest.json").exists():
            count = len(lines) + 2
            while len(lines) < count:
                time.sleep(0.001)
            moved.append(lines[-1])

    for block in stock.model.layers:
        block.register_forward_hook(wait_for_news)
    run(model, tmp_path, n=8, batch_size=4, progress=True)
    read = [int(line.split()[-3].replace(",", "")) for line in moved]
    assert read[0] > 0
    assert read == sorted(set(read))
    assert {line.split()[1] for line in moved} > {"0/8,", "4/8,", "5/8,"}


def test_the_time_left_counts_all_of_a_long_first_batch(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    bar = progress.Bar("episodes", 50, 48, progress.Clock([], 0))
    now[0] = 1800
    assert bar.status(1000) == (2, "episodes: 2/50, 1,000 tokens read")
    bar.advance(16, 1000)
    assert "18/50, 1:00:00 left" in bar.status(0)[1]
    assert "26/50, 0:30:00 left" in bar.status(500)[1]


def test_the_whole_time_left_counts_later_stages_and_runs_and_drops_with_a_skip(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    stages = [Stage(name, range(10), None, cost=cost) for name, cost in {"a": 1, "b": 3}.items()]
    clock = progress.Clock(stages, runs_after=1)
    clock.reach(0, 0)
    now[0] = 120
    clock.advance(2)
    assert " 78 min" in str(clock)
    clock.reach(1, 0)
    assert " 70 min" in str(clock)
