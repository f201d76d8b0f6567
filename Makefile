# Each target makes its own virtual environment, and remakes it when pyproject.toml changes.
PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint parity bench

demo: $(VENV)/has-examples
	$(VENV)/bin/python examples/recommender.py

test: $(VENV)/has-test
	$(VENV)/bin/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal --ignore tests/parity

lint: $(VENV)/has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

parity: $(VENV)/has-parity
	$(VENV)/bin/python -m pytest -q -n 2 --dist worksteal tests/parity

bench: $(VENV)/has-bench
	$(VENV)/bin/python -m benchmarks $(SUITES)

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

# PIP_ARGS goes to pip, as in: make test PIP_ARGS=jax==0.10.2
$(VENV)/has-%: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable ".[$*]" $(PIP_ARGS)
	touch $@
