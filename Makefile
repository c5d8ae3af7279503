# Each target sets up .venv from uv.lock first. Without uv on the PATH, one is installed in .tools.
UV := $(or $(shell command -v uv),.tools/bin/uv)
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --durations 15
RECIPE ?= quickstart
OUTPUT ?= runs/$(notdir $(basename $(RECIPE)))

.PHONY: run test test-verifiers test-slow lint setup

run: setup
	$(BIN)/kernelloop run $(RECIPE) --output $(OUTPUT)

test: setup
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: setup
	$(PYTEST) -m slow $(ARGS)

# verifiers needs older libraries than the rest, so its tests have an environment of their own.
test-verifiers: $(UV)
	UV_PROJECT_ENVIRONMENT=.venv-verifiers $(UV) run --frozen --extra verifiers pytest tests/integrations/test_verifiers.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: $(UV)
	$(UV) sync --frozen --extra train --extra dask --extra mcp --extra tensorboard --extra wandb

.tools/bin/uv:
	python3 -m pip install --quiet --target .tools uv || (python3 -m venv .tools && .tools/bin/pip install --quiet uv)
