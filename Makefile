PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
READY_FOR_TESTS := .venv/.installed-for-tests
PYTEST := $(BIN)/pytest -q
PROTOC = PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -Iproto \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) proto/voxmesh/v1/*.proto

# Most installed modules are never imported, so each is compiled at its first use, and kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick unit pytest tools lint stubs bench gpu install

demo: $(READY)
	$(BIN)/voxmesh chat --audio examples/question.wav -o reply.wav

test:
	$(MAKE) -j2 tools lint pytest

quick:
	$(MAKE) -j2 lint unit

unit: $(READY_FOR_TESTS)
	$(PYTEST) tests/unit

pytest: $(READY_FOR_TESTS) tools
	$(PYTEST) -n 2 --dist loadgroup --durations=8

tools:
	tests/install_tools.sh

lint: $(READY_FOR_TESTS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy
	rm -rf build/stubs && mkdir -p build/stubs
	$(call PROTOC,build/stubs)
	diff -r -x __init__.py -x __pycache__ build/stubs/voxmesh/v1 shared/voxmesh/v1

stubs: $(READY_FOR_TESTS)
	$(call PROTOC,shared)

bench: $(READY)
	$(BIN)/python benchmarks/cascade.py

gpu: $(READY_FOR_TESTS)
	$(BIN)/python benchmarks/gpu.py

install: $(READY_FOR_TESTS)

$(READY): pyproject.toml constraints.txt hatch_build.py $(wildcard shared/voxmesh/kernels/csrc/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile -c constraints.txt -e .
	touch $@

$(READY_FOR_TESTS): $(READY)
	$(BIN)/pip install --no-compile -c constraints.txt -e ".[test]"
	touch $@
