PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
PROTOC = PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -Iproto \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) proto/voxmesh/v1/*.proto

# Most installed modules are never imported, so each is compiled at its first use, and kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test pytest tools lint stubs bench gpu install

demo: $(READY)
	$(BIN)/voxmesh chat --audio examples/question.wav -o reply.wav

test:
	$(MAKE) -j2 tools lint pytest

pytest: $(READY) tools
	$(BIN)/pytest -q -n 2 --dist loadgroup --durations=8

tools:
	tests/install_tools.sh

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	rm -rf build/stubs && mkdir -p build/stubs
	$(call PROTOC,build/stubs)
	diff -r -x __init__.py -x __pycache__ build/stubs/voxmesh/v1 shared/voxmesh/v1

stubs: $(READY)
	$(call PROTOC,shared)

bench: $(READY)
	$(BIN)/python benchmarks/cascade.py

gpu: $(READY)
	$(BIN)/python benchmarks/gpu.py

install: $(READY)

$(READY): pyproject.toml constraints.txt hatch_build.py $(wildcard shared/voxmesh/kernels/csrc/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile -c constraints.txt -e ".[test]"
	touch $@
