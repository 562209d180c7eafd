"""Run the manual's examples, and write what they print and draw into its pages.

A `text` block directly after an example holds what it prints. A picture directly after either is
the last figure that it drew. The examples of a page share one namespace and one temporary folder,
which starts with the files of docs/data and examples/data.
"""

import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
from matplotlib.figure import Figure
from PIL import Image

from betahat import BetahatWarning

DOCS = Path(__file__).resolve().parent
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
EXAMPLE = re.compile(
    r"(?:<!-- needs: (?P<needs>\w+) -->\n+)?"
    r"```(?P<language>python|sh)\n(?P<code>.*?)```"
    r"(?:\n\n```text\n(?P<output>.*?)```)?"
    r"(?:\n\n!\[[^\]]*\]\((?P<picture>[^)]+)\))?",
    re.DOTALL,
)


class Result(NamedTuple):
    example: re.Match[str]
    printed: str
    figure: Figure | None


def run_commands(code: str) -> None:
    """Run the `betahat` commands of a shell example, and print their output."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONUTF8": "1"}
    for command in re.findall(r"^betahat .*", code.replace("\\\n", ""), re.MULTILINE):
        done = subprocess.run(
            command, shell=True, capture_output=True, encoding="utf-8", env=environment
        )
        if done.returncode:
            raise RuntimeError(f"{command}\n{done.stderr}")
        print(done.stdout, end="")


def run_examples(text: str, folder: Path, spark: bool = True) -> Iterator[Result]:
    """Run a page's examples in order, in `folder`; without `spark`, all but those that start it."""
    plt.switch_backend("Agg")
    os.environ["PYSPARK_PYTHON"] = sys.executable  # so that Spark's workers find betahat
    shutil.copytree(DOCS / "data", folder, dirs_exist_ok=True)
    shutil.copytree(DOCS.parent / "examples/data", folder, dirs_exist_ok=True)
    namespace = {"__name__": "example"}
    for example in EXAMPLE.finditer(text):
        if example["needs"] == "spark" and not (spark and shutil.which("java")):
            continue
        with (
            contextlib.chdir(folder),
            contextlib.redirect_stdout(io.StringIO()) as printed,
            warnings.catch_warnings(action="ignore", category=BetahatWarning),
        ):
            if example["language"] == "python":
                exec(example["code"], namespace)
            else:
                run_commands(example["code"])
        yield Result(example, printed.getvalue(), plt.gcf() if plt.get_fignums() else None)
        plt.close("all")


def save_small(figure: Figure, path: Path) -> None:
    figure.savefig(path, dpi=90)
    Image.open(path).convert("RGB").quantize(256).save(path, optimize=True)


def rewrite(page: Path) -> None:
    """Replace the page's outputs and pictures with those of today's code."""
    text = page.read_text(encoding="utf-8")
    if "```text" not in text and "![" not in text:
        return
    pieces, position = [], 0
    with tempfile.TemporaryDirectory() as folder:
        for example, printed, figure in run_examples(text, Path(folder)):
            if example["output"] is not None:
                pieces += [text[position : example.start("output")], printed]
                position = example.end("output")
            if example["picture"]:
                save_small(figure, page.parent / example["picture"])
    page.write_text("".join(pieces) + text[position:], encoding="utf-8")


if __name__ == "__main__":
    for page in [Path(name).resolve() for name in sys.argv[1:]] or PAGES:
        rewrite(page)
