PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DUCKDB_ICEBERG := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/hudilike-ci/duckdb-iceberg

.PHONY: demo test judges lint model simulate crash bench iceberg-clients

demo: $(VENV)/.installed
	@$(BIN)/python docs/demo.py

test: $(VENV)/.installed-test
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# Spark and Trino read and write our tables. Maven fetches them on first use.
judges: $(VENV)/.installed-judges
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --timeout 900 tests/judges $(ARGS)

lint: $(VENV)/.installed-test $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The model tests, with many more histories than `make test` has time for.
model: $(VENV)/.installed-test
	HUDILIKE_MODEL_RUNS=500 $(BIN)/pytest -n 2 --timeout 0 tests/test_model.py tests/test_life_model.py

simulate: $(VENV)/.installed-test
	$(BIN)/python -m tests.simulation $(ARGS)

# 200 kills of real writers and compactors, where `make test` has a few.
crash: $(VENV)/.installed-test
	HUDILIKE_KILLS=200 $(BIN)/pytest --timeout 0 -s tests/crashes

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

# For the tests. The extensions are tied to one DuckDB version, so they get an environment apart.
iceberg-clients:
	$(PYTHON) -m venv "$(DUCKDB_ICEBERG)"
	"$(DUCKDB_ICEBERG)/bin/pip" install --quiet --disable-pip-version-check pyarrow \
		$(addsuffix ==1.5.5,duckdb $(addprefix duckdb-extension-,avro httpfs iceberg))

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@
