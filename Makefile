PYTHON ?= python3
CUDA ?= cu13
DEV := .venv
DEMO := .venv-demo
# The demo compares against torch, which it needs only where there is a GPU.
DEMO_TORCH := $(shell nvidia-smi -L >/dev/null 2>&1 && echo torch)

.PHONY: demo test lint

demo: $(DEMO)/installed
	$(DEMO)/bin/kgauge bench examples/swiglu.py

test: $(DEV)/installed
	$(DEV)/bin/pytest -n 2 --dist worksteal

lint: $(DEV)/installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

$(DEMO)/installed: pyproject.toml
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/pip install --quiet -e ".[$(CUDA)]" $(DEMO_TORCH)
	touch $@

$(DEV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/pip install --quiet -c constraints.txt torch==2.13.0 -e ".[cu13,ray,dev]"
	touch $@
