"""How text is laid out, and how its cells are typed."""

import datetime as dt
import weakref

import pandas as pd
import pyarrow as pa
import pytest
from reading import notes, read, text

import betahat as bh
from betahat.sources.csv import cells as csv_cells
from betahat.sources.csv import evidence, reader


def column(*cells, separator=",", **options):
    rows = "".join(f'{row}{separator}"{cell}"\n' for row, cell in enumerate(cells))
    return text(f"id{separator}x\n{rows}", **options)


def day(*parts):
    return (dt.datetime(*parts) - dt.datetime(1970, 1, 1)) / dt.timedelta(days=1)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234.5", "12", "1,234,567"], [1234.5, 12, 1234567]),
        (["1.234,5", "12", "0,25"], [1234.5, 12, 0.25]),
        (["1\xa0234,5", "2"], [1234.5, 2]),
        (["1'234.5", "12,34,567.5"], [1234.5, 1234567.5]),
        (["$1,200", "($30.50)", "-$4", "$0"], [1200, -30.5, -4, 0]),
        (["12,5 €", "3 €"], [12.5, 3]),
        (["1.250", "2.125", "3"], [1.25, 2.125, 3]),
        (["$3.499", "$3.259"], [3.499, 3.259]),
        (["5%", "12.3%", "-0.7%", "0"], [0.05, 0.123, -0.007, 0]),
        (["−2", "3-", "+4", "1e-3", ".5"], [-2, -3, 4, 0.001, 0.5]),
        (["1", "NA", "", "-", "#N/A", "None", "2"], [1, None, None, None, None, None, 2]),
        (["9007199254740993", "1"], [9007199254740993, 1]),
        (["TRUE", "false", ""], [True, False, None]),
        (["2024-02-29", "2024-03-01T06:00:00Z"], [day(2024, 2, 29), day(2024, 3, 1, 6)]),
        (["2024-03-01 08:00+02:00"], [day(2024, 3, 1, 6)]),
        (["01/02/2024", "13/02/2024"], [day(2024, 2, 1), day(2024, 2, 13)]),
        (["1/2/2024 6:00 PM", "2/13/24"], [day(2024, 1, 2, 18), day(2024, 2, 13)]),
        (["01.02.2024"], [day(2024, 2, 1)]),
        (["3-Jan-24", "March 5, 2024"], [day(2024, 1, 3), day(2024, 3, 5)]),
    ],
)
def test_spellings(cells, expected):
    assert read(column(*cells))["x"] == expected


@pytest.mark.parametrize(
    "cells",
    [
        ["None", "Some", "-", "?"],
        ["10-19", "20-29", "60+"],
        ["0", "1", "2", "3+"] * 3,
        ["2", "4", "5more", "<1", "6 or more"] * 3,
        ["2D", "3D"],
        ["1.2.3", "1.2.4"],
        ["a", "b", "c", "1"],
        ["12345678901234567890", "12345678901234567891"],
    ],
)
def test_categories_stay_as_written(cells):
    assert read(column(*cells))["x"] == cells


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1,234", "2,345"], "'1,234' in row 1.*--decimal"),
        (["1.200 €", "2.355 €"], "'1.200 €' in row 1.*--decimal"),
        (["1.200", "2.355", "950"], "'1.200' in row 1.*--decimal"),
        (["1.2", "ND", "2.2", "ND", "ND", "ND"], "'ND' in row 2"),
        (["01/02/2024", "03/04/2024"], "'01/02/2024' in row 1.*--dates"),
        (["13/02/2024", "02/13/2024", "14/02/2024"], "'02/13/2024' in row 2"),
        (["2023-01-01", "2023-02-30"], "'2023-02-30' in row 2"),
        (["5%", "7"], "mixes units"),
        (["$5", "€7"], "mixes units"),
        (["1.5", "2,5", "3.5"], "'2,5' in row 2"),
        (["1.5 kg", "2.5 kg", "3 kg"], "with a unit"),
        (["1", "2"] * 9 + ["two"], "'two' in row 19"),
        (["1", "2"] * 9 + ["3+"], "'3.' in row 19"),
        ([*range(50), "<5", "<5"], "'<5' in row 51"),
    ],
)
def test_doubtful_columns_are_refused(cells, message):
    with pytest.raises(bh.BetahatError, match=message):
        read(column(*cells))


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1,234"], {"decimal": "."}, [1234]),
        (["1,234"], {"decimal": ","}, [1.234]),
        (["01/02/2024"], {"dates": "mdy"}, [day(2024, 1, 2)]),
        (["007", "7"], {"text": "x"}, ["007", "7"]),
        (["NA", "EU", ""], {"missing": []}, ["NA", "EU", None]),
        (["-99", "1"], {"missing": "-99"}, [None, 1]),
        (["-99", "1", "-99.5"], {"missing": ["-99", "-99.5"]}, [None, 1, None]),
    ],
)
def test_options_settle_doubts(cells, options, expected):
    assert read(column(*cells, **options))["x"] == expected


