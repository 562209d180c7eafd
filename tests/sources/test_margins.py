"""What statistics offices, loggers and scripts put around a table, and how they write quarters."""

from datetime import date

import pandas as pd
import pytest
from reading import notes, read, text

import betahat as bh
from betahat.base.errors import DataError

A, B, C = [1, 2, 3, 4, 5], [2.5, 4.5, 6.25, 8.5, 11.5], [7, 5, 9, 4, 6]
TABLE = {"a": A, "b": B, "c": C}
NUMBERED = ["column1", "column2", "column3"]


def rows(separator=",", end=""):
    return "".join(separator.join(map(str, row)) + end + "\n" for row in zip(A, B, C, strict=True))


COMMENTS = {
    "as wide as the table": "@ Tide gauge\n@ at the pier\n@ Checked daily\n",
    "with other separators": '@ Heights, in metres; see a|b\n@ A 5" pipe, "open\n@\n\n',
    "with numbers": "@ Updated 2020 5\n@ Version 2\n",
    "long": "".join(f"@ Remark {k}, of many\n" for k in range(300)),
}


@pytest.mark.parametrize("separator", ["  ", ",", "\t"])
@pytest.mark.parametrize("mark", ["#", "%", "//", "!", "*"])
@pytest.mark.parametrize("kind", COMMENTS)
def test_comments_are_neither_names_nor_rows(kind, mark, separator):
    comments = COMMENTS[kind].replace("@", mark)
    assert read(text(comments + separator.join("abc") + "\n" + rows(separator))) == TABLE
    expected = dict(zip(NUMBERED, TABLE.values(), strict=True))
    assert read(text(comments + rows(separator)), NUMBERED) == expected
    assert read(text(comments + rows(separator), header=0)) == expected


@pytest.mark.parametrize(
    ("top", "first"),
    [
        ("# One, two\n# Checked every day\n# a b c\n", "a"),
        ("% a b c\n", "a"),
        ("#a b c\n#s m kg\n", "#a"),
    ],
)
def test_the_last_comments_may_name_the_columns(top, first):
    assert read(text(top + rows(" "))) == {first: A, "b": B, "c": C}


def test_names_and_cells_may_start_with_the_mark_of_a_comment():
    assert list(read(text("% paid,b,c\n" + rows()))) == ["% paid", "b", "c"]
    assert read(text("*name,n\nAnn,\nBob,2\n")) == {"*name": ["Ann", "Bob"], "n": [None, 2]}
    assert read(text("#N/A,1,2\n" + rows(), header=0))["column2"] == [1, *B]
    assert read(text("#hex,n\n#f00,1\n#0f0,2\nnone,3\n"))["n"] == [1, 2, 3]


@pytest.mark.parametrize(
    ("separator", "units"), [(",", "s,m"), (",", ",m"), (";", "(s)"), ("  ", "   m  kg")]
)
def test_a_short_line_of_units_is_skipped(separator, units):
    source = text(f"{separator.join('abc')}\n{units}\n{rows(separator)}")
    assert read(source) == TABLE
    assert "Skipped 1 line above the first row" in notes(source)


def test_units_between_spaces_may_leave_out_the_first_column():
    assert read(text("site temp\n     degC\nA 1\nB 2\nC 4\n"))["temp"] == [1, 2, 4]


@pytest.mark.parametrize("first", ["9,1.5", "Zoe", "Zoe,1.5"])
def test_a_short_first_row_is_refused(first):
    with pytest.raises(DataError, match="line 2 of"):
        read(text(f"name,b,c\n{first}\nAnn,1,2\nBob,3,4\nCy,5,6\n"))


