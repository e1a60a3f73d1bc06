PYTHON ?= python3
CUDA ?= cu13
DEV := .venv
DEMO := .venv-demo
# The demo needs torch, and the tests CuPy and a CUDA build of JAX, only where there is a GPU.
HAS_GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
DEMO_TORCH := $(if $(HAS_GPU),torch)
TEST_GPU_PACKAGES := $(if $(HAS_GPU),cupy-cuda13x "jax[cuda13]")

.PHONY: demo test test-gpu test-versions lint bench

demo: $(DEMO)/installed
	$(DEMO)/bin/kgauge bench examples/swiglu.py

test: $(DEV)/installed
	$(DEV)/bin/pytest -n 2 --dist worksteal -m "not gpu"
	$(MAKE) test-gpu PYTHON=$(DEV)/bin/python

# Tests that read clocks or counters need the card to themselves. The others spend their time compiling, side by side.
ALONE := $(addprefix tests/,measure timeline cupti counters explain display cli integrations)
WORKERS ?= $(shell n=$$(nproc); echo $$((n < 12 ? n : 12)))
test-gpu:
	$(PYTHON) -m pytest -q -m gpu -n $(WORKERS) --dist worksteal $(addprefix --ignore=,$(ALONE))
	$(PYTHON) -m pytest -q -m gpu $(ALONE)

# The tests that depend on Triton or on NVIDIA's wheels, with the oldest and the newest of those. It needs no GPU.
# A CUDA build of torch would pin both, so it takes the CPU build, from the index that PIP_EXTRA_INDEX_URL names.
VENVS ?= .venv-
# tuner/ comes last: Triton 3.4 compiles nothing once its interpreter has run.
VERSION_TESTS := $(addprefix tests/,runtime/test_toolkit.py runtime/test_kernel.py runtime/test_cache.py \
	counters/test_structs.py counters/test_lines.py fusion/test_architectures.py fusion/test_tma_plans.py \
	integrations/test_triton_scopes.py timeline/test_builds.py timeline/test_triton.py timeline/test_operators.py timeline/test_zones.py tuner/test_triton.py)
# The newest CUPTI does not start without a driver, so these run only with the oldest.
CUPTI_TESTS := $(addprefix tests/,cupti/test_activity.py counters/test_count.py counters/test_live.py \
	counters/test_metrics.py counters/test_profile_collection.py timeline/test_samples.py)
# What the oldest do not do, as "Versions" in docs/limits.md lists it.
OLDEST_LIMITS := not sm_100 and not test_tritons_helpers_go_to_the_calling_line
test-versions: $(VENVS)oldest/installed $(VENVS)newest/installed
	$(VENVS)oldest/bin/pytest -q -m "not gpu" -k "$(OLDEST_LIMITS)" $(CUPTI_TESTS) $(VERSION_TESTS)
	$(VENVS)newest/bin/pytest -q -m "not gpu" $(VERSION_TESTS)

$(VENVS)%/installed: tests/versions/%.txt pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile -r $< torch==2.13.0+cpu hypothesis pytest pytest-timeout
	touch $@

lint: $(DEV)/installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

# Every figure in the docs. It needs a GPU; PYTHON needs torch, Triton, CuPy, JAX, transformers, timm and liger-kernel.
# SPACES is a directory of recorded search spaces; docs/tune.md says where they come from.
BENCHMARKS := timers verdicts first_use gate_stability pointwise real_code reductions models timeline attribution saving counters profile tuner liger_tuning training serving
bench:
	PYTHONPATH=src $(PYTHON) -m kgauge bench examples/swiglu.py
	set -e; for name in $(BENCHMARKS); do PYTHONPATH=src $(PYTHON) benchmarks/$$name.py; done
	$(if $(SPACES),PYTHONPATH=src $(PYTHON) benchmarks/search.py $(SPACES),@echo "Set SPACES for the search figures.")

$(DEMO)/installed: pyproject.toml
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/pip install --quiet -e ".[$(CUDA)]" $(DEMO_TORCH)
	touch $@

$(DEV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/pip install --quiet -c constraints.txt torch==2.13.0 -e ".[cu13,ray,dev]" $(TEST_GPU_PACKAGES)
	touch $@
