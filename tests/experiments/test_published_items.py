"""Items in the shapes of published benchmarks, and how their columns are read."""

import json
from pathlib import Path

import pandas as pd
import pytest
from item_files import WIDE, planned, saved

from bridgelens import BridgelensError, experiments
from bridgelens.experiments.config import protocol
from bridgelens.experiments.datasets import items


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


QUIZ = [
    (
        "Which is a tree?",
        ["the old oak by the gate", 'it\'s a "rose"', "a, b", "moss " * 12 + "x"],
        0,
    ),
    ("Which can fly?", ["cow", "eel", "ant", "owl"], 3),
]
ASKED = [(question, tuple(options), f"({'ABCD'[at]})") for question, options, at in QUIZ]
LETTERS = list("ABCD")
SHAPES = {
    "hub ARC": lambda q, o, at: {
        "question": q,
        "choices": {"text": o, "label": LETTERS},
        "answerKey": LETTERS[at],
    },
    "ARC": lambda q, o, at: {
        "question": {
            "stem": q,
            "choices": [{"text": x, "label": str(n)} for n, x in enumerate(o, 1)],
        },
        "answerKey": str(at + 1),
    },
    "hub MMLU": lambda q, o, at: {"question": q, "choices": o, "answer": at},
    "from 1": lambda q, o, at: {"question": q, "choices": o, "answer": at + 1},
    "AGIEval": lambda q, o, at: {
        "passage": None,
        "question": q,
        "options": [f"({letter}){x}" for letter, x in zip(LETTERS, o, strict=True)],
        "label": LETTERS[at],
        "answer": None,
    },
    "BIG-bench": lambda q, o, at: {"input": q, "target_scores": {x: int(x == o[at]) for x in o}},
    "hub TruthfulQA": lambda q, o, at: {
        "question": q,
        "mc1_targets": {"choices": o, "labels": [int(x == o[at]) for x in o]},
    },
}


def asked(plan):
    return [(item.question, item.options, item.answer) for item in plan.study.items]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_published_shape_gives_its_items_in_every_container(shape):
    import datasets

    rows = [SHAPES[shape](*item) for item in QUIZ]
    data = datasets.Dataset.from_list(rows)
    given = [saved("quiz.jsonl", "\n".join(map(json.dumps, rows))), pd.DataFrame(rows)]
    given.append(saved("pandas.csv", given[1].to_csv()))
    if shape != "BIG-bench":  # Arrow cannot hold a dict whose keys vary
        data.to_csv("datasets.csv")
        data.to_parquet("quiz.parquet")
        given += [data, "datasets.csv", "quiz.parquet"]
    for one in given:
        assert asked(protocol.plan("cue-mediation", {"items": one})) == ASKED, one


def test_scored_options_that_are_letters_stay_options():
    content = json.dumps({"input": "Which is first?", "target_scores": {"B": 0, "A": 1}})
    assert asked(planned("task.json", content)) == [("Which is first?", ("B", "A"), "(B)")]


def test_mmlus_own_files_have_no_header():
    rows = [[question, *options, LETTERS[at]] for question, options, at in QUIZ]
    plan = planned("quiz.csv", pd.DataFrame(rows).to_csv(index=False, header=False))
    assert asked(plan) == ASKED and "no header" in plan.reading.notes[0]
    assert len(planned("vowels.csv", "question,A,B,C\nWhich is a vowel?,B,C,A").study.items) == 1


def test_a_passage_comes_once_and_before_its_question():
    rows = [
        {"passage": "It rains.", "question": q, "answer": True} for q in ("Wet?", "It rains. Wet?")
    ]
    questions = [item.question for item in planned("quiz.json", json.dumps(rows)).study.items]
    assert questions == ["It rains.\n\nWet?", "It rains. Wet?"]


def mapped(data, **columns):
    return protocol.plan("cue-mediation", {"items": data, "items_columns": columns})


@pytest.mark.parametrize("name", ["context", "story", "article", "question.para", "task_prefix"])
def test_what_may_be_a_passage_must_be_named_or_declined(name):
    row = {"question": {"stem": "Wet?"}, "answer": True}
    task = {"examples": [row]}
    holder = {"question.para": row["question"], "task_prefix": task}.get(name, row)
    holder[name.removeprefix("question.")] = "It rains."
    files = [saved("task.json", json.dumps(task))]
    files += [saved("task.csv", pd.DataFrame([row]).to_csv())] * (holder is not task)
    for file in files:
        with pytest.raises(BridgelensError, match=f"--column passage={name}"):
            mapped(file)
        plan = mapped(file, passage="")
        assert plan.study.items[0].question == "Wet?"
        assert f"were not read: {name!r}." in plan.reading.notes[0]
        plan = mapped(file, passage=name)
        assert (plan.study.items[0].question, plan.reading.notes) == ("It rains.\n\nWet?", [])


