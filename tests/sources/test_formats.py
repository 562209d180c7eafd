"""The same rows from every kind of file and stream, small and large."""

import bz2
import datetime as dt
import errno
import gzip
import io
import lzma
import os
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
import xlsxwriter
from numpy.testing import assert_allclose
from pyarrow import parquet
from reading import notes, read, values

import betahat as bh
from betahat.sources import as_source
from betahat.sources.files import spool

RNG = np.random.default_rng(0)
N = 3000
FRAME = pl.DataFrame(
    {
        "g": np.sort(RNG.choice(["a", "b", "c"], N)),
        "x": RNG.normal(size=N),
        "k": RNG.integers(0, 9, N),
        "y": RNG.integers(0, 2, N),
    }
)
ROWS = FRAME.to_dict(as_series=False)
CSV = FRAME.write_csv().encode()


def written(write):
    def make(folder):
        write(folder / "rows")
        return folder / "rows"

    return make


def in_pieces(method):
    def make(folder):
        for number, piece in enumerate(FRAME.iter_slices(250)):
            getattr(piece.select(np.roll(piece.columns, number)), method)(folder / f"part{number}")
        return folder / "part*"

    return make


def in_groups(size):
    return written(lambda path: parquet.write_table(FRAME.to_arrow(), path, row_group_size=size))


def partitioned(folder):
    parquet.write_to_dataset(FRAME.to_arrow(), folder, partition_cols=["g"], preserve_order=True)
    (folder / "_SUCCESS").touch()
    return folder


FORMS = {
    "csv": written(FRAME.write_csv),
    "gzip": written(lambda path: path.write_bytes(gzip.compress(CSV))),
    "bz2": written(lambda path: path.write_bytes(bz2.compress(CSV))),
    "xz": written(lambda path: path.write_bytes(lzma.compress(CSV))),
    "open file": lambda _: io.BytesIO(CSV),
    "csv glob": in_pieces("write_csv"),
    "parquet glob": in_pieces("write_parquet"),
    "tiny row groups": in_groups(7),
    "row groups": in_groups(700),
    "one row group": in_groups(N),
    "partitioned": partitioned,
    "arrow file": written(FRAME.write_ipc),
    "arrow stream file": written(FRAME.write_ipc_stream),
    "lazy": lambda _: FRAME.lazy(),
    "stream": lambda _: FRAME.to_arrow().to_reader(100),
}


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows_and_fit(form, large, tmp_path, request):
    if large:
        request.getfixturevalue("small_sizes")
    source = bh.source(FORMS[form](tmp_path))
    assert read(source) == ROWS
    originals = pa.Table.from_batches(source.originals())
    assert list(map(float, originals["x"].to_pylist())) == ROWS["x"]
    assert_allclose(bh.logit("y ~ g + x", source).coef, bh.logit("y ~ g + x", FRAME).coef, 1e-9)


@pytest.mark.parametrize("size", [7, 700, N])
def test_parquet_parts_load_in_any_order_from_any_thread(small_sizes, tmp_path, size):
    with as_source(in_groups(size)(tmp_path)).open(["x", "g"]) as table:
        loaders = table.store.loaders
        order = [*range(len(loaders)), *RNG.integers(0, len(loaders), 60)]
        with ThreadPoolExecutor(4) as pool:
            for batch in pool.map(lambda number: loaders[number](), order):
                for name in ("x", "g"):
                    assert values(batch.columns[name]) == [ROWS[name][row] for row in batch.rows]


def test_standard_input_can_be_used_twice(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(CSV))))
    assert read("-") == read("-") == ROWS


def test_a_spent_stream_is_refused():
    stream = FRAME.to_arrow().to_reader()
    bh.ols("y ~ x", stream)
    with pytest.raises(bh.BetahatError, match="read before"):
        bh.ols("y ~ x", stream)


def test_a_failing_lazy_frame_is_refused():
    with pytest.raises(bh.BetahatError, match="cannot be computed"):
        read(FRAME.lazy().with_columns(pl.col("g").cast(pl.Int64)))


