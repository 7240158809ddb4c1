PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
READY_FOR_TESTS := .venv/.installed-for-tests
PYTEST := $(BIN)/pytest -q
PROTOC = PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -Iproto \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) proto/voxmesh/v1/*.proto

# Most installed modules are never imported, so each is compiled at its first use, and kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick unit pytest compiles tools lint stubs peers bench gpu clients cluster install

demo: $(READY)
	$(BIN)/voxmesh chat --audio examples/question.wav -o reply.wav

test:
	$(MAKE) -j3 tools lint pytest compiles

quick:
	$(MAKE) -j2 lint unit

unit: $(READY_FOR_TESTS)
	$(PYTEST) -n 2 --dist loadgroup tests/unit

pytest: $(READY_FOR_TESTS) tools
	$(PYTEST) -n 2 --dist loadgroup --durations=8 -m "not compiles"

# The tests that mostly run a compiler. They use the CPU time that the others leave idle, so they need a long timeout.
compiles: $(READY_FOR_TESTS) tools
	PYTEST_TIMEOUT=1500 nice -n 19 $(PYTEST) -m compiles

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

# The stock clients, in a separate environment.
CLIENTS := .venv-clients

clients: $(READY_FOR_TESTS) $(CLIENTS)/.installed
	$(BIN)/python tests/clients/run.py $(CLIENTS)/bin/python

$(CLIENTS)/.installed: tests/clients/requirements.txt | $(READY_FOR_TESTS)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(CLIENTS)
	$(BIN)/uv pip install --quiet --python $(CLIENTS) -r $<
	touch $@

# The chart on a real kubelet. It runs as root, and its mounts stay in a namespace of its own.
cluster: $(READY_FOR_TESTS) tools
	PYTHONPATH=tests/support:$$PYTHONPATH unshare --mount $(BIN)/python tests/cluster/run.py

# The benchmarks' peers. llama.cpp is compiled for this CPU, or with CPU_ISA=avx2 for AVX2 alone.
LLAMA_avx2 := -DGGML_NATIVE=OFF -DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON
PEERS := .venv/.peers-$(CPU_ISA)

peers: $(PEERS)

$(PEERS): $(READY)
	rm -f .venv/.peers-*
	$(BIN)/pip uninstall --quiet --yes llama-cpp-python
	CMAKE_ARGS="$(LLAMA_$(CPU_ISA))" $(BIN)/pip install --no-cache-dir -c constraints.txt llama-cpp-python faster-whisper gguf
	touch $@

bench: $(PEERS)
	PYTHONPATH=benchmarks $(BIN)/python -m serving.cascade $(if $(CPU_ISA),--cpu-isa $(CPU_ISA))

gpu: $(READY_FOR_TESTS)
	mkdir -p build
	bash -o pipefail -c "$(BIN)/python -u benchmarks/gpu.py 2>&1 | tee build/gpu.md"

install: $(READY_FOR_TESTS)

$(READY): pyproject.toml constraints.txt hatch_build.py $(wildcard shared/voxmesh/kernels/cpu/csrc/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile -c constraints.txt -e .
	touch $@

$(READY_FOR_TESTS): $(READY)
	$(BIN)/pip install --no-compile -c constraints.txt -e ".[test]"
	touch $@
