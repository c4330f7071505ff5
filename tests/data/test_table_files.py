"""A table gives the same data set however it was saved, or a message that says why not."""

import csv
import gzip
import os

import numpy as np
import openpyxl
import pandas as pd
import pytest

from chainrule import UserError


def text(frame, **options):
    return frame.to_csv(index=False, **options)


def spaced(frame):
    cells = text(frame, sep="|").replace("Paris, Texas", '"Paris, Texas"')
    return cells.replace("|", ", ")


def with_amounts(frame, spell, **options):
    return text(frame.assign(amount=frame.amount.map(spell, na_action="ignore")), **options)


SPELLINGS = {
    "semicolons and decimal commas": lambda f: text(f, sep=";", decimal=","),
    "quoted decimal commas": lambda f: text(f, decimal=","),
    "tabs": lambda f: text(f, sep="\t"),
    "pipes": lambda f: text(f, sep="|"),
    "BOM": lambda f: "\ufeff" + text(f),
    "CRLF": lambda f: text(f, lineterminator="\r\n"),
    "CR": lambda f: text(f, lineterminator="\r"),
    "no last line end": lambda f: text(f).rstrip(),
    "spaces after separators": spaced,
    "all quoted": lambda f: text(f, quoting=csv.QUOTE_ALL),
    "header in capitals": lambda f: text(f.rename(columns=str.upper)),
    "title rows": lambda f: "Customers, by plan\nExported: 2024\n\n" + text(f),
    "padded title rows": lambda f: "Customers,,,,,,\n,,,,,,\n" + text(f),
    "empty rows": lambda f: text(f).replace("gold\n", "gold\n\n  \n,,,,,,\n"),
    "trailing separators": lambda f: text(f, lineterminator=",\n"),
    "two files joined": lambda f: text(f[:30]) + text(f[30:]),
    "line break in the header": lambda f: text(f.rename(columns={"home_city": "home\ncity"})),
    "names that look like patterns": lambda f: text(f.rename(columns={"zip": "*", "visits": "^a.*$"})),
    "a long free text": lambda f: text(
        f.assign(story=[f"story {row} {'words, ' * 20_000 * (row < 1)}end" for row in f.index])
    ),
    "pandas index": lambda f: f.to_csv(),
    "NA": lambda f: text(f, na_rep="NA"),
    "n/a": lambda f: text(f, na_rep="n/a"),
    "yes and no": lambda f: text(f.assign(member=f.member.map({True: "Yes", False: "No"}))),
    "ones and zeros": lambda f: text(f.astype({"member": int})),
    "whole numbers with a point": lambda f: text(f.astype({"visits": float})),
    "one label in capitals": lambda f: text(f).replace("gold", " GOLD", 1),
    "line break in a cell": lambda f: text(f.replace("New York", "New\nYork")),
    "a space after such a cell": lambda f: text(f).replace("New York", '"New\nYork" '),
    "thousands": lambda f: with_amounts(f, "{:,.2f}".format),
    "currency": lambda f: with_amounts(f, lambda v: f"${v:,.2f}" if v > 0 else f"(${-v:,.2f})"),
    "German": lambda f: with_amounts(
        f, lambda v: f"{v:,.2f} €".translate(str.maketrans(",.", ".,")), sep=";"
    ),
    "day first": lambda f: text(f, date_format="%d.%m.%Y"),
    "month first": lambda f: text(f, date_format="%m/%d/%y"),
    "month names": lambda f: text(f, date_format="%B %d, %Y"),
    "midnight": lambda f: text(f, date_format="%Y-%m-%dT%H:%M:%SZ"),
    "totals": lambda f: text(f) + f"{f.amount.sum()},{f.visits.sum()},,,,,Total\n",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_data(table, customers, assert_same, spelling):
    assert_same(table(SPELLINGS[spelling](customers)), table(customers))


@pytest.mark.parametrize("name", ["t.csv.gz", "t.TSV", "t [1].parquet", "t.xlsx"])
def test_every_format_gives_the_same_data(load, table, customers, assert_same, tmp_path, name):
    path = tmp_path / name
    if name.endswith("parquet"):
        import polars as pl

        columns = customers.astype(object).where(customers.notna(), None).to_dict("list")
        pl.DataFrame(columns).write_parquet(path)
    elif name.endswith("xlsx"):
        with pd.ExcelWriter(path) as book:
            pd.DataFrame({"Notes": ["none"]}).to_excel(book, sheet_name="About")
            customers.to_excel(book, sheet_name="Data", index=False, startrow=2, startcol=1)
    else:
        customers.to_csv(path, index=False, sep="\t" if "TSV" in name else ",")
    assert_same(load("table", path=path, target="y"), table(customers))


@pytest.mark.parametrize("spelling", ["tabs", "empty rows", "line break in a cell", "German", "day first"])
def test_batches_leave_no_seams(table, customers, assert_same, monkeypatch, spelling):
    whole = table(customers)
    monkeypatch.setattr("chainrule.data.tables.formats.batch_rows", lambda width: 7)
    assert_same(table(SPELLINGS[spelling](customers)), whole)


def test_a_long_table_is_read_as_its_parts_are(table, customers):
    keys = {"val_fraction": 0.0, "test_fraction": 0.0}
    long = table(SPELLINGS["German"](pd.concat([customers] * 15)), **keys)
    np.testing.assert_allclose(long.train.x[-80:], table(customers, **keys).train.x, atol=1e-5)


def test_a_workbooks_cells_are_read_as_they_show(load, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["tiny", "zip", "y"])
    for row in range(20):
        book.active.append([row * 1e-12, [2116, 10001][row % 2], row % 3])
        book.active.cell(row + 2, 2).number_format = "00000"
    book.save(path := tmp_path / "book.xlsx")
    tiny, code = load("table", path=path, target="y").preparation["features"]["columns"]
    assert (tiny["scale"], code["categories"]) == (pytest.approx(6e-12, abs=1e-12), ["02116", "10001"])
    book.active["A9"] = "#DIV/0!"
    book.save(path)
    with pytest.raises(UserError, match=r"tiny .* '#DIV/0!' in row 9"):
        load("table", path=path, target="y")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be"])
def test_other_usual_encodings_need_no_key(table, customers, assert_same, encoding):
    customers = customers.replace("gold", "doré")
    content = text(customers).encode(encoding)
    assert_same(dataset := table(content), table(customers))
    assert any("table.csv was read as" in note for note in dataset.notes)
    assert_same(table(content, encoding=encoding), table(customers))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_the_first_accent_may_come_late(table, encoding):
    content = "x,y\n" + "0.123456789,a\n0.25,b\n" * 9_000 + "0.5,Größe €\n"
    assert table(content.encode(encoding)).preparation["targets"]["labels"] == [["a", "b", "Größe €"]]


def test_another_encoding_is_named_by_its_key(table, customers, assert_same):
    customers = customers.replace("gold", "金、銀")
    content = text(customers).encode("shift_jis")
    with pytest.raises(UserError, match=r"data\.encoding"):
        table(content)
    assert_same(table(content, encoding="shift_jis"), table(customers))


def test_a_table_without_a_header_has_a_key(table, load, customers, assert_same, tmp_path):
    content = text(customers, header=False)
    for target in ("7", "y", str(customers.visits[0])):
        with pytest.raises(UserError, match=r"data\.header_row=0"):
            table(content, target=target)
    assert_same(table(content, target="7", header_row=0), table(customers))
    customers.to_excel(tmp_path / "t.xlsx", header=False, index=False)
    assert_same(load("table", path=tmp_path / "t.xlsx", target="7", header_row=0), table(customers))


def test_formulas_without_stored_values_are_named(load, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["x", "double", "y"])
    for row in range(2, 22):
        book.active.append([row / 7, f"=A{row}*2" if row > 9 else row / 3.5, row % 2])
    book.save(path := tmp_path / "book.xlsx")
    with pytest.raises(UserError, match=r"Column double .* formula with no stored value in row 10"):
        load("table", path=path, target="y")
    assert load("table", path=path, target="y", ignore="double").problem.input_shape == (1,)


@pytest.mark.parametrize("source", ["table", "arrays", "images"])
def test_a_pipe_is_refused(load, tmp_path, source):
    os.mkfifo(tmp_path / "pipe.npz")
    with pytest.raises(UserError, match="is a pipe"):
        load(source, path=tmp_path / "pipe.npz")


@pytest.mark.parametrize("cell", ["1.250", "1,250"])
def test_an_ambiguous_number_is_settled_by_its_key_or_another_column(table, raw_column, cell):
    content = "x;y\n" + f"{cell};a\n7;b\n" * 5
    with pytest.raises(UserError, match=r"in row 2, which can be read in two ways. Set data\.decimal=point"):
        table(content)
    with_point, with_comma = (1.25, 1250) if "." in cell else (1250, 1.25)
    assert raw_column(table(content, decimal="point"))[0] == pytest.approx(with_point)
    assert raw_column(table(content, decimal="comma"))[0] == pytest.approx(with_comma)
    assert raw_column(table("x;z;y\n" + f"{cell};0,5;a\n7;2;b\n" * 5))[0] == pytest.approx(with_comma)


def test_an_ambiguous_date_is_settled_by_its_key(table, raw_column):
    content = "when,y\n" + "01/02/2024 1:30 PM,a\n03/04/2024 12:00 AM,b\n" * 5
    with pytest.raises(UserError, match=r"'01/02/2024 1:30 PM' in row 2.*data\.date_order=day_first"):
        table(content)
    expected = [pd.Timestamp(moment).timestamp() for moment in ("2024-02-01 13:30", "2024-04-03")]
    np.testing.assert_allclose(
        raw_column(table(content, date_order="day_first"))[:2], expected, rtol=0, atol=1
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("x,y\n", "has a header but no rows"),
        ("x,x,y\n1,2,a\n3,4,b\n", "Columns 1 and 2 .* both called x"),
        ("x,z,y\n1,2,a\n3,b\n", "Row 3 .* has 2 cells and the header has 3"),
        ("x,y\n1,a\n\n3,5,b\n4,a\n", "Row 4 .* has 3 cells"),
        ("x,z,y\n1,2,3,a\n3,b\n5,6,a\n7,8,b\n", "Row 2 .* has 4 cells"),
        ('x,y\n1,a\n2,"b\n3,a\n', "quotation mark .* row 3"),
        ('x,z,y\n1,"big,a\n2,wide,b\n3,"small,a\n4,wide,b\n', "quotation mark .* row 2"),
        ('x,y\n1,a\n2,"b\n', "quotation mark .* row 3"),
        ("x,label\n1,a\n", "has no column y. Choose from x, label"),
        ("x,label\n1,n\n2,y\n3,n\n4,y\n", "has no column y. Choose from x, label"),
        ("x,z,y\n#1,2,a\n#2,b\n#3,4,b\n", "Row 3 .* has 2 cells"),
        ("x y\n1 a\n2 b\n", r"data\.separator"),
        ("x,y\n1,\n2,NA\n", "No row .* has a value for y"),
    ],
)
def test_a_faulty_file_gets_a_plain_message(table, content, message):
    with pytest.raises(UserError, match=message):
        table(content)


