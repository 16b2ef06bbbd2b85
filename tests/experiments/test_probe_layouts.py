"""Which columns and labels a file gives, alone, as a test file, and for a saved probe."""

import json

import pandas as pd
import pytest

from bridgelens import BridgelensError
from bridgelens.experiments.datasets.probe_files import Fitted, Layout, read_labelled


@pytest.fixture
def read(tmp_path):
    def read(content, name="t.csv", task=None, **layout):
        (tmp_path / name).write_text(content, "utf-8")
        return read_labelled(tmp_path / name, None, Layout(**layout), task=task)

    return read


def pairs(found):
    return [(e.text[e.start : e.stop], e.label) for e in found.examples]


def frame(labels):
    return pd.DataFrame({"text": [f"t{n}" for n in range(len(labels))], "label": labels})


@pytest.mark.parametrize(
    ("classes", "labels"),
    [(["True", "False"], [True, False]), (["1", "0"], ["1.0", "0.0"]), (["a", "b"], ["A", "b."])],
)
def test_a_test_files_labels_are_matched_to_the_classes(classes, labels):
    found = read_labelled(frame(classes), frame([*labels, "odd"]), Layout())
    assert [e.label for e in found.examples if e.held_out] == [*classes, "odd"]
    assert "1 of the 3 labels are none of the probe's classes: 'odd'" in found.notes[-1]


@pytest.mark.parametrize("labels", [[0, 1], ["det", "nsubj", "obj"]])
def test_labels_of_another_scheme_are_refused(labels):
    with pytest.raises(BridgelensError, match=r"none of the probe's classes.* 'DET'"):
        read_labelled(frame(["DET", "NOUN"]), frame(labels), Layout())


def test_the_header_is_the_row_that_names_both_text_and_label(read, tmp_path):
    assert pairs(read("Set,reviews\nLabel,mood\n\ntext,label\nGood,a\n")) == [("Good", "a")]
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as book:
        pd.DataFrame({"label": ["a", "b"], "meaning": "x"}).to_excel(book, sheet_name="Codes")
        frame(["a"]).to_excel(book, sheet_name="Data")
    assert pairs(read_labelled(path, None, Layout())) == [("t0", "a")]


def test_columns_by_number_do_not_make_the_header_an_example(read):
    rows, expected = "One,a\nTwo,b\nThree,a\n", [("One", "a"), ("Two", "b"), ("Three", "a")]
    assert pairs(read(rows, text=1, label=2)) == expected
    found = read("sentence,gold\n" + rows, text="1", label="2")
    assert pairs(found) == expected and "line 1: it looks like a header" in found.notes[1]
    data = pd.DataFrame(expected[1:] + expected[:1])
    assert sorted(pairs(read_labelled(data, None, Layout(0, 1)))) == sorted(expected)


@pytest.mark.parametrize("text", ['[{"id": 1}]', "[3, 1, 2]", "['a', 'b']"])
def test_a_text_that_only_looks_like_a_list_stays_text(read, text):
    assert pairs(read(json.dumps({"text": text, "label": "x"}), "t.jsonl")) == [(text, "x")]


def test_words_in_csv_are_read_as_in_a_data_frame(read):
    data = pd.DataFrame({"text": [["a", "b"], ["c"]]})
    assert pairs(read(data.to_csv(), fitted=Fitted())) == [("a", ""), ("b", ""), ("c", "")]
    with pytest.raises(BridgelensError, match="a list, but has one label"):
        read(data.assign(label="x").to_csv())
    with pytest.raises(BridgelensError, match="a list, but has one label"):
        read_labelled(data.assign(label="x"), None, Layout())


def test_a_chat_in_csv_keeps_its_spaces_or_says_that_it_lost_them(read):
    content = pd.DataFrame([{"chat": [{"role": "user", "content": "So "}], "label": "x"}]).to_csv()
    assert pairs(read(content, keep_spaces=True)) == [("So ", "x")]
    assert pairs(found := read(content)) == [("So", "x")] and "--keep-spaces" in found.notes[0]


def test_conll_takes_its_one_column_of_tags_or_asks(read):
    found = read("1\tIn\tO\t-\n2\tOslo\tB-LOC\tkim\n", "t.iob2")
    assert pairs(found) == [("In", "O"), ("Oslo", "B-LOC")]
    for content in ("Oslo B-NP B-LOC\n", "Oslo NNP oslo\n"):
        with pytest.raises(BridgelensError, match=r"2 has .* 3 has .* --label"):
            read(content, "t.conll")
    with pytest.raises(BridgelensError, match=r"end its name in \.conll"):
        read('-DOCSTART- -X- O\n\n" " O\n, , O\nOslo NNP B-LOC\n', "train.txt")


def test_a_saved_probes_columns_are_the_defaults_and_its_form_is_required(read):
    made = read("sentence,gold,word\na b,x,a\n", text="Sentence", label="gold", span="word")
    fitted = Fitted(made.columns, made.form, ["x"])
    for header in ("sentence,gold,word", "text,label,span"):
        assert pairs(read(f"{header}\nc d,X,c\n", fitted=fitted)) == [("c", "x")]
    with pytest.raises(BridgelensError, match=r"fitted on parts of texts, but .* whole texts"):
        read("text,label\nc d,x\n", fitted=fitted)
    whole = Fitted(form="whole texts")
    assert pairs(read("text,span\nc d,c\n", fitted=whole)) == [("c d", "")]
    with pytest.raises(BridgelensError, match="gives whole chats"):
        read('{"text": [{"role": "user", "content": "a"}]}', "t.jsonl", fitted=whole)


def test_a_saved_probe_needs_no_labels_in_any_format(read):
    fitted = Fitted({"label": "deprel"}, classes=["root"])
    treebank = "1\ta\t_\tX\t_\t_\t0\troot\t_\t_\n2\tb" + "\t_" * 8
    for name, content in [
        ("t.csv", "text,label\na,root\nb,\n"),
        ("t.jsonl", '{"text": ["a", "b"], "label": ["root", null]}'),
        ("t.conllu", treebank),
    ]:
        assert pairs(read(content, name, fitted=fitted)) == [("a", "root"), ("b", "")]
    assert pairs(read("a\nb\n", "t.conll", fitted=fitted)) == [("a", ""), ("b", "")]
    found = read("text,label\na,2\nb,\nc,NA\n", task="regression", fitted=Fitted())
    assert pairs(found) == [("a", "2.0"), ("b", ""), ("c", "")] and "'NA'" in found.notes[0]