@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [
        ("2", "2.5", [2, 2.5]),
        ("2", "1,234.5", [2, 1234.5]),
        ("1,234", "2,5", [1.234, 2.5]),
        ("", "word", [None, "word"]),
        ("NA", "2024-01-01", [None, day(2024, 1, 1)]),
        ("2024-01-01T06:00", "2 Jan 2024", [day(2024, 1, 1, 6), day(2024, 1, 2)]),
        ("2024-01-01T06:00Z", "2024-01-01 09:00+03", [day(2024, 1, 1, 6)] * 2),
        ("01/02/2024", "01/13/2024", [day(2024, 1, 2), day(2024, 1, 13)]),
    ],
)
def test_the_last_row_can_change_the_reading(small_sizes, first, last, expected):
    assert read(column(*[first] * 5000, last))["x"] == [expected[0]] * 5000 + [expected[1]]


@pytest.mark.parametrize(
    "content",
    [
        '"","a","b"\n"1",1.5,"x y"\n"2",2.5,"z"\n',  # R's write.csv
        '"";"a";"b"\n"1";1,5;"x y"\n"2";2,5;"z"\n',  # write.csv2
        '"a" "b"\n"1" 1.5 "x y"\n"2" 2.5 "z"\n',  # write.table
        '"a","b"\n"1",1.5,"x y"\n"2",2.5,"z"\n',  # write.table(sep = ",")
        "a\tb\n1\t1.5\tx y\n2\t2.5\tz\n",
        "sep=;\r\na;b\r\n1,5;x y\r\n2,5;z\r\n",
        "a,b\r1.5,x y\r2.5,z",
        "a|b\n1.5|x y\n2.5|z\n(2 rows)\n",
        "a,b,\n1.5,x y,\n2.5,z,\n",
        "a,b\n1.5,x y,\n2.5,z,\n",
        '  a    b\n1.5    "x y"\n2.5    z\n',
        "# by me\n# one, two, three\na,b\n1.5,x y\n2.5,z\n",
        "Report,\nMade,2024\n,\na,b\n1.5,x y\n2.5,z\n,\nSource: us,\n",
        '# a b\n1.5 "x y"\n2.5 z\n',
        "a,b\r\n1.5,x y\r\n2.5,z\r\n\x1a",
        "a,b\n\n1.5,x y\n\n2.5,z\n\n",
    ],
)
def test_layouts(content):
    assert read(text(content), ["a", "b"]) == {"a": [1.5, 2.5], "b": ["x y", "z"]}


@pytest.mark.parametrize(
    "content",
    [
        "a,,c\nx,y,u\nz,w,v\nx,w,u\n",
        "a,b,\nx,NA,u\nz,3,v\nx,4,u\n",
        "a,b\n\nx,NA\nz,3\nx,4\n",
        "a,b\nx,NA\n\nz,NA\nx,4\n",
    ],
)
def test_no_row_is_taken_for_the_header(content):
    assert read(text(content))["a"] == ["x", "z", "x"]


def test_spellings_that_look_alike_are_one_level():
    source = column("O'Neil East", "O’Neil East", "O'Neil\xa0East", "O'Neil East", "Yes", "YES")
    assert read(source)["x"] == ["O'Neil East"] * 4 + ["Yes"] * 2
    assert "is read as" in notes(source)


