"""Files as archives, instruments and survey tools write them."""

import bz2
import datetime as dt
import re
import zipfile

import pytest
import xlsxwriter
from reading import notes, read, text

import betahat as bh
from betahat.base.errors import LimitError

X = [0.5 + 1.25 * n for n in range(12)]
Y = [3.5 + n * n % 7 for n in range(12)]
G = ["oak", "elm", "ash"] * 4
ROWS = "".join(f"{x},{y},{g}\n" for x, y, g in zip(X, Y, G, strict=True))
TABLE = {"x": X, "y": Y, "g": G}
NUMBERED = {"column1": X, "column2": Y, "column3": G}


def advised(content, option):
    """Read with the value of `option` that the refusal names."""
    with pytest.raises(bh.BetahatError, match=f"--{option}") as refusal:
        read(text(content))
    value = int(re.search(rf"--{option} (\d+)", str(refusal.value))[1])
    return read(text(content, **{option: value}))


@pytest.mark.parametrize("top", ["", "# from the lab\n\n"])
def test_no_header(top):
    assert read(text(top + ROWS, header=0)) == NUMBERED
    assert read(text(top + ROWS), list(NUMBERED)) == NUMBERED
    fit = bh.ols("column2 ~ .", text(top + ROWS))
    assert fit.coef == pytest.approx(bh.ols("y ~ .", TABLE).coef)
    assert fit.predict(text("0.5,0,oak\n")) == pytest.approx(fit.predict(NUMBERED)[:1])


def test_no_header_in_files_of_words_or_in_several(saved):
    assert read(text("a,u\nb,v\na,v\n"), ["column1"]) == {"column1": ["a", "b", "a"]}
    paths = [saved(ROWS, "1.data"), saved("9.5,1,elm\n" + ROWS, "2.data")]
    assert read(paths, ["column1"]) == {"column1": [*X, 9.5, *X]}


def test_a_real_header_is_never_a_row():
    for content in ("x,y,g\n" + ROWS, "p,q\na,u\nb,v\na,v\n"):
        assert notes(text(content)) == ""
        with pytest.raises(bh.BetahatError, match="no column 'column1'"):
            read(text(content), ["column1"])


def test_names_that_look_like_data_are_pointed_out():
    assert "--header 0" in notes(text(ROWS))
    assert notes(text(ROWS, header=1)) == ""
    with pytest.raises(bh.BetahatError, match=r"no column 'y'.*--header 0"):
        bh.ols("y ~ .", text(ROWS))


@pytest.mark.parametrize(
    "below",
    [
        "cm,kg,\n",
        "[m/s],%,-\n",
        "-,$,\n",
        '"How far,\nin all?",How heavy?,Which?\n"{""Id"":""Q1""}","{""Id"":""Q2""}",Q3\n',
        ",Response,Response\n",
    ],
)
def test_lines_below_the_header_that_fit_no_column_are_skipped(below):
    source = text("x,y,g\n" + below + ROWS)
    assert read(source) == TABLE
    assert "above the first row" in notes(source)
    assert next(source.originals()).num_rows == len(X)


def test_a_second_header_may_be_the_fuller():
    ticks = ROWS.replace("oak\n", "oak,Tea,,,Milk,\n").replace("m\n", "m,,Ale,,,Rum\n")
    top = "x,y,g,Drinks,,,,\n,Response,Response,Tea,Ale,Gin,Milk,Rum\n"
    assert read(text(top + ticks.replace("h\n", "h,,,Gin,,\n")), list(TABLE)) == TABLE


@pytest.mark.parametrize("first", ["NA,NA,yew", ",,oak", "?,2.5,yew", "99,,"])
def test_a_first_row_with_gaps_or_a_rare_level_is_kept(first):
    assert len(read(text(f"x,y,g\n{first}\n{ROWS}"))["g"]) == len(X) + 1


def test_a_bad_cell_in_the_first_row_is_refused():
    for content in (
        "x,y,g\nlots,2.5,oak\n" + ROWS,
        "who,y\nAl,absent\nBo,1\nCy,2\nDi,3\n",
        "rooms\nstudio\n1\n2\n3\n",
        "x,y,g\n4b,,\n" + ROWS,
    ):
        with pytest.raises(bh.BetahatError, match="in row 1 "):
            read(text(content))


def test_skip_gives_the_number_of_lines():
    assert read(text("x,y,g\n1,1,oak\n" + ROWS, skip=1)) == TABLE
    assert advised("x,y,g\ncm,kg,oak\n" + ROWS, "skip") == TABLE
    assert read(text("x,y,g\nall in metres\n" + ROWS)) == TABLE
    assert advised("x,y,g\nall,in,metres,or,kg\n" + ROWS, "skip") == TABLE
    with pytest.raises(bh.BetahatError, match="'cm' in row 1 "):
        read(text("x,y,g\ncm,kg,\n" + ROWS, skip=0))


@pytest.mark.parametrize(
    "end",
    [
        "\nBy year\nx,y,g\n2023,1.5,oak\n2024,2.5,elm\n",
        ",,\nx,y,g\n2023,1.5,oak\n",
        "Signed,by me,today\nAsk,in room B,please\n\n",
    ],
)
def test_a_refusal_of_what_follows_the_table_names_the_footer(end):
    assert advised("x,y,g\n" + ROWS + end, "footer") == TABLE


