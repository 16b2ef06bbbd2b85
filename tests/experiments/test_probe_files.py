import json

import pandas as pd
import pytest
from item_files import SAMPLES

from bridgelens import BridgelensError
from bridgelens.experiments.datasets.probe_files import Layout, read_labelled


def word(number, form, upos="X", feats="_"):
    return f"{number}\t{form}\t_\t{upos}\t_\t{feats}\t0\tdep\t_\t_\n"


TREEBANK = (
    "# text = Cats don't\n"
    + word(1, "Cats", "NOUN", "Number=Plur")
    + word("2-3", "don't", "_")
    + word(2, "do", "AUX")
    + word(3, "n't", "PART")
    + word("3.1", "swim", "VERB")
    + "\n"
    + word(1, "#", "SYM")
    + word(2, "_", "PUNCT")
)


@pytest.fixture
def read(tmp_path):
    def read(name, content, encoding="utf-8", **columns):
        (tmp_path / name).write_bytes(content.encode(encoding))
        found = read_labelled(tmp_path / name, None, Layout(**columns))
        return found.examples, found.source

    return read


def brief(examples):
    return [(e.line, e.text[e.start : e.stop], e.label, e.type) for e in examples]


def test_a_plain_table_labels_whole_texts_and_says_that_it_has_no_types(read):
    examples, source = read("t.csv", "Text;Label\nSo good;NA\nSo bad;no\n")
    assert brief(examples) == [(2, "So good", "NA", None), (3, "So bad", "no", None)]
    assert "Control tasks shuffle the labels" in source


def test_columns_can_have_other_names(read):
    content = "Sentence,Gold tag,Word,Lemma,Doc,type\nCats swim,N,Cats,cat,d1,ignored\n"
    columns = {"span": "word", "types": "lemma", "groups": "doc"}
    (example,), source = read("t.csv", content, text="sentence", label="gold tag", **columns)
    assert (*brief([example])[0], example.group) == (2, "Cats", "N", "cat", "d1")
    assert "Types are the column 'lemma'. Groups are the column 'doc'." in source


def test_a_span_is_a_whole_word_before_part_of_one_and_start_settles_the_rest(read):
    content = "text,span,start,label\nconcatenate a cat,cat,,x\na b a,a,4.0,y\nunkind,un,,z\n"
    examples, _ = read("t.csv", content)
    assert [(e.start, e.stop, e.type) for e in examples] == [
        (14, 17, "cat"),
        (4, 5, "a"),
        (0, 2, "un"),
    ]


def test_json_lines_may_label_each_word(read):
    content = json.dumps({"tokens": ["New York", "is"], "tags": [1, 0]})
    examples, _ = read("t.jsonl", content, text="tokens", label="tags")
    assert brief(examples) == [(1, "New York", "1", "New York"), (1, "is", "0", "is")]


@pytest.mark.parametrize(("end", "encoding"), [("\n", "utf-8"), (" \r\n", "utf-16")])
def test_a_treebank_gives_its_words_without_ranges_or_empty_nodes(read, end, encoding):
    examples, _ = read("t.CONLLU", TREEBANK.replace("\n", end), encoding)
    assert brief(examples) == [
        (2, "Cats", "NOUN", "Cats"),
        (4, "do", "AUX", "do"),
        (5, "n't", "PART", "n't"),
        (8, "#", "SYM", "#"),
        (9, "_", "PUNCT", "_"),
    ]
    assert {example.text for example in examples} == {"Cats do n't", "# _"}


