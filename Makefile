PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
REDIS := .venv/redis
COMPOSE := .venv/compose
LLAMA := .venv/llama
export PATH := $(PATH):$(CURDIR)/$(REDIS)/bin:$(CURDIR)/$(COMPOSE)/bin:$(CURDIR)/$(LLAMA)/bin
CONDA := $$(command -v micromamba || command -v mamba || command -v conda)
CONDA_CREATE := "$$conda" create --yes --quiet --override-channels --channel conda-forge
PIP := $(BIN)/python -m pip install --quiet --no-compile --no-warn-conflicts --constraint constraints.txt
# Installing skips compiling, to be quick, so what is imported must be able to cache its bytecode.
unexport PYTHONDONTWRITEBYTECODE

# `make cluster` takes DATA from the environment, as Compose does. The other targets take it only as an argument.
CLUSTER_DATA := $(DATA)

# make train [DATA=path] [OUT=folder] [ARGS="--set rl.gamma=0.9"]
DATA =
OUT = runs/$(if $(DATA),$(shell basename "$(DATA)" .jsonl),sample)
ARGS =

.PHONY: train serve cluster test test-system test-slow test-docker test-lowest test-pins test-families redis compose llama lint bench bench-interfaces bench-train bench-small-data bench-fact-check bench-scenes bench-long-descriptions bench-captioning bench-word-credit bench-hacking bench-distinctive bench-sc-rank bench-fine-tuning bench-chat bench-grpo comparisons soak gpu-check gpu-bench

train: $(READY)
	$(BIN)/capcritic train $(if $(DATA),"$(DATA)") --out "$(OUT)" $(ARGS)

serve: $(READY)
	$(BIN)/capcritic serve $(if $(DATA),--references "$(DATA)") $(ARGS)

# docker-compose.yml's services as local processes. It takes that file's variables, such as DATA and SCORERS.
cluster: redis
	DATA="$(CLUSTER_DATA)" $(BIN)/python -m capcritic.services.emulator docker-compose.yml runs/cluster

# One thread in each worker, since torch's threads spin while they wait for a core.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test: $(READY)-dev redis compose
	$(PYTEST) -m "not slow and not system and not docker" $(ARGS)

# Whole systems: the manual's examples, earlier releases, training over Ray, and the larger real models.
test-system: $(READY)-dev redis compose llama
	$(PYTEST) -m "system and not slow" $(ARGS)

# Whole clusters, and their faults. docs/architecture.md says what these need.
test-slow: $(READY)-dev redis
	$(PIP) playwright
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slow $(ARGS)

# docker-compose.yml on this machine's Docker engine. It rebuilds the image, and touches no other project's volumes.
test-docker: $(READY)-dev
	$(PIP) playwright
	OMP_NUM_THREADS=1 $(BIN)/pytest -m docker tests/docker $(ARGS)

# The base package alone, with the oldest version that pyproject.toml allows of each thing that it needs.
test-lowest:
	rm -rf build/lowest && $(PYTHON) -m venv build/lowest
	$(PYTHON) -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
	  | sed 's/>=/==/' > build/lowest/oldest.txt
	build/lowest/bin/pip install --quiet --no-compile --constraint build/lowest/oldest.txt --editable .
	build/lowest/bin/capcritic --help > /dev/null
	cd tests/cases/start-end-markers && ../../../build/lowest/bin/capcritic evaluate predictions.json references.json \
	  --metrics bleu,rouge_l,cider,chrf | grep '^CIDEr  *1.5666$$'

# The oldest and newest transformers that verl allows, and OpenRLHF's own. Each needs its own version of `kernels`.
# Training needs a newer transformers than these, and so does saving the tests' hybrid model.
test-pins: $(READY)-dev
	for pin in '==5.5.3' '<5.11' '==5.15.0'; do \
	  rm -rf build/pinned && $(BIN)/pip install --quiet --no-compile --target build/pinned "transformers[kernels]$$pin" && \
	  PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=build/pinned \
	  $(BIN)/pytest tests/embedder/test_judges.py tests/embedder/test_precision.py tests/reward_server/test_critic.py \
	    tests/embedder/test_local_judge.py \
	    -m "not slow" -k "not spoiled and not a_run_in_int8 and not hybrid" || exit 1; \
	done