def test_a_bad_cell_within_the_table_is_not_blamed_on_a_footer():
    with pytest.raises(bh.BetahatError, match="--missing 'lots'"):
        read(text(f"x,y,g\n{ROWS}lots,2.5,oak\n{ROWS}"))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("x y g", '{}   {}\t"{}"'),
        ("x\ty  g", " {} \t {}\t\t{} "),
        ("x y g", "{}\t{}\t{}"),
        ("x\ty\tg", "{}\t\t{}\t{}"),
    ],
)
def test_runs_of_spaces_and_tabs(header, row):
    rows = "".join(row.format(*cells) + "\n" for cells in zip(X, Y, G, strict=True))
    assert read(text(f"{header}\n{rows}")) == TABLE
    if "\t\t" not in row:  # without a header, that may be an empty column
        assert read(text(rows, header=0)) == NUMBERED


def test_tabs_still_separate_cells_that_hold_spaces():
    content = "My own title\nfull name\tnet pay\nAl Bo\t1 200,5\nCy Di\t2 300,5\n"
    assert read(text(content)) == {"full name": ["Al Bo", "Cy Di"], "net pay": [1200.5, 2300.5]}


@pytest.mark.parametrize("form", ["%Y-%m", "%Y/%m", "%YM%m", "%m/%Y", "%b %Y", "%B %Y", "%Y %b"])
def test_months_are_their_first_days(form):
    months = [dt.date(2011, 12, 1), dt.date(2012, 2, 1), dt.date(2021, 5, 1)]
    source = text("id,m\n" + "".join(f"1,{month:{form}}\n" for month in months))
    assert read(source)["m"] == [(month - dt.date(1970, 1, 1)).days for month in months]


@pytest.mark.parametrize("cells", [["2009-10", "2010-11", "2012-13"], ["4711-01", "4711-02"]])
def test_seasons_and_part_numbers_are_not_months(cells):
    assert read(text("id,m\n" + "".join(f"1,{cell}\n" for cell in cells)))["m"] == cells


@pytest.mark.parametrize("mark", ["*", "***", "...", ":", "…", "??", "/", "_", "(-)"])
def test_any_mark_is_missing_among_numbers(small_sizes, mark):
    found = read(text("x,y,g\n" + ROWS * 200 + f"{mark},1.5,oak\n" + ROWS))
    assert found["x"] == [*X * 200, None, *X]


def test_doubtful_levels_get_a_note():
    assert "--missing '?'" in notes(text(f"x,y,g\n{ROWS}1,2,?\n"))
    assert "--missing ''" in notes(text("x,y,g\n" + ROWS.replace("oak", "NA")))


@pytest.mark.parametrize("level", [1, 5, 9])
def test_bzip2(level):
    assert read(text(bz2.compress(f"x,y,g\n{ROWS}".encode(), level))) == TABLE


@pytest.mark.parametrize(
    "content",
    [
        f"Trees\nof 2024\nx,y,g\n{ROWS}".replace("\n", "\r\r\n"),
        f"Trees\rof 2024\rx,y,g\n{ROWS}",
        f"x,y,g\r{ROWS}",
        f'"Trees\rof\r2024"\nx,y,g\n{ROWS}',
        'x,y,g,"unit\rprice"\n' + ROWS.replace("\n", ",1\n"),
        'x,y,g,"unit\nprice"\r' + ROWS.replace("\n", ",1\r"),
    ],
)
def test_a_bare_carriage_return_loses_no_row(content):
    assert read(text(content), list(TABLE)) == TABLE


def test_a_header_of_millions_of_columns_is_refused():
    with pytest.raises(LimitError, match="1,048,576 cells"):
        text("a," * 2_000_000 + "b\n1,2\n")


@pytest.mark.parametrize("declared", [True, False])
def test_a_stray_far_cell_is_refused_in_its_own_sheet_only(tmp_path, declared):
    with xlsxwriter.Workbook(tmp_path / "first.xlsx") as book:
        for name in ("tidy", "stray"):
            sheet = book.add_worksheet(name)
            for place, (heading, values) in enumerate(TABLE.items()):
                sheet.write_column(0, place, [heading, *values])
            sheet.write("AZ300000", "." if name == "stray" else None, book.add_format({"bold": 1}))
    path = tmp_path / "book.xlsx"
    with zipfile.ZipFile(tmp_path / "first.xlsx") as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            part = old.read(name)
            new.writestr(name, part if declared else re.sub(rb"<dimension [^>]*>", b"", part))
    assert read(path) == TABLE
    with pytest.raises(LimitError, match="column AZ and row 300,000"):
        bh.source(path, sheet="stray")


def test_the_encoding_is_not_doubted_when_the_names_are_plain():
    with pytest.raises(bh.BetahatError, match=r"Its columns are 'x', 'y', 'g'\.$"):
        bh.ols("y ~ weight", text("x,y,g\n" + ROWS))


@pytest.mark.parametrize(("header", "named"), [("x,y,h", "'g', 'h'"), ("x,y,g,y", "'y'")])
def test_files_with_other_columns_are_refused(saved, header, named):
    rows = ROWS.replace("\n", ",1\n") if header.count(",") > 2 else ROWS
    paths = [saved("x,y,g\n" + ROWS, "1.csv"), saved(f"{header}\n{rows}", "2.csv")]
    with pytest.raises(bh.BetahatError, match=f"differ in the columns {named}. .*same columns.$"):
        bh.ols("y ~ x", paths)
