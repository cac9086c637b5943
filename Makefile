PYTHON ?= python3
BIN := .venv/bin
TORCH ?= torch==2.13.0
TRITON ?= triton==3.7.*  # what that torch comes with on a GPU
NATIVE := CMakeLists.txt $(shell find ops/cpu -name '*.cpp' -o -name '*.h')
# A GPU machine may have no network: without a .venv, use the Python that is there.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))

.PHONY: install demo lmcache programs lint sanitize emulate mutate soak overload fuzz bench bench-offload bench-lora
.PHONY: test test-clients test-replicas test-packaging test-cuda test-gpu

install: .venv/installed

demo: .venv/installed
	$(BIN)/asyncllm demo $(ARGS)

lmcache: .venv/installed
	tests/lmcache-serve.sh

programs: .venv/test-installed
	tests/lmcache-install.sh
	tests/redis-install.sh
	tests/promtool-install.sh
	tests/chromium-install.sh
	tests/trl-install.sh

test: programs
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(ARGS)

test-replicas: .venv/test-installed
	$(BIN)/python -m pytest tests/replicas $(ARGS)

test-packaging: .venv/test-installed
	$(BIN)/python -m pytest tests/packaging $(ARGS)

test-clients: .venv/test-installed
	tests/clients/install.sh
	$(BIN)/python -m pytest tests/clients $(ARGS)

test-cuda: .venv/test-installed
	$(BIN)/python -m pytest tests/cuda --ignore-glob='*_lane.py' $(ARGS)

test-gpu:
	$(GPU_PYTHON) -m pytest tests/gpu $(ARGS)
	$(GPU_PYTHON) -m asyncllm doctor --device cuda
	$(GPU_PYTHON) -m tests.bench.gpu

sanitize: .venv/test-installed
	$(BIN)/python -m tests.sanitize.run
	$(BIN)/python -m pytest tests/cuda/test_*_lane.py

emulate: .venv/test-installed
	tests/emulate/install.sh
	$(BIN)/python -m tests.emulate.run $(ARGS)

mutate: .venv/test-installed
	$(BIN)/python -m tests.mutate.run $(ARGS)

soak: programs
	$(BIN)/python -m tests.soak.run $(ARGS)

overload: .venv/test-installed
	$(BIN)/python -m tests.soak.overload $(ARGS)
	$(BIN)/python -m tests.soak.leaks

fuzz: .venv/test-installed
	$(BIN)/python -m tests.fuzz.run $(ARGS)

bench: .venv/test-installed
	tests/bench/llama-install.sh
	$(BIN)/python -m tests.bench.cpu $(ARGS)

bench-offload: .venv/test-installed
	tests/lmcache-install.sh
	tests/redis-install.sh
	$(BIN)/python -m tests.bench.offload $(ARGS)

bench-lora: .venv/test-installed
	$(BIN)/python -m tests.bench.lora $(ARGS)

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
