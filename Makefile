PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-all lint docs outputs bench sweep

demo: $(VENV)/.base
	$(BIN)/betahat fit "default ~ balance + income + student" example:default

test: $(VENV)/.test
	$(BIN)/pytest -q -n auto --dist loadfile -m "not slow"

# Adds the tests marked slow: Spark, the browser, PostgreSQL and long simulations.
test-all: test
	$(BIN)/pytest -q -n auto --dist loadfile -m slow

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

outputs: $(VENV)/.base
	$(BIN)/python docs/make_outputs.py

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ONLY)

sweep: $(VENV)/.bench
	$(BIN)/python -m benchmarks.sweep

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.docs $(VENV)/.bench: $(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
