BIN := .venv/bin

.PHONY: setup quick test lint

setup:
	@bash .ci/setup

quick: setup
	$(BIN)/python mssa_sac.py --env cartpole-balance --preset quick

test: setup
	$(BIN)/python -m pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
