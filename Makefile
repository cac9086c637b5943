PYTHON ?= python3
BIN := .venv/bin
TORCH ?= torch==2.13.0
TRITON ?= triton==3.7.*  # what that torch comes with on a GPU
NATIVE := CMakeLists.txt $(shell find ops/cpu asyncllm/capi -name '*.cpp' -o -name '*.h' -o -name '*.cmake')
# A GPU machine may have no network: without a .venv, use the Python that is there.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))

# Every run of pip builds the kernels from nothing, and so do some lanes. With this, only what changed is compiled.
export CMAKE_CXX_COMPILER_LAUNCHER := $(CURDIR)/$(BIN)/python;-I;-S;$(CURDIR)/scripts/compile_once.py
# Tests start Python hundreds of times, and most of their tools are installed uncompiled.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo lmcache programs llama lint sanitize emulate mutate soak overload fuzz bench bench-offload bench-lora
.PHONY: test test-clients test-replicas test-packaging test-quantized test-architectures test-cuda test-gpu
.PHONY: test-library test-capi test-interrupts test-ranks bench-gpu

install: .venv/installed

demo: .venv/installed
	$(BIN)/asyncllm demo $(ARGS)

lmcache: .venv/installed
	scripts/serve-lmcache.sh

programs: .venv/test-installed
	scripts/install-lmcache.sh
	scripts/install-redis.sh
	scripts/install-promtool.sh
	scripts/install-chromium.sh
	scripts/install-trl.sh

llama: .venv/test-installed
	scripts/install-llama.sh

test: programs
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal --ignore tests/engine/test_interrupts.py $(ARGS)

test-interrupts: .venv/test-installed
	$(BIN)/python -m pytest tests/engine/test_interrupts.py $(ARGS)

test-replicas: .venv/test-installed
	$(BIN)/python -m pytest tests/replicas $(ARGS)

test-ranks: .venv/test-installed
	$(BIN)/python -m pytest tests/ranks $(ARGS)

test-packaging: .venv/test-installed
	$(BIN)/python -m pytest tests/packaging $(ARGS)

test-clients: .venv/test-installed
	scripts/install-clients.sh
	$(BIN)/python -m pytest tests/clients $(ARGS)

test-quantized: .venv/test-installed llama
	scripts/install-quantizers.sh
	$(BIN)/python -m pytest tests/quantized $(ARGS)

test-architectures: .venv/test-installed
	$(BIN)/python -m pytest tests/architectures $(ARGS)

test-library: .venv/test-installed
	$(BIN)/python -m pytest tests/library $(ARGS)

test-capi: .venv/test-installed
	$(BIN)/python -m pytest tests/capi $(ARGS)

test-cuda: .venv/test-installed
	$(BIN)/python -m pytest tests/cuda --ignore-glob='*_lane.py' $(ARGS)

test-gpu:
	$(GPU_PYTHON) -u -m tests.gpu.run $(ARGS) --parts $(PARTS)

bench-gpu:
	$(GPU_PYTHON) -u -m benchmarks.gpu $(ARGS) --parts $(PARTS)

sanitize: .venv/test-installed
	$(BIN)/python -m tests.sanitize.run
	$(BIN)/python -m pytest tests/cuda/test_*_lane.py

emulate: .venv/test-installed
	scripts/install-emulators.sh
	$(BIN)/python -m tests.emulate.run $(ARGS)

mutate: .venv/test-installed
	scripts/install-quantizers.sh
	$(BIN)/python -m tests.mutate.run $(ARGS)

soak: programs
	$(BIN)/python -m tests.soak.run $(ARGS)

overload: .venv/test-installed
	$(BIN)/python -m tests.soak.overload $(ARGS)
	$(BIN)/python -m tests.soak.leaks

fuzz: .venv/test-installed
	$(BIN)/python -m tests.fuzz.run $(ARGS)

bench: .venv/test-installed llama
	scripts/install-openvino.sh
	$(BIN)/python -m benchmarks.cpu $(ARGS)

bench-offload: .venv/test-installed
	scripts/install-lmcache.sh
	scripts/install-redis.sh
	$(BIN)/python -m benchmarks.offload $(ARGS)

bench-lora: .venv/test-installed
	$(BIN)/python -m benchmarks.lora $(ARGS)

lint: .venv/test-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml $(NATIVE)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable "$$(test -e /dev/nvidiactl && echo '.[cuda]' || echo .)"
	touch $@

.venv/test-installed: .venv/installed
	$(BIN)/pip install --quiet --editable '.[test]' '$(strip $(TRITON))'
	touch $@
