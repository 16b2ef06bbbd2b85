import csv
import datetime
import io
import json
import random
import unicodedata

import openpyxl
import pandas as pd
import pytest

from bridgelens import BridgelensError
from bridgelens.experiments.datasets import delimited, sources, tables
from bridgelens.experiments.datasets.tables import read_table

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


def written(method, frame=None, **options):
    frame = pd.DataFrame(RECORDS) if frame is None else frame
    getattr(frame, method)(file := io.BytesIO(), **options)
    return file.getvalue()


SAVED = {
    "parquet": written("to_parquet"),
    "parquet with an index": written("to_parquet", pd.DataFrame(RECORDS, index=[7, 3])),
    "workbook": written("to_excel", index=False),
    "workbook with a margin": written("to_excel", startrow=2, startcol=1),
    "json with no breaks": "".join(map(json.dumps, RECORDS)),
    "json from jq": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "json with no indent": "\n".join(json.dumps(record, indent=0) for record in RECORDS),
    "json with a last comma": json.dumps(RECORDS)[:-1] + ",]",
    "json in an object": json.dumps({"about": {"tags": ["a"]}, "Data": RECORDS}, indent=0),
    "spaces before a quote": CLEAN.replace('\n"', '\n  "'),
    "clean": CLEAN,
    **{name: CLEAN.encode(name) for name in ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"]},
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
    assert list(read("\n" + "\n".join(json.dumps(r, indent=2) for r in RECORDS)).index) == [2, 6]


@pytest.mark.parametrize("form", ["indented json", "parquet", "json with no breaks"])
def test_rows_without_a_line_of_their_own_are_counted(read, form):
    index = read(SAVED[form]).index
    assert (index.name, list(index)) == ("row", [1, 2])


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


@pytest.mark.parametrize("separator", delimited.SEPARATORS)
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
        ("text,label\na,b\nc,\nd,\n", "line 3: 'label' is empty .*\n2 of the 3 rows .*\n  line 4"),
        ('text,label\na,b\n"open,c\nd,e\n', "line 3: a quoted cell is malformed"),
        ("text,label\na\0,b\n", "line 2: there is a NUL"),
        (CLEAN.encode("cp1252"), "line 2: the encoding is not utf-8.* --encoding"),
        ("text,label\na,\nb,\n", "column 'label' of .* is empty in every row"),
        (b"\xef\xbb\xbf", "is empty"),
        (b"PAR1 cut off PAR1", "is damaged"),
        (b"\xd0\xcf\x11\xe0", "old workbook"),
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
    monkeypatch.setattr(sources, "MAX_BYTES", 10)
    with pytest.raises(BridgelensError, match="over the limit"):
        read(CLEAN)


def leniently(tmp_path, content, wanted=("text", "label"), encoding=None):
    path = tmp_path / "t"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    source = sources.DataSource(path, encoding)
    table = tables.tidy(source, tables.as_written(source, wanted))
    source.finish(len(table))
    return table, source


def test_valid_utf_8_is_never_taken_for_another_encoding(tmp_path):
    rng, words = random.Random(0), ["Ã©", "░▒▓", "привет", "餐憾", "\x1b[31m", "∀x∈ℝ", "ça", "€"]
    for _ in range(40):
        text = "".join(rng.choices(words, k=rng.randint(1, 4)))
        table, source = leniently(tmp_path, f"text,label\n{text},a")
        assert (list(table["text"]), source.encoding, source.notes) == ([text], "utf-8", [])


@pytest.mark.parametrize(
    ("text", "encoding"), [("Żółta łódka", "cp1250"), ("привет", "cp1251"), ("γεια", "cp1253")]
)
def test_another_code_page_is_read_when_named_and_never_guessed(tmp_path, text, encoding):
    content = f"text,label\n{text},a".encode(encoding)
    table, source = leniently(tmp_path, content, encoding=encoding)
    assert (list(table["text"]), source.encoding, source.notes) == ([text], encoding, [])
    for read in (read_table, tables.read_text):
        with pytest.raises(BridgelensError, match="line 2: the encoding is not utf-8"):
            read(tmp_path / "t")
    with pytest.raises(BridgelensError, match=f"is in UTF-8, and reading it as {encoding}"):
        leniently(tmp_path, f"text,label\n{text},a", encoding=encoding)


@pytest.mark.parametrize(
    ("encoding", "message"), [("utf-8", "line 2: the encoding is not utf-8"), ("x", "no encoding")]
)
def test_a_wrong_encoding_is_refused(tmp_path, encoding, message):
    with pytest.raises(BridgelensError, match=message):
        leniently(tmp_path, CLEAN.encode("cp1252"), encoding=encoding)


@pytest.mark.parametrize(
    ("head", "good", "bad", "why"),
    [
        ("text,label\n", '"a\nb",x\n', '"c\nd",e,f\n', "but this row has 3"),
        ("\n", '{"text": "a",\n "label": "x"}\n', '{"text": "cut\n\n', "not JSON"),
    ],
)
def test_a_few_malformed_rows_are_left_out_by_name_and_many_are_refused(
    tmp_path, head, good, bad, why
):
    table, source = leniently(tmp_path, head + good * 2 + bad + good)
    assert list(table.index) == [2, 4, 8]
    assert "1 of the 4 rows is malformed and left out:\n  line 6: " in source.notes[0]
    assert why in source.notes[0]

    table, source = leniently(tmp_path, head + bad * 25 + good * 1225)
    assert len(table) == 1225 and source.notes[0].endswith("and lines 42, 44, 46, 48, 50.")
    for some, others in [(26, 1224), (4, 40), (1, 1)]:
        with pytest.raises(
            BridgelensError, match=f"{some} of the {some + others} rows .* too many"
        ):
            leniently(tmp_path, head + good * others + bad * some)


@pytest.mark.parametrize("wanted", [(), ("text",)])
def test_a_very_long_cell_is_read_whole(tmp_path, wanted):
    text = 'a; "long"|one,\n' * 30 + "word " * 400_000 + "end"
    content = pd.DataFrame({"text": [text] + ["b"] * 40, "label": "x"}).to_csv(index=False)
    assert leniently(tmp_path, content, wanted)[0]["text"].iloc[0] == text


def test_columns_without_a_header_go_by_number(tmp_path):
    table, source = leniently(tmp_path, "gj04\t1\t\tOne more.\ngj04\t0\t*\tMore one.\n", ["4", "2"])
    assert table[["4", "2"]].to_numpy().tolist() == [["One more.", "1"], ["More one.", "0"]]
    assert "no header" in source.notes[0]
    table, _ = leniently(tmp_path, pd.DataFrame(ROWS).to_csv(), ["0", "1"])
    assert table.to_numpy().tolist() == ROWS


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_without_a_header_the_first_rows_count_though_they_are_emptier(tmp_path, suffix):
    rows = pd.DataFrame([["g", 1, "", "First."], *[["g", 0, "*", "Bad."]] * 3])
    content = written(
        {"csv": "to_csv", "xlsx": "to_excel"}[suffix], rows, header=False, index=False
    )
    assert list(leniently(tmp_path, content, ["4", "2"])[0]["4"]) == ["First.", *["Bad."] * 3]


def test_without_a_header_a_short_first_row_is_named(tmp_path):
    table, source = leniently(tmp_path, "Title\n" + "One.,x\n" * 3, ["1", "2"])
    assert list(table.index) == [2, 3, 4] and "line 1: the usual row has 2" in source.notes[1]


@pytest.mark.parametrize("opening", ["[\n", '{"about": "us", "rows": [\n'])
@pytest.mark.parametrize("end", ["", '{"text": "cu'])
def test_an_array_that_is_cut_off_is_refused(tmp_path, opening, end):
    with pytest.raises(BridgelensError, match=r"not JSON .* Correct it\.$"):
        leniently(tmp_path, opening + f"{json.dumps(RECORDS[0])},\n" * 20 + end)


def test_bytes_that_are_not_text_spoil_their_row():
    with pytest.raises(BridgelensError, match=r"row 2: .*can't decode"):
        read_table(pd.DataFrame({"text": ["café".encode(), "café".encode("cp1252")]}))


def test_a_workbooks_dates_are_dates_and_its_formats_are_pointed_out(tmp_path):
    book, noon = openpyxl.Workbook(), datetime.datetime(2020, 3, 1, 12)
    for row in [["text", "label"], [7, 0.1], [noon.date(), noon]]:
        book.active.append(row)
    book.active["B2"].number_format = "0%"
    book.save(file := io.BytesIO())
    table, source = leniently(tmp_path, file.getvalue())
    assert table.to_numpy().tolist() == [["7", "0.1"], ["2020-03-01", "2020-03-01 12:00:00"]]
    assert "3 of its numbers" in source.notes[0] and "B2 has '0%'" in source.notes[0]
    assert leniently(tmp_path, written("to_excel"))[1].notes == []


def test_a_workbook_gives_the_sheet_that_has_the_columns(tmp_path):
    with pd.ExcelWriter(file := io.BytesIO()) as book:
        pd.DataFrame({"about": ["us", "them"], "on": "a"}).to_excel(book, sheet_name="Notes")
        pd.DataFrame({"text": ["a", 7, 2.5], "label": [True, "#N/A", 1]}).to_excel(book)
    table, source = leniently(tmp_path, file.getvalue())
    assert table.to_numpy().tolist() == [["a", "true"], ["7", ""], ["2.5", "1"]]
    assert list(table.index) == [2, 3, 4] and "'Sheet1' was read" in source.notes[0]


def test_a_workbook_with_the_same_columns_on_two_sheets_is_refused(read):
    with pd.ExcelWriter(file := io.BytesIO()) as book:
        for name in ("train", "test"):
            pd.DataFrame(RECORDS).to_excel(book, sheet_name=name)
    with pytest.raises(BridgelensError, match=r"sheets 'train' and 'test' .* same columns"):
        read(file.getvalue())


def test_a_data_frame_or_a_dataset_reads_as_its_file_would(tmp_path):
    import datasets

    rows = {"Text": [["a", "b"], ["c"], ["d"]], "label": [1, 0, None], "tags": [[0, 1], [1], [0]]}
    expected = [[["a", "b"], "1", ["0", "1"]], [["c"], "0", ["1"]], [["d"], "", ["0"]]]
    data = datasets.Dataset.from_dict(rows)
    for given in (pd.DataFrame(rows, index=[5, 5, 2]), data, data.to_pandas()):
        assert read_table(given).to_numpy().tolist() == expected

    names = datasets.ClassLabel(names=["no", "yes"])
    data = data.cast_column("label", names).cast_column("tags", datasets.Sequence(names))
    data.select([1, 0]).to_parquet(tmp_path / "t.parquet")
    for given in (data.select([1, 0]), tmp_path / "t.parquet"):
        table = read_table(given)[["label", "tags"]]
        assert table.to_numpy().tolist() == [["no", ["yes"]], ["yes", ["no", "yes"]]]
    with pytest.raises(BridgelensError, match=r'data\["train"\]'):
        read_table(datasets.DatasetDict(train=data))
