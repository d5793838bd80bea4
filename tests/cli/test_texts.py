"""Calibration text as people have it: read whole, or refused with the cause."""

import csv
import json

import pytest

from fxquant import FxQuantError
from fxquant.cli.arguments import parse
from fxquant.cli.data import draw
from fxquant.cli.models import FloatModel
from fxquant.cli.texts import read_texts

TEXTS = ["A fine film, café and all", 'They said "no"', "short"]
A, B, C = PROSE = ["Warm, funny scenes.", "Slow at first, then tense.", "We left early"]


def read(folder, name, content, *options):
    """Through the command line's options, and so in no particular order."""
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    source = FloatModel(None, None, list)
    return sorted(draw(folder / name, 1000, None, source, parse(["inspect", "MODEL", *options])).items)


def lines(*records):
    return "\n".join(map(json.dumps, records))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n \n\n"])
def test_lines_in_any_encoding(encoding, newline, tmp_path):
    (tmp_path / "a.txt").write_bytes(newline.join(["", *TEXTS]).encode(encoding))
    assert read_texts(tmp_path / "a.txt") == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("a.csv", 'id,Text\n1,"A fine film, café and all"\n2,"They said ""no"""\n3,short\n', None),
        ("a.csv", 'Reviews\n\nid;text\n1;A fine film, café and all\n;\n2;"They said ""no"""\n3;short', None),
        ("a.csv", 'text\nA fine film, café and all\n"They said ""no"""\nshort', None),
        ("a.tsv", 'text;n\nA fine film, café and all;1\nThey said "no";0\nshort;1\n', None),
        ("a.TSV", 'A fine film, café and all\t1\nThey said "no"\t0\nshort\t1\n', None),
        ("a.tsv", 'text\ttitle\nx\tA fine film, café and all\ny\tThey said "no"\nz\tshort\n', "title"),
        ("a.tsv", 'x\tA fine film, café and all\ny\tThey said "no"\nz\tshort\n', "2"),
        (
            "a.jsonl",
            '{"q": "A fine film, café and all"}\n\n{"q": "They said \\"no\\""}\n{"q": "short"}',
            None,
        ),
        ("a.json", '["A fine film, café and all",\n "They said \\"no\\"", "short"]', None),
    ],
)
def test_a_tables_text_column(name, content, column, tmp_path):
    (tmp_path / name).write_text(content, "utf-8")
    assert read_texts(tmp_path / name, column) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "column", "message"),
    [
        ("a.csv", b"id,text\n1,a\n", "txet", "Nearest: 'text'"),
        ("a.jsonl", b'{"a": "b"}\n{"a": \n', None, "line 2"),
        ("a.csv", b"id,label\n1,0\n2,1\n3,0\n", None, "numbers, not text"),
        ("a.zip", b"PK\3\4\0\0\xff", None, "not a text file"),
    ],
)
def test_unreadable_text_is_refused(name, content, column, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(FxQuantError, match=message):
        read_texts(tmp_path / name, column)


@pytest.mark.parametrize("text", ["naïve", "plot ¾", "À É", "\x1b[1mcafé\x07", "# coding: cp1251 é"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
def test_short_or_odd_text_is_not_taken_for_another_encoding(text, encoding, tmp_path, capsys):
    assert read(tmp_path, "a.txt", text.encode(encoding)) == [text]
    assert ("Windows-1252" in capsys.readouterr().err) == (encoding == "cp1252")


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1251", "Скучный фильм"), ("Shift-JIS", "良い映画"), ("utf-16-le", A), ("latin-1", "é")],
)
def test_a_named_encoding(encoding, text, tmp_path):
    assert read(tmp_path, "a.txt", text.encode(encoding), "--encoding", encoding) == [text]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("header", [None, "Text", "tweet"])
def test_what_a_csv_writer_wrote_comes_back(delimiter, quoting, header, tmp_path):
    texts = [*TEXTS, *PROSE, "It's slow; it's long", "one | two", "two\nlines, here", "Costs 1,000", "a\tb"]
    rows = [["id", header, "label"]] * (header is not None) + [[n, t, n % 2] for n, t in enumerate(texts)]
    with open(tmp_path / "a.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([["Films"], [], *rows, [], ["End"]])
    assert read_texts(tmp_path / "a.csv") == read_texts(tmp_path / "a.csv", "2") == texts


LONG_ID = "0f8fad5b-d9cb-469f-a165-70867728950e"
READ = {
    "one column with commas": ("a.csv", f"text\n{A}\n{B}\n{C}\n"),
    "one column and no header": ("a.csv", f"{A}\n{C}\n{B}\n"),
    "one column in a tsv": ("a.tsv", f"sentence\n{A}\n{B}\n{C}\n"),
    "a title with a usual name": ("a.csv", f'Review\n\nid,text\n1,"{A}"\n2,"{B}"\n3,{C}\n'),
    "spaces after commas": ("a.csv", f'id, text\n1, "{A}"\n2, "{B}"\n3, {C}\n'),
    "Excel's declaration": ("a.csv", f"sep=~\nid~text\n1~{A}\n2~{B}\n3~{C}\n"),
    "last cells left out": ("a.csv", f"id;text;n\n1;{A};5\n2;{B}\n3;{C};4\nTotal;9\n"),
    "a later cell is cut": ("a.csv", f'text,n,note\n"{A}",1,x\n"{B}",2,x,y\n{C},3,z\n'),
    "long ids": ("a.csv", f"key;tweet\n{LONG_ID};{A}\n{LONG_ID};{B}\n{LONG_ID};{C}\n"),
    "ids under a usual name": ("a.csv", f"review;comment\nr1;{A}\nr2;{B}\nr3;{C}\n"),
    "a class with a usual name": ("a.tsv", f"question\t{A}\nanswer\t{B}\nquestion\t{C}\n"),
    "pandas' numbered header": ("a.csv", f"0;1\n{A};7\n{B};8\n{C};9\n"),
    "a number is a position": ("a.tsv", f"1\t{A}\n2\t{B}\n3\t{C}\n", "--column", "2"),
    "a table named .txt": ("a.txt", f"n\tq\n1\t{A}\n2\t{B}\n3\t{C}\n", "--column", "q"),
    "a named delimiter": ("a.csv", f"1#{A}\n2#{B}\n3#{C}\n", "--delimiter", "#"),
    "a wrapped array": (
        "a.json",
        json.dumps({"text": "Films", "rows": [{"body": t} for t in PROSE]}, indent=1),
    ),
    "columns as arrays": ("a.json", json.dumps({"label": ["a", "b", "a"], "tweet": PROSE})),
    "columns by row number": ("a.json", json.dumps({"text": dict(enumerate(PROSE))})),
    "records by id": ("a.json", json.dumps({f"r{n}": {"q": t} for n, t in enumerate(PROSE)})),
    "rows as arrays": ("a.json", json.dumps({"columns": ["x", "y"], "data": [[t, "pos"] for t in PROSE]})),
    "indented records": ("a.jsonl", "\n".join(json.dumps({"text": t}, indent=1) for t in PROSE)),
    "long ids in records": ("a.jsonl", lines(*({"id": LONG_ID, "q": t} for t in PROSE))),
    "tokens beside the text": ("a.jsonl", lines(*({"q": t, "tokens": t.split() * 2} for t in PROSE))),
    "a minor field with a usual name": ("a.jsonl", lines(*({"q": t, "tag": {"text": "a b"}} for t in PROSE))),
    "a longer detail": ("a.jsonl", lines(*({"q": t, "user": {"bio": t * 2}} for t in PROSE))),
    "one source for all": ("a.jsonl", lines(*({"from": "a site", "post": {"q": t}} for t in PROSE))),
    "chats": (
        "a.jsonl",
        lines(
            *({"id": LONG_ID, "turns": [{"from": "human", "value": t} for t in ts]} for ts in ([A, B], [C]))
        ),
    ),
    "a field by its last key": (
        "a.jsonl",
        lines(*({"text": "Not this one", "pair": {"en": t}} for t in PROSE)),
        "--column",
        "en",
    ),
}


@pytest.mark.parametrize("case", READ)
def test_the_texts_are_read_whole_and_nothing_else(case, tmp_path):
    assert read(tmp_path, *READ[case]) == sorted(PROSE)


def test_quotes_in_a_tsv_do_not_glue_rows_together(tmp_path):
    texts = ['"It begins', C, 'and it ends"']
    content = "sentence\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)
    assert read(tmp_path, "a.tsv", content) == sorted(texts)


def test_a_cell_of_any_length(tmp_path):
    assert read(tmp_path, "a.csv", f'id,text\n1,"{A * 10_000}"\n') == [A * 10_000]


GLUED = 'text,n\n"It begins,1\nand ends",0\n'
REFUSED = {
    "a stray quote": ("a.csv", f'id,text\n1,"{A}"\n2,"A 7" record"\n', "line 3 has a stray quote"),
    "a file cut short": ("a.csv", f'id,text\n1,"{A}"\n2,"Slow at', "line 3 has a stray quote"),
    "commas without quotes": ("a.csv", f"id,text,n\n1,{C},0\n2,{A},1\n", "line 3 has 4 cells"),
    "likewise, with no header": ("a.csv", f"1,{A}\n2,{C}\n3,{B}\n", "line 2 has 2 cells"),
    "quotes around rows": ("a.csv", GLUED, "line 2 opens a quote.*--quotes"),
    "one comma in each line": ("a.csv", f"{A}\n{B}\n", "--delimiter none"),
    "a table of ids": ("a.csv", "key,file\na1,x/1.png\na2,x/2.png\n", "ids, labels or numbers"),
    "records of ids": ("a.jsonl", lines({"id": "a1", "ids": [5]}, {"id": "a2", "ids": [6]}), "only ids"),
    "records of tokens": (
        "a.jsonl",
        lines({"sentence": A.split()}, {"sentence": B.split()}),
        "single tokens",
    ),
    "text under many keys": ("a.json", json.dumps({"a": A, "b": B, "c": C}), "many keys"),
    "deep nesting": ("a.json", "[" * 100_000, "not JSON"),
    "an unknown encoding": ("a.txt", "。、良い".encode("shift_jis"), "--encoding"),
    "UTF-16 with no mark": ("a.txt", A.encode("utf-16-le"), "NUL.*--encoding"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_file_that_would_give_fragments_or_ids_is_refused(case, tmp_path):
    name, content, message = REFUSED[case]
    with pytest.raises(FxQuantError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


@pytest.mark.parametrize(
    ("content", "option", "texts"),
    [
        (GLUED, "--quotes=text", ['"It begins', 'and ends"']),
        (GLUED, "--quotes=csv", ["It begins,1\nand ends"]),
        (f"{A}\n{B}\n", "--delimiter=none", [B, A]),
        (f"{A}\n{B}\n", "--delimiter=,", ["funny scenes.", "then tense."]),
    ],
)
def test_an_option_settles_what_is_unclear(content, option, texts, tmp_path):
    assert read(tmp_path, "a.csv", content, option) == texts


def test_an_option_that_does_not_fit_is_refused(tmp_path):
    with pytest.raises(FxQuantError, match="not a text file in utf-8"):
        read(tmp_path, "a.txt", "café".encode("cp1252"), "--encoding", "UTF8")
    with pytest.raises(FxQuantError, match=r"'a\.text', 'b\.text'"):
        read(tmp_path, "a.json", json.dumps({"a": {"text": A}, "b": {"text": B}}), "--column", "text")
    for option in ("--encoding=hex", "--encoding=nothing", "--delimiter=ab"):
        with pytest.raises(SystemExit):
            read(tmp_path, "a.txt", A, option)


def test_the_command_says_what_it_read_and_what_it_left(tmp_path, capsys):
    assert read(tmp_path, "a.csv", "id,text\n" + f"1,{C}\n" * 200 + f"2,{A}\n") == [C] * 200
    read(tmp_path, "a.json", json.dumps({"train": [{"text": A}, {"text": B}], "test": [{"text": C}]}))
    said = capsys.readouterr().err
    for part in ("200 texts from column 'text'", repr(C), "line 202", "field 'train.text'", "'test.text'"):
        assert part in said