def test_parquet_files_that_differ(tmp_path):
    pl.DataFrame({"a": [1], "b": ["x"], "c": [1]}).write_parquet(tmp_path / "1.parquet")
    pl.DataFrame({"a": [2.5], "b": [3]}).write_parquet(tmp_path / "2.parquet")
    assert read(tmp_path, ["a", "c"]) == {"a": [1, 2.5], "c": [1, None]}
    pl.DataFrame({"a": [3], "b": [None]}).write_parquet(tmp_path / "3.parquet")
    with pytest.raises(bh.BetahatError, match=r"but int64 in \S*2.parquet. Save it with one type"):
        read(tmp_path, ["b"])


@pytest.mark.parametrize("form", ["gzip", "bz2", "xz", "row groups", "arrow file"])
def test_a_file_cut_short_is_refused(form, tmp_path):
    path = FORMS[form](tmp_path)
    path.write_bytes(path.read_bytes()[:-999])
    with pytest.raises(bh.BetahatError, match="cannot be read"):
        read(path)


@pytest.mark.parametrize("at", [12, 500, -6])
def test_a_damaged_gzip_file_is_refused(saved, at):
    packed = bytearray(gzip.compress(CSV))
    packed[at] ^= 0xFF
    with pytest.raises(bh.BetahatError, match=r"cannot be read|not a table"):
        read(saved(bytes(packed)))


@pytest.mark.parametrize("library", [gzip, bz2, lzma])
@pytest.mark.parametrize("junk", [b"\n", b"junk" * 9])
def test_stray_bytes_after_compressed_data_are_named(saved, library, junk):
    with pytest.raises(bh.BetahatError, match="followed by stray bytes"):
        read(saved(library.compress(CSV) + junk))


@pytest.mark.parametrize("library", [gzip, bz2, lzma])
def test_a_damaged_later_part_of_a_compressed_file_is_not_dropped(saved, library):
    cut = CSV.index(b"\n", len(CSV) // 2) + 1
    first, second = library.compress(CSV[:cut]), library.compress(CSV[cut:])
    assert read(saved(first + second)) == ROWS
    with pytest.raises(bh.BetahatError, match="damaged"):
        read(saved(first + second[:2] + b"\xff" + second[3:]))


@pytest.mark.parametrize("library", [gzip, bz2, lzma])
@pytest.mark.parametrize("n_zeros", [0, 4, 200_000])
def test_padding_and_empty_parts_of_a_compressed_file_are_passed_over(saved, library, n_zeros):
    parts = CSV[:7], b"", CSV[7:]
    assert read(saved(b"".join(library.compress(part) + bytes(n_zeros) for part in parts))) == ROWS


@pytest.mark.parametrize("library", [gzip, bz2, lzma])
@pytest.mark.parametrize("end", [3, -1])
def test_a_later_part_that_is_cut_short_is_refused(saved, library, end):
    with pytest.raises(bh.BetahatError, match="cut short"):
        read(saved(library.compress(CSV) + library.compress(CSV)[:end]))


def test_a_zip_archive_is_told_from_a_workbook(tmp_path):
    with zipfile.ZipFile(tmp_path / "rows.zip", "w") as archive:
        archive.writestr("rows.csv", CSV)
    with pytest.raises(bh.BetahatError, match="unpack it"):
        read(tmp_path / "rows.zip")


def test_paths_that_lead_nowhere(saved):
    folder = saved(CSV, "houses.csv").parent
    with pytest.raises(bh.BetahatError, match=r"houses\.csv"):
        read(folder / "house.csv")
    with pytest.raises(bh.BetahatError, match="No data files"):
        read(folder / "*.parquet")


def test_workbook(tmp_path):
    path = tmp_path / "book.xlsx"
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yyyy"}) as book:
        book.add_worksheet("Cover").write(0, 0, "Annual report")
        sheet = book.add_worksheet("Data")
        sheet.write(0, 1, "A title")
        sheet.write_row(2, 1, ["x", "when", "ok", "g"])
        sheet.write_row(3, 1, [1.5e-12, dt.date(1970, 1, 3), True, "a, b"])
        sheet.write_row(4, 1, [1 / 3, dt.datetime(1970, 1, 2, 12), False, "None"])
        book.add_worksheet("Late").write_column(0, 0, ["x", *range(2000), "about 90"])
    expected = {"x": [1.5e-12, 1 / 3], "when": [2, 1.5], "ok": [True, False], "g": ["a, b", "None"]}
    for sheet in (None, "Data", "data", 2):
        assert read(bh.source(path, sheet=sheet)) == expected
    assert "Read sheet 'Data'" in notes(bh.source(path))
    with pytest.raises(bh.BetahatError, match="'about 90' in row 2001"):
        read(bh.source(path, sheet="Late"))
    with pytest.raises(bh.BetahatError, match="no sheet 'Date'"):
        bh.source(path, sheet="Date")


def sheet_of(path, cells, style=None):
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["y", "x"])
        sheet.write_column(1, 0, [place + 0.5 for place in range(len(cells))])
        sheet.write_column(1, 1, cells, style and book.add_format({"num_format": style}))
    return path


