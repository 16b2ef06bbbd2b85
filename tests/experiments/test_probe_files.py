import json

import pytest

from bridgelens import BridgelensError
from bridgelens.experiments.probe_files import read_examples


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
        return read_examples(tmp_path / name, **columns)

    return read


def brief(examples):
    return [(e.line, e.text[e.start : e.stop], e.label, e.type) for e in examples]


def test_a_plain_table_labels_whole_texts_and_says_that_it_has_no_types(read):
    examples, source = read("t.csv", "Text;Label\nSo good;NA\nSo bad;no\n")
    assert brief(examples) == [(2, "So good", "NA", None), (3, "So bad", "no", None)]
    assert [example.group for example in examples] == ["So good", "So bad"]
    assert "There are no types" in source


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
    assert {example.group for example in examples} == {"Cats do n't", "# _"}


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
