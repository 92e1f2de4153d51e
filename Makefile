PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
# Two more environments: Colab's kernel, and a Python whose default start method is not fork.
COLAB := $(VENV)/colab
PY314 := $(VENV)/py314
PYTHON_314 ?= python3.14
TEST_JOBS ?= 2
COLAB_TESTS := tests/compat/test_kernel.py tests/widgets/test_kernel.py \
	tests/runtime/test_output.py tests/magics
# As in a container, where Jupyter would otherwise refuse to start.
AS_ROOT := $(if $(filter 0,$(shell id -u)),--allow-root)

.PHONY: lab test test-colab test-py314 environments lint bench soak

# The root is the repository, so that the notebooks' links to the source and the manual open.
lab: $(READY)
	$(BIN)/jupyter lab notebooks/01_quickstart.ipynb --ServerApp.root_dir=. $(AS_ROOT) $(LAB_ARGS)

# A module's tests share a kernel and a leak check, so they stay in one process.
test: $(READY)
	$(BIN)/python -m compileall -q mpnb
	$(BIN)/python -m pytest --numprocesses $(TEST_JOBS) --dist loadfile $(TEST_ARGS)

test-colab: $(COLAB)/.installed
	$(COLAB)/bin/python -m pytest $(COLAB_TESTS) $(TEST_ARGS)

# Only the modules that get imported are compiled, which is far quicker than pip compiling all.
test-py314: $(PY314)/.installed
	PYTHONDONTWRITEBYTECODE= $(PY314)/bin/python -m pytest tests/install $(TEST_ARGS)

environments: $(READY) $(COLAB)/.installed $(PY314)/.installed

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks.jobs
	$(BIN)/python -m benchmarks $(BENCH_ARGS)
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.hogwild
	$(BIN)/python -m benchmarks.checkpoint
	$(BIN)/python -m benchmarks.cluster

soak: $(READY)
	$(BIN)/python -m benchmarks.soak
	$(BIN)/python -m tests.notebook.differential 100 200 100

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt
	touch $@

# It holds only the old kernel, and finds all else in the main environment.
$(COLAB)/.installed: $(READY) .ci/requirements-colab.txt
	$(BIN)/python -m venv --clear $(COLAB)
	echo "import site; site.addsitedir('$$(echo $(abspath $(VENV))/lib/*/site-packages)')" \
		> "$$(echo $(COLAB)/lib/*/site-packages)/main.pth"
	$(COLAB)/bin/python -m pip install --quiet --no-warn-conflicts -r .ci/requirements-colab.txt
	touch $@

$(PY314)/.installed: pyproject.toml .ci/requirements-py314.txt
	$(PYTHON_314) -c "import sys; assert sys.version_info >= (3, 14), sys.version"
	$(PYTHON_314) -m venv $(PY314)
	$(PY314)/bin/python -m pip install --quiet --no-compile -r .ci/requirements-py314.txt
	touch $@
