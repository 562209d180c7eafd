"""Mark as slow the tests that start Spark or a browser."""

import pytest

SLOW_FIXTURES = {"spark", "spark_classic", "spark_connect", "browser"}


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        # The fixture `engine` is given the name of another.
        if SLOW_FIXTURES & {*item.fixturenames, parameters.get("engine")}:
            item.add_marker(pytest.mark.slow)
