# Each target installs what it needs into a virtual environment of its own Python version.
PYTHON ?= python3
VENV := .venv-$(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
RUN := $(VENV)/bin/python
PYTEST := $(RUN) -m pytest -n auto --maxprocesses 4 --dist worksteal
APPLICATIONS := example_weights weight_decay distillation image_prior text_adaptation
EXPERIMENTS := $(APPLICATIONS:%=applications.%) \
	matrix_similarity method_comparison oracle_complexity spdnet_robustness \
	hyper_representation robust_estimation domain_adaptation meta_learning low_rank_adaptation \
	hyper_cleaning natural_optimisation natural_search natural_inference networks singular_fisher \
	homotopy_toys rugged_search global_geometry classifier_robustness

.PHONY: demo experiments test test-slow lint docs bench device-check clean

demo: $(VENV)/experiments.installed
	$(RUN) -m experiments.demo

experiments: $(VENV)/experiments.installed
	for name in $(EXPERIMENTS); do $(RUN) -m experiments.$$name || exit; done

test: $(VENV)/dev.installed
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: $(VENV)/dev.installed
	$(PYTEST) -m slow $(ARGS)

lint: $(VENV)/dev.installed
	$(RUN) -m ruff check
	$(RUN) -m ruff format --check
	$(RUN) -m mypy

docs: $(VENV)/docs.installed
	$(RUN) -m mkdocs build

bench: $(VENV)/benchmarks.installed
	$(RUN) -m experiments.benchmarks $(ARGS)

device-check: $(VENV)/dev.installed
	$(RUN) -m experiments.benchmarks.device_check $(ARGS)

clean:
	rm -rf .venv-* .jax_cache results site

$(VENV)/%.installed: pyproject.toml
	test -x $(RUN) || $(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install --quiet --editable '.[$*]'
	touch $@
