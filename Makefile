# Each target sets up what it needs in .venv. Select another interpreter with PYTHON=python3.15.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint clean

demo: .venv/plain
	@mkdir -p build
	$(BIN)/python examples/faulty_device.py build
	$(BIN)/quantal run examples/tiny.tflite build/image.npy
	$(BIN)/quantal verify examples/tiny.tflite build/image.npy build/dump.npz; test $$? = 3

test: .venv/test
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal -m "not slow"

lint: .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean:
	rm -rf .venv* build src/*.egg-info

# These files mark what is installed.
.venv/plain: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --disable-pip-version-check -e .
	@touch $@

.venv/test .venv/lint: .venv/%: .venv/plain
	$(BIN)/pip install -q --disable-pip-version-check -e ".[$*]"
	@touch $@