def test_a_treebanks_feature_can_be_the_label(read):
    examples, _ = read("t.conllu", TREEBANK, label="Number")
    assert [example.label for example in examples] == ["Plur", *["none"] * 4]
    with pytest.raises(BridgelensError, match=r"no 'Tense'.* \['Number'\]"):
        read("t.conllu", TREEBANK, label="Tense")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "text,label\na,Yes\nb,yes\n", "line 3: .* 'yes' looks like 'Yes' on line 2"),
        ("t.csv", "text,label\na,yes\nb,yes.\n", "line 3: .* looks like"),
        ("t.csv", "text,label\na,1\nb,1.0\n", "line 3: .* looks like"),
        ("t.csv", "text,label,group\na,x,1\nb,y,\n", "line 3: 'group' is empty"),
        ("t.csv", "text,label,group\na,x,1\nb,y,1.0\n", "line 3: the group .* looks like"),
        ("t.csv", "text,span,label\na b,c,x\n", "line 2: the span 'c' is not in the text"),
        ("t.csv", "text,span,label\na b a,a,x\n", r"line 2: .* characters \[0, 4\]"),
        ("t.csv", "text,span,start,label\na b,b,1,x\n", r"line 2: .* \[2\] .* not at '1'"),
        ("t.jsonl", '{"text": ["a", "b"], "label": ["x"]}', "line 1: .* 2 words and 1 labels"),
        ("t.jsonl", '{"text": ["a", "b"], "label": ["x", null]}', "line 1: a word or label is"),
        ("t.jsonl", '{"text": "a", "label": ["x", "y"]}', "line 1: .* more than one value"),
        ("t.jsonl", '{"text": "a", "label": "x"}\n{"text": ["a"], "label": ["x"]}', "line 2"),
        ("t.conllu", word(1, "a") + "2 b _ X\n", "line 2: a word needs 10 columns"),
        ("t.conllu", word(1, "a") + word(3, "b"), "line 2: word 3 is out of turn"),
        ("t.conllu", word("one", "a"), "line 1: this is not CoNLL-U"),
        ("t.conllu", word(1, "a", "_"), "line 1: the word has no upos"),
        ("t.conllu", "# only a comment\n", "has no words"),
    ],
)
def test_a_malformed_item_is_named_with_its_line(read, name, content, message):
    with pytest.raises(BridgelensError, match=message):
        read(name, content)


@pytest.fixture
def labelled(tmp_path):
    def labelled(content, name="t.csv", task=None, **layout):
        (tmp_path / name).write_text(content, "utf-8")
        return read_labelled(tmp_path / name, None, Layout(**layout), task=task)

    return labelled


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", "text,label\nI saw ,a\n  I see,b\n"),
        ("t.jsonl", '{"text": "I saw ", "label": "a "}\n{"text": "  I see", "label": "b"}'),
    ],
)
def test_dropped_spaces_are_told_and_can_be_kept(labelled, name, content):
    found = labelled(content, name)
    assert [example.text for example in found.examples] == ["I saw", "I see"]
    assert "2 of the 2 texts" in found.notes[0] and "--keep-spaces" in found.notes[0]
    found = labelled(content, name, keep_spaces=True)
    assert [(e.text, e.stop, e.label) for e in found.examples] == [
        ("I saw ", 6, "a"),
        ("  I see", 7, "b"),
    ]
    assert found.notes == []


def test_a_space_after_every_separator_is_no_part_of_the_text(labelled):
    found = labelled("label, text\na, I saw \nb,  I see\n", keep_spaces=True)
    assert [example.text for example in found.examples] == ["I saw ", " I see"]


@pytest.mark.parametrize("keep_spaces", [False, True])
@pytest.mark.parametrize("text", ["  a a a", "\xa0 a a a", "e\u0301e\u0301 a a a"])
def test_start_counts_in_the_text_as_written(labelled, text, keep_spaces):
    content = f"text,span,at,label\n{text},a,{len(text) - 3},x\n"
    (example,) = labelled(content, start="at", keep_spaces=keep_spaces).examples
    assert example.text[example.start :] == "a a"


@pytest.mark.parametrize(
    ("content", "layout"),
    [
        ("#tag\tO\nOslo\tB-LOC\n\t\n#\tO\n", {}),
        ("-DOCSTART- -X- O\n\n#tag NN O\nOslo NNP B-LOC\n\n# # O\n", {}),
        ("# id = 1\n1\t#tag\tO\t-\n2\tOslo\tB-LOC\tme\n\n1\t#\tO\t-\n", {"label": "3"}),
    ],
)
def test_plain_conll_gives_its_words_and_their_tags(labelled, content, layout):
    found = labelled(content, "t.conll", **layout)
    assert [(e.text, e.type, e.label) for e in found.examples] == [
        ("#tag Oslo", "#tag", "O"),
        ("#tag Oslo", "Oslo", "B-LOC"),
        ("#", "#", "O"),
    ]


