"""Run a query on a Polars frame, in SQLite, DuckDB or a PostgreSQL of the tests' own."""

import os
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

import polars as pl


def _quoted(name):
    return '"' + name.replace('"', '""') + '"'


def _type(dtype):
    if dtype.is_float():
        return "REAL" if dtype == pl.Float32 else "DOUBLE PRECISION"
    if getattr(dtype, "time_zone", None):
        return "TIMESTAMPTZ"
    known = {pl.Boolean: "BOOLEAN", pl.Date: "DATE", pl.Datetime: "TIMESTAMP"}
    return "BIGINT" if dtype.is_integer() else known.get(dtype.base_type(), "TEXT")


def _create(table, frame):
    columns = ", ".join(f"{_quoted(name)} {_type(dtype)}" for name, dtype in frame.schema.items())
    return f"CREATE TEMPORARY TABLE {_quoted(table)} ({columns})"


def _result(cursor):
    names, rows = [column[0] for column in cursor.description], cursor.fetchall()
    return pl.DataFrame(rows, names, orient="row", infer_schema_length=None)


def in_sqlite(sql, frame, table="rows", setting=None):
    rows = frame.with_columns(pl.selectors.temporal().cast(pl.String)).rows()
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute(_create(table, frame))
        places = ", ".join("?" * frame.width)
        database.executemany(f"INSERT INTO {_quoted(table)} VALUES ({places})", rows)
        database.execute(setting or "SELECT 1")
        return _result(database.execute(sql))


@cache
def _duckdb():
    import duckdb

    return duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False})


def in_duckdb(sql, frame, table="rows", setting=None):
    with _duckdb().cursor() as database:
        database.register("given", frame.to_arrow())
        database.execute(f"CREATE TEMPORARY TABLE {_quoted(table)} AS SELECT * FROM given")
        database.execute(setting or "SELECT 1")
        return _result(database.execute(sql))


def in_postgres(database, sql, frame, table="rows", setting=None):
    with database.transaction(force_rollback=True), database.cursor() as cursor:
        cursor.execute(_create(table, frame))
        with cursor.copy(f"COPY {_quoted(table)} FROM STDIN") as copy:
            for row in frame.rows():
                copy.write_row(row)
        cursor.execute(setting or "SELECT 1")
        return _result(cursor.execute(sql))


def postgres_programs():
    """Find the folder of PostgreSQL's server, which Debian keeps off the path."""
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=""
    )
    return Path(found).resolve().parent if found else None


@contextmanager
def postgres_server(programs):
    """Start a server that listens only on a socket in a private folder, and connect to it."""
    import psycopg

    user = "nobody" if os.geteuid() == 0 else None  # it will not run as root
    with tempfile.TemporaryDirectory(prefix="betahat-pg-") as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [programs / program, "-D", f"{folder}/data", *arguments]
            subprocess.run(command, check=True, user=user, cwd=folder, stdout=subprocess.DEVNULL)

        run("initdb", "--no-sync", "--auth=trust", "--username=tests", "--no-locale", "-E", "UTF8")
        options = f"-k {folder} -p 5432 -c listen_addresses= -c fsync=off"
        run("pg_ctl", "start", "--wait", "-l", f"{folder}/log", "-o", options)
        try:
            where = {"host": folder, "port": 5432, "user": "tests", "dbname": "postgres"}
            with psycopg.connect(**where, autocommit=True) as database:
                yield database
        finally:
            run("pg_ctl", "stop", "--wait", "--mode=immediate")
