"""Start a browser, and mark as slow the tests that start one or Spark."""

import os
import shutil

import pytest

SLOW_FIXTURES = {"spark", "spark_classic", "spark_connect", "browser"}
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        # The fixture `engine` is given the name of another.
        if SLOW_FIXTURES & {*item.fixturenames, parameters.get("engine")}:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    root = hasattr(os, "geteuid") and os.geteuid() == 0
    with playwright.sync_playwright() as driver:
        launched = driver.chromium.launch(
            executable_path=chromium,
            args=CHROMIUM_FLAGS,
            ignore_default_args=["--hide-scrollbars"],  # which take room from a table
            chromium_sandbox=not root,
        )
        yield launched
        launched.close()
