import csv
import gzip
import json

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from queuepretrain import UserError
from queuepretrain.data import tables

COLUMNS = [tables.image_column(None), tables.text_column(None)]
CLEAN = {"image": ["a.jpg", "b.jpg"], "text": ["red cap", "café mug"]}


def read(tmp_path, content, name="t.csv", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tables.read_table(tmp_path / name, COLUMNS, **options)


@pytest.mark.parametrize(
    "content",
    [
        "image,caption\na.jpg,red cap\nb.jpg,café mug",
        "image;caption\na.jpg;red cap\nb.jpg;café mug\n",
        "filepath\ttitle\na.jpg\tred cap\nb.jpg\tcafé mug\n",
        "text|file_name\nred cap|a.jpg\ncafé mug|b.jpg\n",
        "\ufeffimage,caption\r\na.jpg,red cap\r\nb.jpg,café mug\r\n",
        "image,caption\ra.jpg,red cap\rb.jpg,café mug\r",
        "\nimage,caption\n\na.jpg,red cap\n,\n  \nb.jpg,café mug\n\n",
        ' IMAGE , Caption \na.jpg , red cap\nb.jpg, "café mug" \n',
        "Spring catalogue, by image\n\nFile Name;Text\na.jpg;red cap\nb.jpg;café mug\n",
        "sep=;\nimage;caption;;\na.jpg;red cap;;\nb.jpg;café mug;;\n",
        ",image,caption\n0,a.jpg,red cap\n1,b.jpg,café mug\n",
        "image,caption\na.jpg,red cap\n\ufeffimage,caption\nb.jpg,café mug\n",
        '"image","caption"\n"a.jpg","red cap"\n"b.jpg","café mug"\n',
    ],
)
def test_tables_as_people_save_them(tmp_path, content):
    assert read(tmp_path, content) == CLEAN


def test_json_lines_and_parquet(tmp_path):
    records = [{"file_name": "a.jpg", "text": "red cap"}, {"File_Name": "b.jpg", "text": "café mug"}]
    assert read(tmp_path, "\ufeff" + "\r\n\r\n".join(map(json.dumps, records)), "t.jsonl") == CLEAN
    assert read(tmp_path, json.dumps(records, indent=1), "t.json") == CLEAN
    parquet.write_table(pyarrow.table(CLEAN), tmp_path / "t.parquet")
    assert tables.read_table(tmp_path / "t.parquet", COLUMNS) == CLEAN


def test_text_stays_text(tmp_path):
    assert read(tmp_path, "image,caption\na.jpg,N/A\nb.jpg,None\nc.jpg,007\nd.jpg\n")["text"] == [
        "N/A",
        "None",
        "007",
        "",
    ]


@pytest.mark.parametrize("last", ['monitor 24"', 'a 24" monitor', "plain"])
@pytest.mark.parametrize("image_first", [True, False])
@pytest.mark.parametrize("between", [0, 5])
def test_a_stray_quote_never_merges_rows(tmp_path, last, image_first, between):
    texts = ['"Big sale', *["cap"] * between, last]
    rows = [("image", "caption"), *((f"{n}.jpg", text) for n, text in enumerate(texts))]
    assert read(tmp_path, "\n".join(",".join(row if image_first else row[::-1]) for row in rows))["text"] == texts


@given(st.lists(st.text('ab ,;"\n\t', min_size=1).filter(str.strip), min_size=1, max_size=5), st.booleans())
def test_whatever_a_csv_writer_quotes_is_read_back(tmp_path_factory, texts, image_first):
    path = tmp_path_factory.mktemp("table") / "t.csv"
    rows = [("image", "caption"), *(("a.jpg", text) for text in texts)]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(row if image_first else row[::-1] for row in rows)
    assert [text.split() for text in tables.read_table(path, COLUMNS)["text"]] == [text.split() for text in texts]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("image,caption\na.jpg,café\n".encode("cp1252"), "t.csv", "t.csv is not utf-8 text.*data.encoding"),
        ("sku;blurb\n1;x\n", "t.csv", "no image column.*Columns found: sku, blurb"),
        ("image,caption,Caption\na.jpg,x,y\n", "t.csv", "two columns named"),
        ("image,caption\na.jpg,red, white and blue\n", "t.csv", "line 2: 3 cells under 2 columns"),
        ("", "t.csv", "is empty"),
        ('{"image": "a.jpg", "text": "x"}\n{"image": \n', "t.jsonl", "line 3: not valid JSON"),
        ("PK", "t.xlsx", "save it as CSV"),
        ("junk", "t.parquet", "not a readable Parquet"),
    ],
)
def test_refusals_name_the_cause(tmp_path, content, name, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content, name)


def test_a_named_encoding(tmp_path):
    content = "image\tcaption\na.jpg\tred cap\nb.jpg\tcafé mug\n".encode("utf-16")
    assert read(tmp_path, content, encoding="utf-16") == CLEAN


@pytest.mark.parametrize(
    "text", ["Red shoe\nSee side.jpg, back view", "Red shoe\nside.jpg, back view", "Files:\na.jpg\nb.jpg"]
)
def test_a_quoted_cell_of_several_lines_may_name_images(tmp_path, text):
    assert read(tmp_path, f'image,caption\na.jpg,"{text}"\nb.jpg,x\n')["text"] == [text, "x"]


def test_a_spreadsheets_numbers_are_read_as_typed(tmp_path):
    from openpyxl import Workbook

    book = Workbook()
    for row in (["Catalogue"], [], ["Image", "Title"], ["a.jpg", 7], [], ["b.jpg", "007"], ["c.jpg", 1.5]):
        book.active.append(row)
    book.active.merge_cells("A6:A7")
    book.save(tmp_path / "t.xlsx")
    expected = {"image": ["a.jpg", "b.jpg", "b.jpg"], "text": ["7", "007", "1.5"]}
    assert tables.read_table(tmp_path / "t.xlsx", COLUMNS) == expected
    book.copy_worksheet(book.active)
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(UserError, match="several sheets"):
        tables.read_table(tmp_path / "t.xlsx", COLUMNS)


def test_the_limit_applies_to_what_a_table_unpacks_to(tmp_path, monkeypatch):
    monkeypatch.setattr("queuepretrain.data.tables.text.MAX_TABLE_BYTES", 10_000)
    with pytest.raises(UserError, match="larger than the limit"):
        read(tmp_path, gzip.compress(b"image,text\n" + b"a.jpg,x\n" * 10_000), "t.csv.gz")