@pytest.mark.parametrize(
    ("name", "sentence"), [("t.conll", "a\tX\nb\tY\n"), ("t.conllu", word(1, "a") + word(2, "b"))]
)
def test_a_sentence_with_a_malformed_line_is_left_out_whole(labelled, name, sentence):
    found = labelled(f"{sentence}\n{sentence}stray\n\n{sentence}", name)
    assert [example.line for example in found.examples] == [1, 2, 8, 9]
    assert "1 of the 3 sentences is malformed and left out:\n  line 6" in found.notes[0]


def test_words_and_tags_that_datasets_saved_as_csv_are_lists_again(labelled):
    content = 'tokens,tags,id\n"[\'It\' ""\'s""\n \'Oslo\']",[0 0 5],7\n'
    found = labelled(content, text="tokens", label="tags")
    assert [(e.type, e.label) for e in found.examples] == [("It", "0"), ("'s", "0"), ("Oslo", "5")]
    assert found.notes[-1] == "These columns of t.csv were not read: 'id'."


CHAT = [("system", "Be kind."), ("user", "Well?"), ("assistant", " No, no"), ("user", "Oh")]


def test_a_chat_is_probed_in_its_last_reply_whatever_its_form(labelled):
    messages = [{"role": role, "content": content} for role, content in CHAT]
    names = {"user": "human", "assistant": "gpt"}
    shared = [{"from": names.get(role, role), "value": content} for role, content in CHAT]
    row = {"label": "x", "span": "o", "start": 2}
    for found in [
        labelled(json.dumps(row | {"messages": messages}), "t.jsonl"),
        labelled(json.dumps(row | {"conversations": shared}), "t.jsonl"),
        read_labelled(pd.DataFrame([row | {"text": messages}]), None, Layout()),
    ]:
        (example,) = found.examples
        assert (example.text, example.start) == ("No, no", 1)
        assert json.loads(example.chat) == [
            *messages[:2],
            {"role": "assistant", "content": "No, no"},
        ]
        assert "--keep-spaces" in found.notes[0]
    saved = pd.DataFrame([{"chat": messages, "label": "x"}]).to_csv(index=False)
    assert labelled(saved).examples[0].chat == example.chat


def column(labels):
    return "text;label\n" + "".join(f"t{n};{label}\n" for n, label in enumerate(labels))


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        ([0, 1] * 5, "classification"),
        ([1, 2, 3, 4, 5] * 3, "classification"),
        (list(range(77)) * 3, "classification"),
        (list(range(1900, 1977)) * 3, "regression"),
        ([0.5, 1, 1.5] * 5, "regression"),
    ],
)
def test_labels_that_look_like_numbers_say_which_task_was_chosen(labelled, labels, task):
    found = labelled(column(labels))
    assert found.task == task and f"{task} was chosen" in found.notes[0]
    for stated in ("classification", "regression"):
        found = labelled(column(labels), task=stated)
        assert (found.task, found.notes) == (stated, [])


def test_amounts_are_read_as_spreadsheets_write_them(labelled):
    found = labelled(column(["1,5", "\u22122", "3E+02", "n/a", *range(7)]) + "Total;320,5")
    assert len(found.examples) == 10 and "line 13: it is a row of totals" in found.notes[1]
    assert [float(example.label) for example in found.examples[:4]] == [1.5, -2, 300, 0]
    assert "line 5: the label 'n/a' is not a number" in found.notes[1]
    for labels in (["1,500", "2,250", "3"], ["1,5", "2.5", "3"]):
        with pytest.raises(BridgelensError, match="decimals or thousands"):
            labelled(column(labels), task="regression")


