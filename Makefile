PYTHON ?= python3
BIN := .venv/bin
TORCH_ENV = .venv-torch$(TORCH)
SUITE = build/suite-$(notdir $(TORCH_ENV))
STREAM_RANKS := test/ops/test_allreduce_streams.py
CSRC = $(shell find csrc test -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')
sanitized = compute-sanitizer --tool $(1) --error-exitcode 1 $(BIN)/python -m pytest -m "cuda and sanitize"

.PHONY: build test test-vllm test-gpu sanitize demo wheel test-install test-wheel lint format

# Compiling all of torch's and transformers' Python would take longer than the demo's whole run.
.venv/demo: requirements-demo.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile -r requirements-demo.txt
	echo "$(CURDIR)" > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/torch_fi_ops.pth"
	touch $@

# The tests start many processes, so they do want bytecode. A few of torch's files are for other Pythons.
.venv/installed: .venv/demo requirements-dev.txt requirements-test.txt
	$(BIN)/pip install --quiet --no-compile -r requirements-dev.txt
	$(BIN)/python -m compileall -qq -j 0 .venv/lib || true
	touch $@

build: .venv/demo
	flock .venv/demo $(BIN)/python setup.py --quiet build_ext --inplace

test: .venv/installed build
	$(BIN)/python -m pytest $(ARGS)

# The real engine on the CPU. vLLM's requirements clash with ours, so it has an environment of its own.
.venv-vllm/installed: requirements-vllm.txt
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/pip install --quiet -r requirements-vllm.txt
	.venv-vllm/bin/pip install --quiet --no-deps vllm==0.35.0
	touch $@

test-vllm: build .venv-vllm/installed
	.venv-vllm/bin/python -m pytest test/integrations/vllm_engine $(ARGS)

test-gpu: export FI_REQUIRE_GPU = 1
test-gpu: .venv/installed build
	$(BIN)/python -m pytest -m "cuda and not multi_gpu" -n 12 --dist worksteal --ignore $(STREAM_RANKS)
	$(BIN)/python -m pytest $(STREAM_RANKS)

# Without torch's cache, each tensor is an allocation whose bounds the tools know.
sanitize: export FI_REQUIRE_GPU = 1
sanitize: export PYTORCH_NO_CUDA_MEMORY_CACHING = 1
sanitize: .venv/installed build
	$(call sanitized,memcheck)
	$(call sanitized,initcheck)
	$(call sanitized,synccheck)
	FI_FOR_RACECHECK=1 $(MAKE) build
	$(call sanitized,racecheck)
	$(MAKE) build

demo: build
	$(BIN)/python examples/generate.py $(ARGS)

# setuptools would pack whatever earlier builds left in build/lib.*. libtorch_cpu.so is the user's torch's.
wheel: export TORCH_CUDA_ARCH_LIST ?= all
wheel: export PATH := $(CURDIR)/$(BIN):$(PATH)
wheel: .venv/installed
	rm -rf dist build/wheel build/lib.* build/bdist.*
	flock .venv/demo $(BIN)/python -m build --wheel --no-isolation --outdir build/wheel
	$(BIN)/auditwheel repair --exclude libtorch_cpu.so --wheel-dir dist build/wheel/*.whl
	$(BIN)/auditwheel show dist/*.whl
	$(BIN)/twine check --strict dist/*.whl

# These two take the wheel in dist/, so that one build serves them all.
test-install: .venv/installed .venv-vllm/installed
	.venv-vllm/bin/python -m pytest test/install $(ARGS)

$(TORCH_ENV)/bin/python:
	$(PYTHON) -m venv $(TORCH_ENV)
	$(TORCH_ENV)/bin/pip install --quiet "torch$(if $(TORCH),==$(TORCH))" -r requirements-test.txt \
	  || { rm -r $(TORCH_ENV); false; }

# The tests run in a copy of the checkout that lacks the package, so they can import only the wheel's.
test-wheel: $(TORCH_ENV)/bin/python
	$< -m pip install --quiet --force-reinstall --no-deps dist/*.whl
	rm -rf $(SUITE) && mkdir -p $(SUITE)
	git ls-files ':!torch_fi_ops*' | xargs cp --parents --target-directory $(SUITE)
	cd $(SUITE) && $(abspath $<) -m torch_fi_ops && $(abspath $<) -m pytest $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CSRC)

format: .venv/installed
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CSRC)
