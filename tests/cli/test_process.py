"""The command as a real process: what it loads, and how it ends."""

import os
import signal
import subprocess
import sys
from functools import partial
from subprocess import PIPE

import pytest
from support import HERE

import betahat as bh

BETAHAT = [sys.executable, "-m", "betahat"]
FIT = ["fit", "price ~ area + town", str(HERE / "files" / "clean.csv")]
posix_only = pytest.mark.skipif(os.name != "posix", reason="signals and pipes")


def loaded_by(code):
    script = f"import sys; {code}; print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    return set(done.stderr.decode().split())


def test_importing_betahat_loads_nothing_heavy():
    heavy = {"sklearn", "matplotlib", "dask", "distributed", "pyspark", "pandas", "polars"}
    assert not loaded_by("import betahat; betahat.ols, betahat.save") & heavy


def test_a_fit_loads_only_what_it_needs(tmp_path):
    arguments = [*FIT, "--json", "--save", str(tmp_path / "m.json")]
    loaded = loaded_by(f"from betahat.cli import run; assert run({arguments}) == 0")
    loaded -= loaded_by("import scipy.linalg")  # which brought scipy.sparse before SciPy 1.17
    assert not loaded & {"polars", "pandas", "rich", "matplotlib", "scipy.sparse", "scipy.stats"}


def test_an_ascii_stdout_gets_the_whole_summary():
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run([*BETAHAT, *FIT], capture_output=True, env=environment)
    assert (done.returncode, done.stderr) == (0, b"")
    assert rb"Z\xfcrich" in done.stdout and b"R2:" in done.stdout


def test_a_refusal_is_one_line():
    done = subprocess.run([*BETAHAT, "fit", "mpg ~ wieght", "example:auto"], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr.count(b"\n")) == (1, b"", 1)
    assert b"Did you mean 'weight'?" in done.stderr


@posix_only
@pytest.mark.parametrize("ending", ["SIGPIPE", "SIGINT", "SIGTERM"])
def test_an_early_end_is_quiet(tmp_path, ending):
    bh.save(bh.logit("default ~ balance", "example:default"), tmp_path / "m.json")
    command = [*BETAHAT, "predict", tmp_path / "m.json", "example:default"]
    # A shell's background job ignores SIGINT, and the child of such a test run would inherit that.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stdout=PIPE, stderr=PIPE, preexec_fn=heed) as process:
        # The output is larger than a pipe holds, so the process is now waiting to write.
        assert process.stdout.readline().startswith(b"default,student")
        if ending == "SIGPIPE":
            process.stdout.close()
        else:
            process.send_signal(getattr(signal, ending))
            process.stdout.read()
        assert process.stderr.read() == b""
    assert process.returncode == 128 + getattr(signal, ending)


@posix_only
@pytest.mark.parametrize("ending", ["SIGINT", "SIGTERM"])
def test_a_signal_that_a_library_turns_into_another_error_is_quiet(ending):
    program = f"""
import signal
import betahat as bh
from betahat.cli import main

def load(path):
    try:
        signal.raise_signal(signal.{ending})
    except BaseException:
        raise TypeError("not a Polars data type") from None

signal.signal(signal.SIGINT, signal.default_int_handler)
bh.load = load
main()
"""
    done = subprocess.run([sys.executable, "-c", program, "show", "m.json"], capture_output=True)
    assert (done.returncode, done.stderr) == (128 + getattr(signal, ending), b"")


@posix_only
def test_a_file_on_standard_input_is_not_overwritten(tmp_path):
    data = tmp_path / "rows"
    data.write_text("x,y\n1,2\n2,3\n3,5\n")
    with data.open() as stream:
        command = [*BETAHAT, "fit", "y ~ x", "-", "--save", data]
        done = subprocess.run(command, stdin=stream, capture_output=True)
    assert done.returncode == 1 and data.read_text().startswith("x,y")