@pytest.mark.parametrize("cells", [[1.5, "3,456", 2], [1.234, "2,5", 3]])
def test_a_sheets_numbers_do_not_show_the_mark_of_its_text(cells, tmp_path):
    path = sheet_of(tmp_path / "book.xlsx", cells)
    with pytest.raises(bh.BetahatError, match="--decimal"):
        read(path)
    expected = [float(str(cell).replace(",", ".")) for cell in cells]
    assert read(bh.source(path, decimal=","))["x"] == expected


def test_a_sheets_text_may_show_its_own_mark(tmp_path):
    path = sheet_of(tmp_path / "book.xlsx", [1.234, "3,456", "12,345.50"])
    assert read(path)["x"] == [1.234, 3456, 12345.5]


def test_a_sheets_times_are_not_dates(tmp_path):
    path = sheet_of(tmp_path / "book.xlsx", [hours / 24 for hours in (0, 5.5, 49, 2000)], "[h]:mm")
    assert read(path)["x"] == ["00:00:00", "05:30:00", "49:00:00", "2000:00:00"]


@pytest.fixture
def temporary_files(small_sizes, monkeypatch):
    opened, make = [], tempfile.TemporaryFile

    def recorded(**options):
        opened.append(make(**options))
        return opened[-1]

    monkeypatch.setattr(tempfile, "TemporaryFile", recorded)
    return opened


def test_text_is_parsed_once_into_a_private_file(temporary_files, saved):
    path = saved(CSV)
    with as_source(path).open(["x", "y"]) as table:
        path.unlink()
        assert_allclose(bh.logit("y ~ x", table).coef, bh.logit("y ~ x", FRAME).coef)
        assert os.name != "posix" or os.fstat(temporary_files[0].fileno()).st_nlink == 0
    assert [file.closed for file in temporary_files] == [True]


@pytest.mark.parametrize(
    ("formula", "last"), [("y ~ x", b"a,1\n"), ("y ~ x", b"a,word,1,1\n"), ("y ~ log(x)", b"")]
)
def test_the_spool_goes_after_an_error(temporary_files, saved, formula, last):
    with pytest.raises(bh.BetahatError) as _held:
        bh.ols(formula, saved(CSV + last))
    assert [file.closed for file in temporary_files] == [True]


@pytest.mark.parametrize("form", ["csv", "lazy", "stream", "open file"])
def test_temporary_files_go_after_ctrl_c(temporary_files, tmp_path, monkeypatch, form):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(spool.TempFile, "append", interrupted)
    with pytest.raises(KeyboardInterrupt) as _held:
        bh.ols("y ~ x", FORMS[form](tmp_path))
    assert [file.closed for file in temporary_files] == [True]


