PYTHON ?= python3
BIN := .venv/bin
CSRC = $(shell find csrc test -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')

.PHONY: build test demo lint format

.venv/installed: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt
	echo "$(CURDIR)" > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/torch_fi_ops.pth"
	touch $@

build: .venv/installed
	flock .venv/installed $(BIN)/python setup.py --quiet build_ext --inplace

test: build
	$(BIN)/python -m pytest $(ARGS)

demo: build
	$(BIN)/python examples/generate.py $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CSRC)

format: .venv/installed
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CSRC)