def test_keys_settle_the_separator_and_the_header(table, customers, assert_same):
    content = "y of all the plans we ever sold\n" + text(customers, sep=" ", na_rep="NA")
    assert_same(table(content, separator="space", header_row=2), table(customers))


@pytest.mark.parametrize("name", ["t.csv.gz", "t.parquet", "t.xlsx"])
def test_a_damaged_file_is_named(load, customers, tmp_path, name):
    (tmp_path / name).write_bytes(gzip.compress(text(customers).encode())[:-30])
    with pytest.raises(UserError, match="damaged or cut short"):
        load("table", path=tmp_path / name, target="y")


def test_a_misspelt_path_gets_the_nearest_name(load, tmp_path):
    (tmp_path / "penguins.csv").touch()
    with pytest.raises(UserError, match=r"Did you mean .*penguins\.csv"):
        load("table", path=tmp_path / "pengiuns.csv", target="y")


def test_a_table_that_cannot_fit_is_refused_at_its_first_batch(table, monkeypatch):
    monkeypatch.setattr("chainrule.memory.host_memory", lambda: 5_000_000)
    monkeypatch.delattr("chainrule.data.tables.columns.infer_kind")
    with pytest.raises(UserError, match=r"some 1,000,001 rows of 2 columns, would need"):
        table("x,y\n" + "1,a\n" * 1_000_000)


def test_rows_above_the_header_are_counted(table, customers, assert_same):
    dataset = table("Customers\n\na,b,c,d,e,f,g\n" + text(customers) + "# exported, 2024\n#end\n")
    assert_same(dataset, table(customers))
    assert "Left out of table.csv: 2 rows above the header" in dataset.notes


def test_a_column_may_hold_its_own_name(table):
    assert len(table("Answers\nx,y\n" + "1,y\n2,n\n" * 10).train) == 14