@pytest.mark.parametrize(
    "end",
    [
        '______\n"Until 2003: old\n\nborders; 2004; 7"\n(C) An office\nAs of: 01.03.2024\n',
        '______;;\n"A note\nof two lines";;\n',
        "Stand: 01.03.2024 / 09:15\n",
        '\n\nSymbol legend\n..;not available\n\nFootnotes\n1;"Revised"\n2;"See\n1"\nHow to cite\n',
        '\n"Only one\nnote"',
        "% end of data\n",
    ],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_closing_notes_are_skipped(end, line_end):
    source = text(("a;b;c\n" + rows(";") + end).replace("\n", line_end))
    assert read(source) == TABLE
    assert "below the table" in notes(source)


@pytest.mark.parametrize("end", ["6;1\n", "\n6;1\n", "6;1\nSource: us\n"])
def test_a_last_row_that_is_cut_short_is_no_note(end):
    with pytest.raises(DataError, match="2 cells in row 6"):
        read(text("a;b;c\n" + rows(";") + end))


def test_a_last_cell_of_several_lines_is_no_note():
    assert read(text('a,b\n1,x\n2,y\n3,"z\n\nSource: me"\n'))["b"][-1] == "z\n\nSource: me"


@pytest.mark.parametrize("header", ["a,b,c,", "a,b,c"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_rows_may_lack_the_final_separator(header, line_end):
    content = f'{header}\n6,1.5,\n{rows(end=",")}\n,,\n"7","2.5",3\n'.replace("\n", line_end)
    expected = {"a": [6, *A, 7], "b": [1.5, *B, 2.5], "c": [None, *C, 3]}
    assert read(text(content), ["a", "b", "c"]) == expected


def test_most_rows_may_lack_the_final_separator_that_the_header_has():
    content = 'a,b,\n1,"x,\ny"\n2,z,\n3,"p\nq,r\ns"\n4,w\n'
    assert read(text(content), ["a", "b"]) == {"a": A[:4], "b": ["x,\ny", "z", "p\nq,r\ns", "w"]}


def test_a_row_that_lacks_a_named_cell_is_still_refused():
    with pytest.raises(DataError, match="2 cells in row 6"):
        read(text(f"a,b,c,\n{rows(end=',')}6,1\n{rows(end=',')}"))


@pytest.mark.parametrize(
    "form",
    [
        "{y}Q{q}",
        "{y}-Q{q}",
        "{y} q{q}",
        "{y}:Q{q}",
        "{y}K{q}",
        "Q{q} {y}",
        "Q{q}/{y}",
        "{q}Q{y}",
        "Qtr {q} {y}",
    ],
)
def test_a_quarter_is_its_first_day(form):
    quarters = [(year, q) for year in range(2019, 2023) for q in (1, 2, 3, 4)]
    written = [form.format(y=year, q=q) for year, q in quarters]
    days = [(date(year, 3 * q - 2, 1) - date(1970, 1, 1)).days for year, q in quarters]
    source = text("when,y\n" + "".join(f"{when},{k % 3}\n" for k, when in enumerate(written)))
    assert read(source)["when"] == days
    assert bh.model_matrix("~ 0 + when", pd.DataFrame({"when": written}))["when"].to_list() == days
    assert bh.model_matrix("~ 0 + C(when)", source).width == len(written)


def test_a_fifth_quarter_is_refused():
    with pytest.raises(DataError, match="holds dates, but has '2021Q5'"):
        read(text("when,y\n2021Q3,1\n2021Q4,2\n2021Q5,3\n2022Q1,4\n"))


def test_a_name_that_is_not_found_may_be_in_another_encoding():
    content = "výška,čas\n1,2\n3,5\n4,4\n".encode("cp1250")
    with pytest.raises(DataError, match=r"no column 'čas'.*encoding="):
        bh.ols("čas ~ 1", text(content))
    with pytest.raises(DataError, match=r"not text in utf-8.*encoding="):
        text(content, encoding="utf-8")
    assert bh.ols("čas ~ 1", text(content, encoding="cp1250")).nobs == 3


def test_rows_of_another_width_below_a_gap_are_no_notes():
    with pytest.raises(DataError, match="footer=3"):
        read(text(f"a,b,c\n{rows()}\na,b,c,d\n1,2,3,4\n5,6,7,8\n"))
