PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PEER_VENV := .venv-trl-1.12
DATA ?= data

.PHONY: install demo scratch test test-gpu test-pretrained lint bench bench-gpu bench-training bench-decode bench-alignment

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/inkgpt demo

scratch: install
	$(BIN)/inkgpt scratch $(if $(TEXT),--dataset_name "$(TEXT)") $(ARGS)

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# Without a GPU, this and bench-gpu are rehearsals on the CPU.
test-gpu: install
	$(BIN)/pytest tests/gpu --numprocesses 4

test-pretrained: install
	$(BIN)/pytest -m pretrained

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: bench-training bench-decode

bench-gpu: install
	$(BIN)/python benchmarks/gpu/compare.py --data_dir $(DATA)

bench-training: install $(PEER_VENV)/.installed
	$(BIN)/python benchmarks/training/compare.py --data_dir $(DATA) --ppo_python $(PEER_VENV)/bin/python

bench-decode: install
	$(BIN)/python benchmarks/decode.py --data_dir $(DATA)

bench-alignment: install $(PEER_VENV)/.installed
	$(BIN)/python benchmarks/alignment/sentiment.py --data_dir $(DATA)
	$(BIN)/python benchmarks/alignment/time_to_reward.py --data_dir $(DATA) --ppo_python $(PEER_VENV)/bin/python

# trl 1.12 is the last release with PPO. litgpt caps huggingface-hub below what transformers needs, and is given no use for it.
$(PEER_VENV)/.installed: constraints.txt
	$(PYTHON) -m venv $(PEER_VENV)
	$(PEER_VENV)/bin/python -m pip install --quiet trl==1.12.0 lightning==2.6.6 'jsonargparse[signatures]' \
		$$(grep -E '^(torch|transformers|accelerate)==' constraints.txt)
	$(PEER_VENV)/bin/python -m pip install --quiet --no-deps litgpt==0.5.13
	touch $@
