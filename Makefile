# Each target does its own set-up, most in $(VENV). ARGS go to the program: make test ARGS="-k hook".
PYTHON ?= python3
VENV ?= .venv
SETUP = VENV="$(VENV)" $(PYTHON) scripts/setup_venv.py
RUN = "$(VENV)/bin/python" -m
SWEEPS = tests/concurrency/test_interrupts.py tests/concurrency/test_nested_calls.py \
	tests/cache/test_faults.py tests/cache/test_reentry.py tests/cache/test_model.py \
	tests/libraries/torch/test_torch_hook.py tests/libraries/jax/test_jax_hook.py \
	tests/run/test_listener.py

.PHONY: demo wheel test test-sweeps test-install test-old-examples test-kernels soak check-native \
	lint bench gallery gallery-suites
.NOTPARALLEL:

demo:
	@$(SETUP)
	$(RUN) memotable demo $(ARGS)

wheel:
	$(PYTHON) scripts/build_wheel.py $(ARGS)

test:
	@$(SETUP) test
	$(RUN) pytest --numprocesses=auto --dist=worksteal $(ARGS)

test-sweeps:
	POINTS=all $(MAKE) test ARGS="--timeout=1200 $(SWEEPS) $(ARGS)"

test-install:
	$(PYTHON) scripts/test_install.py $(ARGS)

test-old-examples:
	@$(SETUP) test
	"$(VENV)/bin/python" scripts/old_examples.py $(ARGS)

test-kernels:
	@$(SETUP) test
	"$(VENV)/bin/python" scripts/test_kernels.py $(ARGS)

soak:
	@$(SETUP) test
	PYTHONPATH=. "$(VENV)/bin/python" tests/helpers/soak.py $(ARGS)

check-native:
	$(MAKE) -C tests/native PYTHON="$(PYTHON)" $(ARGS)

lint:
	@$(SETUP) lint
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

bench:
	@$(SETUP) bench
	$(RUN) benchmarks $(ARGS)

gallery:
	@$(SETUP) bench gallery
	$(RUN) benchmarks.gallery $(ARGS)

gallery-suites:
	@$(SETUP) bench gallery
	$(RUN) benchmarks.gallery.suites $(ARGS)
