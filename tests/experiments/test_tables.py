import csv
import json
import random
import unicodedata

import pytest

from bridgelens import BridgelensError
from bridgelens.experiments import tables
from bridgelens.experiments.tables import read_table

CLEAN = 'text,label\n"The café, at last",NA\nIt’s 007,007\n'
ROWS = [["The café, at last", "NA"], ["It’s 007", "007"]]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]


@pytest.fixture
def read(tmp_path):
    def read(content, name="items.csv", columns=("text", "label"), **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, columns, **options)

    return read


SAVED = {
    "clean": CLEAN,
    **{
        encoding: CLEAN.encode(encoding)
        for encoding in ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
    },
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": "text;label\nThe café, at last;NA\nIt’s 007;007",
    "tabs": "text\tlabel\nThe café, at last\tNA\nIt’s 007\t007\n",
    "quoted tabs": '"text"\t"label"\n"The café, at last"\t"NA"\n"It’s 007"\t"007"\n',
    "header case": CLEAN.replace("text,label", "TEXT , Label "),
    "title": 'sep=,\nMy "text, by label\n\n' + CLEAN,
    "empty rows": CLEAN.replace("NA\n", "NA\n\n  \n,\n") + ",\n",
    "spaces and order": 'label, text\n NA , "The café, at last"\n007, It’s 007\n',
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "pandas index": ',text,label\n0,"The café, at last",NA\n1,It’s 007,007\n',
    "joined files": CLEAN.replace("NA\n", "NA\n\ufefftext,label\n"),
    "json lines": "\n\n".join(map(json.dumps, RECORDS)),
    "json array": json.dumps(RECORDS),
    "indented json": json.dumps(RECORDS, indent=2).replace('"text"', '"Text"'),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(read, form):
    table = read(SAVED[form])
    assert list(table.columns) == ["text", "label"]
    assert table.to_numpy().tolist() == ROWS


def test_rows_keep_the_line_where_they_begin(read):
    table = read('Title\n\ntext,label\n"two\nlines",a\n\nthird,b\n')
    assert table["text"].to_dict() == {4: "two\nlines", 7: "third"}
    assert list(read("\n" + json.dumps(RECORDS, indent=2)).index) == [3, 7]


def test_asked_columns_are_named_as_asked_and_the_others_follow(read):
    table = read("Sentence ID,gold-label,TEXT\n1,a,b\n", columns=["Text", "gold_label"])
    assert table.to_dict("records") == [{"Text": "b", "gold_label": "a", "sentence_id": "1"}]


def test_json_values_become_text_and_lists_stay_lists(read):
    table = read('{"text": ["a", 1.50], "label": true, "x": null}\n{"text": "b", "label": 3}')
    assert table.to_numpy().tolist() == [[["a", "1.50"], "true", ""], ["b", "3", ""]]


@pytest.mark.parametrize("texts", [['"', "word", '"'], ['"Yes," he said', 'a 5" nail', '"open']])
def test_quotation_marks_in_unquoted_tsv_swallow_no_rows(read, texts):
    table = read("text\tlabel\n" + "".join(f"{text}\tx\n" for text in texts), "items.tsv")
    assert list(table["text"]) == texts


def test_a_single_column_keeps_its_commas(read):
    assert list(read("text\nYes, it is\n", columns=["text"])["text"]) == ["Yes, it is"]


def test_a_column_may_be_allowed_empty_cells(read):
    assert list(read("text,label\na,\nb,x\n", may_be_empty=["label"])["label"]) == ["", "x"]


@pytest.mark.parametrize("separator", tables.SEPARATORS)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path, separator):
    rng = random.Random(0)
    pieces = ['"', ",", ";", "\t", "\n", "|", " ", "é", "#", "=", "\u2028"]
    for _ in range(30):
        rows = [[f"a{''.join(rng.choices(pieces, k=3))}z" for _ in "12"] for _ in "123"]
        with (tmp_path / "t.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=separator).writerows([["text", "label"], *rows])
        assert read_table(tmp_path / "t.csv", ["text", "label"]).to_numpy().tolist() == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("text,label\n", "no rows"),
        ("Title\ntext,tag\na,b\n", "no column 'label'; it has 'text', 'tag'"),
        ('{"text": "a"}', "no column 'label'; it has 'text'"),
        ("text,label,Label\na,b,c\n", "line 1: 2 columns are called 'label'"),
        ("text,label\na,b\nc\n", "line 3: the header has 2 columns but this row has 1"),
        ("text,label\nWell, yes,b\n", "line 2: the header has 2 columns but this row has 3"),
        ("text,label,note\na,b,\nWell, yes,b,\n", "line 3: the header has 3 columns"),
        ("text,label\na,b\nc,\nd,\n", r"line 3: 'label' is empty in this row \(and in 1 more\)"),
        ('text,label\na,b\n"open,c\nd,e\n', "line 3: a quoted cell is malformed"),
        ("text,label\na\0,b\n", "line 2: there is a NUL"),
        ("text,label\nпривет,b\n".encode("cp1251"), "line 2: the encoding"),
        ("text,label\né,b\n".encode() + b"\xe9,c\n", "line 3: the encoding"),
        (b"PK\x03\x04", "workbook"),
        ('{"text": "a", "label": "b"}\n{"text": "c"}', "line 2: 'label' is empty"),
        ('{"text": "a", "label": "b"}\n{"text": "c"\n{}', "line 2: this is not JSON"),
        ('{"text": "a", "label": "b"}\n[1]', "line 2: a row must be an object"),
        ('{"text": "a", "label": "b", "label": "c"}', "line 1: 2 columns are called 'label'"),
        ('{"text": "\\ud83d", "label": "b"}', "line 1: .* half of a character"),
        pytest.param('{"text": ' + "[" * 100_000, "line 1: .* nested too deeply", id="deep"),
    ],
)
def test_a_malformed_file_is_refused_with_its_line_and_cause(read, content, message):
    with pytest.raises(BridgelensError, match=message):
        read(content)


def test_a_missing_or_oversized_file_is_refused(read, tmp_path, monkeypatch):
    with pytest.raises(BridgelensError, match="No such file"):
        read_table(tmp_path / "absent.csv", ["text"])
    monkeypatch.setattr(tables, "MAX_BYTES", 10)
    with pytest.raises(BridgelensError, match="over the limit"):
        read(CLEAN)