def test_totals():
    rows = "brand,y\nShell,1\nBP,2\nEsso,3\n"
    assert read(text(rows + "Total,6\n"))["y"] == [1, 2, 3]
    assert "'Total, 6'" in notes(text(rows + "Total,6\n"))
    assert read(text(rows + "Total,4\nBP,1\nTotal,2\n"))["y"] == [1, 2, 3, 4, 1, 2]
    for last in ("Total,4\n", "Average,3\n"):
        with pytest.raises(bh.BetahatError, match="--footer 1"):
            read(text(rows + last))
        assert len(read(text(rows + last, footer=0))["y"]) == 4
        assert len(read(text(rows + last, footer=1))["y"]) == 3


def test_unlabelled_total_is_refused():
    rows = "".join(f"{n},{n * n}\n" for n in range(1, 11))
    with pytest.raises(bh.BetahatError, match=r"last row .* total of the others"):
        read(text(f"a,b\n{rows}55,385\n"))
    with pytest.raises(bh.BetahatError, match=r"first row .* total of the others"):
        read(text(f"a,b\n55,385\n{rows}"))


@pytest.mark.parametrize("labels", [("A Total", "B Total"), ("Subtotal", "Subtotal")])
def test_subtotals_are_refused(labels):
    rows = "g,y,x\na,1,2\nb,2,3\n{},3,5\nd,5,6\ne,6,8\n{},11,14\nGrand Total,14,19\n"
    for footer in (None, 1):
        with pytest.raises(bh.BetahatError, match=f"subtotals .*'{labels[0]}, 3, 5'"):
            read(text(rows.format(*labels), footer=footer))
    assert len(read(text(rows.format(*labels), footer=0))["y"]) == 7


def test_a_level_called_total_is_not_a_subtotal():
    rows = "surgery,days\n" + "partial,1\npartial,2\ntotal,3\npartial,4\ntotal,2\n" * 5
    assert len(read(text(rows))["days"]) == 25


@pytest.mark.parametrize("separator", [";", "\t"])
def test_a_day_and_month_do_not_show_the_decimal_mark(separator):
    other = "1.1" if separator == ";" else "01.02"
    with pytest.raises(bh.BetahatError, match="--decimal"):
        read(text(f"x{separator}other\n1.200{separator}{other}\n950{separator}{other}\n"), ["x"])


def test_beside_semicolons_a_version_does_not_make_commas_thousands():
    assert read(text("x;version\n1.5;1.1\n2.125;1.2\n"), ["x"]) == {"x": [1.5, 2.125]}
    with pytest.raises(bh.BetahatError, match=r"'1,200' in row 1.*--decimal"):
        read(text("x;version\n1,200;1.1\n2,350;1.2\n"), ["x"])


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_first_accent_may_come_late(small_sizes, encoding):
    content = "a,b\n" + "1,Bern\n" * 5000 + "2,Zürich\n"
    assert read(text(content.encode(encoding)))["b"][-1] == "Zürich"


@pytest.mark.parametrize("last", ["2023-02-30", "soon", "45292"])
def test_a_late_cell_among_dates_is_refused(small_sizes, last):
    with pytest.raises(bh.BetahatError, match=f"'{last}' in row 3001"):
        read(column(*["2023-01-01"] * 3000, last))


def test_named_encoding():
    assert read(text("a,b\n1,Łódź\n".encode("cp1250"), encoding="cp1250"))["b"] == ["Łódź"]
    with pytest.raises(bh.BetahatError, match="--encoding"):
        read(text(b"a,b\n1,\xfc\n", encoding="utf-8"))


@pytest.mark.parametrize(
    "content", [b"", b"\n\n", b"<?xml ?><a/>", b"\0\1\2\xff" * 50, b"PK\x03\x04cut"]
)
def test_what_is_no_table_is_refused(content):
    with pytest.raises(bh.BetahatError):
        read(text(content))


