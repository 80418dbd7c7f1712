PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PIP := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# Installing skips compiling, to be quick, so what is imported must be able to cache its bytecode.
unexport PYTHONDONTWRITEBYTECODE

# make train [DATA=path] [OUT=folder] [ARGS="--set rl.gamma=0.9"]
DATA =
OUT = runs/$(if $(DATA),$(shell basename "$(DATA)" .jsonl),sample)
ARGS =

.PHONY: train test lint bench bench-train bench-sc-rank gpu-check

train: $(READY)
	$(BIN)/capcritic train $(if $(DATA),"$(DATA)") --out "$(OUT)" $(ARGS)

test: $(READY)-dev
	$(BIN)/pytest $(ARGS)

# mypy does not read setuptools' folder mapping, so it is shown the package as links laid out like an install.
lint: $(READY)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typecheck && mkdir -p build/typecheck/capcritic && ln -s ../../benchmarks build/typecheck
	cd build/typecheck/capcritic && ln -s ../../../services/public/*.py $(addprefix ../../../,common embedder learner reward_server services) .
	cd build/typecheck && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache --exclude services/public -p capcritic -p benchmarks

# sacreeos imports nltk and scipy without asking for them, and asks for the obsolete `typing` package instead.
bench: $(READY)-dev
	$(PIP) nltk scipy
	$(PIP) --no-deps sacreeos
	$(BIN)/python benchmarks/evaluate_speed.py
	$(BIN)/python benchmarks/cider_speed.py $(if $(DATA),"$(DATA)")
	$(BIN)/python -m benchmarks.reward_quality $(if $(DATA),"$(DATA)") $(ARGS)

bench-train: $(READY)-dev
	$(BIN)/python benchmarks/training_cost.py $(if $(DATA),"$(DATA)") --out "$(OUT)" $(ARGS)

bench-sc-rank: $(READY)-dev
	$(BIN)/python -m benchmarks.sc_rank "$(or $(DATA),$(error Give DATA=path/to/flickr8k))" "$(OUT)-sc-rank"
	$(BIN)/python -m benchmarks.embedding_speed "$(DATA)" "$(OUT)-sc-rank"

gpu-check:
	$(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) services/gpu_check.py

$(READY): pyproject.toml constraints.txt
	@echo "Installing into .venv. This takes a few minutes, once."
	$(PYTHON) -m venv .venv
	$(PIP) --editable '.[train]'
	touch $@

$(READY)-dev: $(READY)
	$(PIP) --editable '.[all,dev]'
	touch $@