# A tiny model of each family, with its real processor. Those need torchvision, which must match torch's build. So this
# has its own environment, with both from PyPI, which takes 6 GB.
test-families: build/families/.ready
	OMP_NUM_THREADS=1 build/families/bin/pytest --numprocesses auto --maxprocesses 4 tests/families $(ARGS)

build/families/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv build/families
	grep -v '^torch\(vision\)\?==' constraints.txt > build/families/constraints.txt
	build/families/bin/pip install --quiet --no-compile --constraint build/families/constraints.txt \
	  --editable '.[chat,serve,train]' hypothesis pytest pytest-xdist trl
	touch $@

# The tests start their own servers. Debian's redis-tools has the program, and unlike redis-server starts no service.
redis: $(READY)
	@command -v redis-server >/dev/null || test -x $(REDIS)/bin/redis-server || \
	if conda=$(CONDA); then $(CONDA_CREATE) --prefix "$(CURDIR)/$(REDIS)" redis-server; \
	elif [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
	  apt-get update -qq && apt-get install -y -qq --no-install-recommends redis-tools && \
	  mkdir -p $(REDIS)/bin && ln -s /usr/bin/redis-check-rdb $(REDIS)/bin/redis-server; \
	else echo "Install redis-server with your package manager. Without it, the tests that need Redis skip."; fi

# Only to check the compose files. No Docker engine is needed.
compose: redis
	@command -v docker-compose >/dev/null || test -x $(COMPOSE)/bin/docker-compose || \
	if conda=$(CONDA); then $(CONDA_CREATE) --prefix "$(CURDIR)/$(COMPOSE)" docker-compose; fi

# llama.cpp's server, as a real judge for the system tests.
llama: compose
	@command -v llama-server >/dev/null || test -x $(LLAMA)/bin/llama-server || \
	if conda=$(CONDA); then $(CONDA_CREATE) --prefix "$(CURDIR)/$(LLAMA)" 'llama.cpp=*=cpu*'; fi

lint: $(READY)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# sacreeos imports nltk and scipy without asking for them, and asks for the obsolete `typing` package instead.
bench: $(READY)-dev
	$(PIP) nltk scipy
	$(PIP) --no-deps sacreeos
	$(BIN)/python benchmarks/evaluate_speed.py
	$(if $(DATA),$(BIN)/python -m benchmarks.meteor_speed "$(DATA)/../systems")
	$(BIN)/python -m benchmarks.cider_speed $(if $(DATA),"$(DATA)")
	$(BIN)/python -m benchmarks.rl_speed $(if $(DATA),"$(DATA)")
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.model_speed $(if $(DATA),"$(DATA)")
	$(BIN)/python -m benchmarks.feature_speed
	$(BIN)/python -m benchmarks.large_set $(if $(DATA),"$(DATA)")
	$(BIN)/python -m benchmarks.service_speed $(if $(DATA),"$(DATA)")
	$(BIN)/python -m benchmarks.cluster_costs $(if $(DATA),"$(DATA)")
	$(BIN)/python -m benchmarks.judgments $(if $(DATA),"$(DATA)/..")

bench-interfaces: $(READY)-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.interfaces "$(or $(DATA),$(error Give DATA=path/to/flickr8k))/.." $(ARGS)

bench-train: $(READY)-dev
	$(BIN)/python benchmarks/training_cost.py $(if $(DATA),"$(DATA)") --out "$(OUT)" $(ARGS)

bench-small-data: $(READY)
	$(BIN)/python -m benchmarks.small_data "$(or $(DATA),$(error Give DATA=path/to/flickr8k))" "$(OUT)-small-data"

bench-fact-check: $(READY)-dev
	$(BIN)/python -m benchmarks.fact_check.accuracy "$(or $(DATA),$(error Give DATA=path/to/flickr8k))/.." "$(OUT)-fact-check" $(ARGS)
	$(BIN)/python -m benchmarks.fact_check.against_chair "$(DATA)/../coco-mini" "$(OUT)-fact-check" --photos 79
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.fact_check.speed

bench-scenes: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.long_scenes "$(OUT)-scenes" $(ARGS)

bench-long-descriptions: $(READY)-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.long_descriptions "$(or $(DATA),$(error Give DATA=path/to/flickr8k))/.." "$(OUT)-long-descriptions" $(ARGS)

# The model for best of 8 is that of `make train` on the same DATA, and the small one for memory is the sample's.
bench-captioning: $(READY)-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.captioning.speed "$(or $(DATA),$(error Give DATA=path/to/flickr8k))/images"
	$(BIN)/capcritic train --out runs/sample
	$(BIN)/python -m benchmarks.captioning.memory runs/sample runs/sample/sample/scene-0000.png
	$(BIN)/capcritic train "$(DATA)" --out "$(OUT)"
	$(BIN)/python -m benchmarks.captioning.best_of "$(OUT)" "$(DATA)" "$(OUT)-best-of"
	$(BIN)/python -m benchmarks.captioning.audit "$(DATA)" "$(OUT)-audit"

bench-word-credit: $(READY)
	$(PIP) matplotlib
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.word_credit "$(or $(DATA),$(error Give DATA=path/to/flickr8k))" "$(OUT)-word-credit" $(ARGS)

bench-hacking: $(READY)
	$(BIN)/python -m benchmarks.reward_hacking "$(or $(DATA),$(error Give DATA=path/to/flickr8k))" "$(OUT)-hacking" $(ARGS)

bench-distinctive: $(READY)
	$(BIN)/python -m benchmarks.distinctive "$(or $(DATA),$(error Give DATA=path/to/flickr8k))" "$(OUT)-distinctive" $(ARGS)

bench-sc-rank: $(READY)-dev
	$(BIN)/python -m benchmarks.sc_rank "$(or $(DATA),$(error Give DATA=path/to/flickr8k))" "$(OUT)-sc-rank"

bench-fine-tuning: $(READY)
	$(BIN)/python -m benchmarks.fine_tuning "$(or $(DATA),$(error Give DATA=path/to/flickr8k))" "$(OUT)-fine-tuning" $(ARGS)

bench-chat: $(READY)-dev
	$(BIN)/python -m benchmarks.chat.memory
	$(BIN)/python -m benchmarks.chat.sampling "$(or $(DATA),$(error Give DATA=path/to/flickr8k))"
	$(BIN)/python -m benchmarks.chat.whole_run "$(DATA)"

bench-grpo: $(READY)-dev
	$(BIN)/python -m benchmarks.chat.against_trl "$(or $(DATA),$(error Give DATA=path/to/flickr8k))" "$$(mktemp -d)" $(ARGS)

comparisons: $(READY)-dev
	$(BIN)/python -m benchmarks.comparisons "$(or $(DATA),$(error Give DATA=path/to/flickr8k))" "$(OUT)-comparisons" $(ARGS)

soak: redis
	$(BIN)/python -m benchmarks.soak $(ARGS)

gpu-check:
	$(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) services/gpu_check.py

gpu-bench:
	$(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu

$(READY): pyproject.toml constraints.txt
	@echo "Installing into .venv. This takes a few minutes, once."
	$(PYTHON) -m venv .venv
	$(PIP) --editable '.[serve,train]'
	touch $@

$(READY)-dev: $(READY)
	$(PIP) --editable '.[all,dev]'
	$(PIP) --no-deps verl openrlhf ms-swift
	touch $@
