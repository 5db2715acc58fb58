# Each target sets up what it needs in .venv, on the Python in .python-version if this machine has
# it. `make test PYTHON=python3.15` takes another, in an environment of its own.
PINNED := $(shell cat .python-version)
# From /, since pyenv would refuse every command here if it lacked the pinned version.
PYTHON ?= $(shell python$(PINNED) -c '' 2>/dev/null && echo python$(PINNED) || \
	(cd / && python3 -c 'import sys; print(sys.executable)'))
VERSION := $(shell $(PYTHON) -c 'import sys; print(*sys.version_info[:2], sep=".")')
VENV := .venv$(if $(filter $(PINNED),$(VERSION)),,-$(VERSION))
BIN := $(VENV)/bin

.PHONY: demo test test-gpu test-full-size lint

demo: $(VENV)/installed
	$(BIN)/kgen init -o demo/scenes.yaml --force
	$(BIN)/kgen animate demo/scenes.yaml -m mini --fast -o demo/film.mp4 --sheet demo/sheet.png --force

# Tests start kgen hundreds of times, and Python may be set to keep no bytecode by itself.
test: $(VENV)/installed-dev
	$(BIN)/python -m compileall -q kgen
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

test-gpu: $(VENV)/installed-dev
	$(BIN)/pytest --require-gpu --full-size tests/models/test_cuda.py tests/test_full_size.py $(ARGS)

# The same scene on whatever device there is. A CPU needs 20 GB of memory for it.
test-full-size: $(VENV)/installed-dev
	$(BIN)/pytest --full-size tests/test_full_size.py $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/installed: pyproject.toml .python-version
	$(BIN)/python -V 2>/dev/null | grep -qF ' $(VERSION).' || $(PYTHON) -m venv --clear $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
