PYTHON ?= python$(file < .python-version)
BIN := .venv/bin

.PHONY: demo test test-wheel lint install gpu-check

demo: install
	$(BIN)/fednbo run digits

test: install
	$(BIN)/pytest -n 2

test-wheel: install
	rm -f dist/fednbo-*.whl
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .
	FEDNBO_WHEEL=$$(realpath dist/fednbo-*.whl) $(BIN)/pytest -n 2 tests/test_wheel.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Installs nothing: without a .venv it uses the machine's own Python, as on a GPU node's image.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) python3)

gpu-check:
	PYTHONPATH="$(CURDIR):$(CURDIR)/kernels:$(CURDIR)/jobs$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(GPU_PYTHON) -m benchmarks.gpu_check $(ARGS)

install: .venv/installed

.venv/installed: pyproject.toml .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@