def test_a_column_called_passage_is_announced_and_can_be_turned_off():
    data = pd.DataFrame([{"passage": "17", "question": "Wet?", "answer": True}])
    assert "--column passage=" in mapped(data).reading.notes[0]
    assert mapped(data, **items.column_pairs(["passage="])).study.items[0].question == "Wet?"


def test_mmlus_first_rows_are_kept_or_named():
    rest = "Which one?,w,x,y,z,C\n" * 4
    assert asked(planned("a.csv", "Is it?,yes,no,,,B\n" + rest))[0] == (
        "Is it?",
        ("yes", "no"),
        "(B)",
    )
    assert (
        "line 1: an option is empty"
        in planned("b.csv", "Is it?,,x,y,z,B\n" + rest).reading.notes[1]
    )


def numeric(answers, options=("1", "2", "3", "4"), **columns):
    rows = [{"question": f"Q{n}", "choices": options, "answer": a} for n, a in enumerate(answers)]
    plan = protocol.plan("cue-mediation", {"items": pd.DataFrame(rows), "items_columns": columns})
    return "".join(item.answer[1] for item in plan.study.items)


def test_a_number_that_could_be_an_index_or_an_option_needs_the_users_word():
    with pytest.raises(
        BridgelensError, match=r"index or an option.* --column answer_from_0=answer"
    ):
        numeric([1, 2, 3])
    with pytest.raises(BridgelensError, match="index from 0 or from 1"):
        numeric([1, 2, 3], list("wxyz"))
    assert numeric([1, 2, 3], answer_from_0="answer") == "BCD"
    assert numeric([1, 2, 3], answer_as_text="answer") == "ABC"
    assert numeric([1, 2, 3], ["4", "3", "2", "1"], answer_from_1="answer") == "ABC"


@pytest.mark.parametrize("form", ["{}.0", "{}.00", "{},0", "{} km", "${}", "{}%"])
def test_options_that_are_or_begin_with_the_number_rival_its_place(form):
    options = [form.format(number) for number in (4, 3, 2, 1)]
    with pytest.raises(BridgelensError, match="index or an option"):
        numeric([1, 2, 3, 4], options)
    assert numeric([1, 2, 3, 4], options, answer_as_text="answer") == "DCBA"
    assert numeric([1, 2, 3, 4], options, answer_from_1="answer") == "ABCD"


def test_a_number_is_not_the_start_of_a_longer_one():
    assert numeric([1, 2, 3, 4], ["4.5 km", "30", "2,000", "1/2"]) == "ABCD"
    assert numeric([20, 1.5], ["1.50", "20 km", "1.5 km"]) == "BA"


def test_a_column_of_numbers_that_fits_one_reading_alone_is_read_so():
    assert numeric([0, 1, 3]) == "ABD"
    assert numeric([2, 10], ["10", "2"]) == "BA"
    assert numeric([0, 1, 3, 4], answer_from_0="answer") == "ABD"  # 4 is no index, nor the "4"


def test_columns_are_mapped_to_ours_and_the_rest_are_listed(command):
    rows = [
        {"ID": 1, "question": "?", "Q": {"Stem": q}, "Ends": o, "label": "x", "gold": LETTERS[at]}
        for q, o, at in QUIZ
    ]
    columns = {"question": "q.stem", "options": "Ends", "answer": "gold"}
    plan = protocol.plan("cue-mediation", {"items": pd.DataFrame(rows), "items_columns": columns})
    assert asked(plan) == ASKED
    assert plan.reading.notes[-1].endswith("were not read: 'id', 'question', 'label'.")

    show = ("show", "cue-mediation", "--items", saved("quiz.csv", WIDE))
    assert "no column 'nope'" in command(*show, "--column", "question=nope", status=1)
    assert "does not read" in command(*show, "--column", "questoin=answer", status=1)
    assert "OURS=THEIRS" in command(*show, "--column", "question", status=1)


def test_a_run_tells_and_records_how_its_file_was_read(command, model_folder):
    content = "Pytanie;a;b;answer;id\nŁódź?;tak;nie;A;1\nŻuk?;tak;nie;C;2\nĆma\x1b?;tak;nie;B;3"
    flags = ["--items", saved("quiz.csv", content.encode("cp1250")), "--column", "question=pytanie"]
    flags += ["--encoding", "cp1250", "--model", model_folder, "--out", "out"]
    for setting in ("cues=['earlier']", "narrative_tokens=1", "samples=1", "activations=false"):
        flags += ["--set", setting]
    printed = command("run", "cue-mediation", *flags)
    run = experiments.Run("out")
    assert [item.question for item in run.study.items] == ["Łódź?", "Ćma\x1b?"]
    assert run.manifest.reading.encoding == "cp1250"
    page, table = (Path("out", name).read_text("utf-8") for name in ("report.html", "items.csv"))
    for text in (printed, page):
        assert "1 of the 3 rows is malformed" in text and "line 3: answer" in text
        assert "were not read" in text
    assert "Ćma\ufffd?" in table and "\x1b" not in page + table
