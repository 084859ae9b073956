# The Python that .venv is first made from.
PYTHON := python$(shell cat .python-version)
# A build of torch from PyTorch's own index, as in `make quick TORCH=cpu`. Left empty, torch comes from PyPI.
TORCH :=
BIN := .venv/bin

.PHONY: setup quick demo clips test test-small gpu-check lint

setup:
	@bash .ci/setup "$(PYTHON)" "$(TORCH)"

quick: setup
	$(BIN)/python mssa_sac.py --env cartpole-balance --preset quick

demo: setup
	$(BIN)/python benchmarks/demo.py

clips:
	python3 benchmarks/clips.py

test: setup
	$(BIN)/python -m pytest

test-small: setup
	$(BIN)/python -m pytest --ignore tests/processes

gpu-check: setup
	$(BIN)/python benchmarks/gpu_check.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
