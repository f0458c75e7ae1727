# Each target installs what it needs into a virtual environment of its own Python version.
PYTHON ?= python3
VENV := .venv-$(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
RUN := $(VENV)/bin/python

.PHONY: demo experiments test lint bench clean

demo: $(VENV)/experiments.installed
	$(RUN) -m experiments.demo

experiments: $(VENV)/experiments.installed
	$(RUN) -m experiments.matrix_similarity
	$(RUN) -m experiments.spdnet_robustness

test: $(VENV)/dev.installed
	$(RUN) -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: $(VENV)/dev.installed
	$(RUN) -m ruff check
	$(RUN) -m ruff format --check
	$(RUN) -m mypy

bench: $(VENV)/benchmarks.installed
	$(RUN) -m experiments.benchmarks $(ARGS)

clean:
	rm -rf .venv-* results

$(VENV)/%.installed: pyproject.toml
	test -x $(RUN) || $(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install --quiet --editable '.[$*]'
	touch $@