def test_originals_have_the_rows_that_open_numbers(small_sizes):
    rows = "".join(f'{n},"line\n\n{n % 3}"\n' + ",\n\n" * (n % 97 == 0) for n in range(3000))
    source = text(f"Title\n\nid,note\n{rows}Source: us\n")
    originals = pa.Table.from_batches(source.originals()).to_pydict()
    assert list(map(int, originals["id"])) == read(source, ["id"])["id"] == list(range(3000))
    assert originals["note"] == read(source, ["note"])["note"]


def test_augment_types_numbers_and_keeps_codes(saved):
    path = saved("zip;x;y\n007;1,5;2\n010;2,5;3\n011;3;7\n012;5;8\n")
    frame = bh.ols("y ~ x", path).augment(path)
    assert frame["zip"].to_list() == ["007", "010", "011", "012"]
    assert frame["x"].to_list() == [1.5, 2.5, 3, 5]


def test_prediction_reads_columns_as_they_were_fitted():
    fit = bh.ols("y ~ g", pd.DataFrame({"g": ["1", "1", "b", "b"], "y": [1, 3, 5, 7]}))
    assert fit.predict(text("g,z\n1,0\n1,0\n")).tolist() == pytest.approx([2, 2])


@pytest.mark.parametrize(
    "note", ["a\nb", "a\rb" * 40, "a\r\nb", 'a "b"', "a, b", "a" * 2500], ids=len
)
def test_quoted_and_long_cells_are_whole_wherever_a_block_ends(small_sizes, note):
    cells = [note.replace('"', '""')] * 600
    assert read(column(*cells))["x"] == [note] * 600


@pytest.mark.parametrize("start", range(56, 72))
def test_a_quote_is_judged_alike_at_any_offset(start):
    padding = "x" * start
    found = read(text(f'a,b\n{padding},"1,2"\n{padding}" wide,b\n{padding}, "c,d"\n', text="b"))
    assert found == {"a": [padding, f'{padding}" wide', padding], "b": ["1,2", "b", "c,d"]}


@pytest.mark.parametrize("first_word", [100, 2900])
def test_late_words_leave_other_columns_parsed_as_numbers(small_sizes, monkeypatch, first_word):
    examined = set()

    def examine_text(cells, *others):
        examined.update(cells.dictionary.to_pylist())
        return evidence.examine_text(cells, *others)

    monkeypatch.setattr(reader, "examine_text", examine_text)
    rows = "".join(f"{n}.25,{'late' * (n >= first_word)}\n" for n in range(3000))
    found = read(text(f"x,note\n{rows}"))
    assert found["x"] == [n + 0.25 for n in range(3000)]
    assert found["note"] == [None] * first_word + ["late"] * (3000 - first_word)
    assert examined == {"", "late"}


def test_series_that_start_at_different_rows_do_not_keep_the_text(small_sizes, monkeypatch):
    alive, most = weakref.WeakSet(), []

    def split(chunk, *others):
        alive.add(chunk)
        most.append(len(alive))
        return csv_cells.split(chunk, *others)

    monkeypatch.setattr(reader, "split", split)
    rows = (",".join("1.25" * (n >= 200 * k) for k in range(30)) for n in range(6000))
    read(text("\n".join([",".join(f"x{k}" for k in range(30)), *rows])))
    assert len(most) > 30 and max(most) < 10


@pytest.mark.parametrize("blank", [63, 64, 500])
def test_a_clue_far_down_a_column_is_found_in_its_row(small_sizes, blank):
    rows = "".join(f"{n}.5,{'0' if n < blank else '7'}\n" for n in range(600))
    with pytest.raises(bh.BetahatError, match=rf"mixes units.*'7' in row {blank + 1} "):
        read(text(f"a,b\n{rows}" + "0.5,0\n" * 5000 + "0.5,5%\n"))


def test_a_file_read_in_grown_chunks_names_the_right_line(small_sizes, saved):
    rows = [f"{n}.125,{n}.25\n" for n in range(20_000)]
    assert read(saved("a,b\n" + "".join(rows)))["b"] == [n + 0.25 for n in range(20_000)]
    rows[15_000] = "1.5,oops\n"
    with pytest.raises(bh.BetahatError, match=r"'oops' in row 15001 \(line 15002 "):
        read(saved("a,b\n" + "".join(rows)))
