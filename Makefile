PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
# As in a container, where Jupyter would otherwise refuse to start.
AS_ROOT := $(if $(filter 0,$(shell id -u)),--allow-root)

.PHONY: lab test lint bench soak

# The root is the repository, so that the notebooks' links to the source and the manual open.
lab: $(READY)
	$(BIN)/jupyter lab notebooks/01_quickstart.ipynb --ServerApp.root_dir=. $(AS_ROOT) $(LAB_ARGS)

test: $(READY)
	$(BIN)/python -m pytest $(TEST_ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks $(BENCH_ARGS)
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.hogwild
	$(BIN)/python -m benchmarks.cluster

soak: $(READY)
	$(BIN)/python -m benchmarks.soak

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt
	touch $@
