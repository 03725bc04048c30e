PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALL_OPTIONS ?= --compile-bytecode

.PHONY: install dev demo test lint kafka bench accuracy

install: .venv/.installed
dev: .venv/.installed-dev

.venv/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install $(INSTALL_OPTIONS) --python $(BIN)/python --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/uv pip install $(INSTALL_OPTIONS) --python $(BIN)/python --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/nextclick demo

test: dev
	$(BIN)/pytest --ignore tests/live --numprocesses 2 --dist loadfile
# These mostly wait for their brokers.
	$(BIN)/pytest tests/live --numprocesses 3 --dist loadscope

lint: dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

kafka: install
	$(BIN)/python -m nextclick_streams.kafka.local --brokers $(or $(BROKERS),1)

bench: dev
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.operations
	$(BIN)/python -m benchmarks.export
	$(BIN)/python -m benchmarks.long_orders
	$(BIN)/python -m benchmarks.miner
	$(BIN)/python -m benchmarks.sessionizer
	$(BIN)/python -m benchmarks.latency

accuracy: dev
	$(BIN)/python -m benchmarks.accuracy