def amounts(found):
    assert found.task == "regression"
    return [float(example.label) for example in found.examples]


def test_a_point_that_could_mark_thousands_is_not_guessed(labelled):
    path = SAMPLES / "thousands.csv"
    with pytest.raises(BridgelensError, match=r"point in the label '1\.862' .* --decimal"):
        labelled(path.read_text())
    for decimal, thousands in [(",", "."), (".", ",")]:
        theirs = pd.read_csv(path, sep=";", decimal=decimal, thousands=thousands)["label"]
        assert amounts(labelled(path.read_text(), decimal=decimal)) == pytest.approx(list(theirs))
    with pytest.raises(BridgelensError, match="decimals or thousands"):
        labelled(column([*(f"1.{n}" for n in range(101, 141)), "12.5"]))
    with pytest.raises(BridgelensError, match="--decimal has no effect"):
        labelled(path.read_text(), decimal=",", task="classification")


@pytest.mark.parametrize(
    ("labels", "values"),
    [
        (["1.862", "443", "0.5"], [1.862, 443, 0.5]),
        (["1.862", "443", "0,5"], [1862, 443, 0.5]),
        (["1.862", "1.200.000", "7"], [1862, 1_200_000, 7]),
        (["(2.5)", "4-", "7"], [-2.5, -4, 7]),
        (["1,862", "1,200.5", "7"], [1862, 1200.5, 7]),
        (["1\u202f862", "1'200", "7"], [1862, 1200, 7]),
    ],
)
def test_one_label_can_settle_the_marks_of_its_column(labelled, labels, values):
    assert amounts(labelled(column(labels), task="regression")) == values


@pytest.mark.parametrize("name", ["t.json", "t.parquet", "t.xlsx"])
def test_a_number_that_is_stored_as_one_is_never_in_doubt(tmp_path, name):
    data, path = pd.DataFrame({"text": [*"abc"], "label": [1.862, 443, 31.819]}), tmp_path / name
    options = {"orient": "records"} if name == "t.json" else {}
    getattr(data, f"to_{path.suffix[1:]}".replace("xlsx", "excel"))(path, **options)
    for given in (data, path):
        assert amounts(read_labelled(given, None, Layout())) == [1.862, 443, 31.819]


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%B %d, %Y", "%d-%b-%Y %H:%M"]
)
def test_dates_are_amounts_in_years(labelled, form):
    dates = pd.read_csv(SAMPLES / "dates.csv", parse_dates=["label"])["label"].dt
    years = dates.year + (dates.day_of_year - 1) / (365 + dates.is_leap_year)
    assert amounts(labelled(column(dates.strftime(form)))) == pytest.approx(list(years), abs=1e-9)


def test_a_few_dates_are_classes_and_an_unclear_order_is_not_guessed(labelled):
    content = column(["01/02/2020", "03/04/2020", "05/06/2020"] * 2)
    assert labelled(content).task == "classification"
    with pytest.raises(BridgelensError, match=r"day or the month .* '01/02/2020'"):
        labelled(content, task="regression")


@pytest.mark.parametrize("missing", [5, 20])
def test_amounts_with_many_gaps_do_not_turn_into_classes(labelled, missing):
    content = column(["NA"] * missing + [0, 0.5, 1] * 20)
    with pytest.raises(BridgelensError, match=r"'NA' is not a number.* --task classification"):
        labelled(content)


def test_an_empty_column_of_a_file_without_a_header_is_called_empty(labelled):
    with pytest.raises(BridgelensError, match=r"column '2' of .* is empty in every row"):
        labelled("One,,a\nTwo,,b\n", text=1, label=2)


def test_a_test_file_must_agree_with_the_training_file():
    train = pd.DataFrame({"text": ["a", "b"], "label": ["yes", "no"]})
    assert [e.held_out for e in read_labelled(train, train[:1], Layout()).examples] == [0, 0, 1]
    with pytest.raises(BridgelensError, match="same columns"):
        read_labelled(train, train.assign(type="t"), Layout())