@pytest.mark.parametrize("form", ["csv", "lazy", "stream", "open file"])
def test_a_full_disk(small_sizes, tmp_path, monkeypatch, form):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.pwritev", full, raising=False)
    with pytest.raises(bh.BetahatError, match=r"No space left.*TMPDIR"):
        bh.ols("y ~ x", FORMS[form](tmp_path))


@pytest.mark.parametrize("most_bytes", [None, 7, 1 << 20])
def test_a_temporary_file_gives_back_many_arrays(monkeypatch, most_bytes):
    """The system may move fewer bytes than asked, or (None) have no call for many buffers."""

    def short(move):
        def some(file, buffers, offset):
            return move(file, buffers if most_bytes > 7 else [buffers[0][:7]], offset)

        return some

    for name in ("preadv", "pwritev"):
        if most_bytes and hasattr(os, name):
            monkeypatch.setattr(os, name, short(getattr(os, name)))
        else:
            monkeypatch.delattr(os, name, raising=False)
    temp = spool.TempFile()
    values = [[np.arange(k, k + k % 4) * sign for k in range(3000)] for sign in (1, -1.5)]
    for load, arrays in zip(list(map(temp.dump, values)), values, strict=True):
        assert [x.tolist() for x in load()] == [x.tolist() for x in arrays]
    temp.close()


@pytest.mark.parametrize("group_rows", [7, 130, 100_000])
def test_parts_of_parquet_can_be_read_in_any_order(small_sizes, tmp_path, group_rows):
    x = np.arange(20_000.0)
    pl.DataFrame({"x": x}).write_parquet(tmp_path / "x.parquet", row_group_size=group_rows)
    with as_source(tmp_path / "x.parquet").open(["x"]) as table:
        loaders = table.local.loaders
        assert len(loaders) > 10
        for number in np.random.default_rng(0).integers(len(loaders), size=100):
            batch = loaders[number]()
            assert batch.columns["x"].tolist() == list(batch.rows)
        assert np.array_equal(np.concatenate([load().columns["x"] for load in loaders]), x)


@pytest.mark.parametrize("order", [[0, 1, 3, 2, 4, 5], [3, 0, 1, 2, 4, 5], [1, 5, 0, 4, 3, 2]])
def test_one_long_row_group_is_open_at_a_time(tmp_path, monkeypatch, order):
    """Each holds pages of every column. Threads that ask out of order must not read it twice."""
    monkeypatch.setattr("betahat.base.tuning.SPOOL_MEMORY_BYTES", 0)
    monkeypatch.setattr("betahat.base.tuning.SPOOL_PART_BYTES", 32 * 100)
    path, steps = tmp_path / "x.parquet", []
    pl.DataFrame({"x": np.arange(600.0)}).write_parquet(path, row_group_size=300)
    batches = parquet.ParquetFile.iter_batches

    def counted(*args, **options):
        steps.append(1)
        try:
            yield from batches(*args, **options)
        finally:
            steps.append(-1)

    with as_source(path).open(["x"]) as table:
        monkeypatch.setattr(parquet.ParquetFile, "iter_batches", counted)
        for number in order:
            batch = table.local.loaders[number]()
            assert batch.columns["x"].tolist() == list(range(100 * number, 100 * number + 100))
    assert steps == [1, -1, 1, -1]


def test_a_file_that_changes_is_refused(small_sizes, tmp_path, saved):
    path = FORMS["row groups"](tmp_path)
    with as_source(path).open(["x", "y"]) as table:
        bh.ols("y ~ x", table)
        FRAME.reverse().write_parquet(path)
        with pytest.raises(bh.BetahatError, match="changed while"):
            bh.ols("y ~ x", table)
    source = as_source(saved(CSV))
    saved(CSV + b"a,1,1,1\n")
    with pytest.raises(bh.BetahatError, match="changed while"):
        read(source)
