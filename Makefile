# Every target sets up what it needs in .venv. Only test-system needs root.

NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 14))'
PYTHON ?= $(shell for name in python$$(cat .python-version) python3; do \
	$$name $(NEW_ENOUGH) 2>/dev/null && echo $$name && break; done)
CORE_COUNT := $(shell nproc 2>/dev/null || sysctl -n hw.ncpu)
# More workers than cores, since many tests wait for a process or a timer. The system tests start more processes.
test: JOBS ?= $(shell expr $(CORE_COUNT) + 2)
test-system: JOBS ?= $(shell expr $(CORE_COUNT) + 1)

BIN := .venv/bin
MCP_SERVERS := tests/system/mcp/node_modules
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python -c constraints.txt -b constraints.txt
# A file's tests stay on one worker, since they share servers. Without cached bytecode, every subprocess of a test
# would compile its imports again.
PYTEST = env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest -n $(JOBS) --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-system test-llama lint docs bench cards clients codegen-corpus console fuzz simulate

demo: .venv/.installed
	@$(BIN)/depute demo

test: .venv/.installed-dev
	$(PYTEST) $(ARGS)

test-system: .venv/.installed-dev $(MCP_SERVERS)/.installed
	$(PYTEST) -m system --postgres $(ARGS)

# Uses the llama-server on PATH, or installs conda-forge's with micromamba. Downloads 0.7 GB of weights once.
LLAMA_SERVER ?= $(or $(shell command -v llama-server),.venv/llama.cpp/bin/llama-server)
LLAMA_MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
LLAMA_GGUF = .venv/$(notdir $(LLAMA_MODEL)).gguf

test-llama: .venv/.installed-dev $(LLAMA_SERVER) $(LLAMA_GGUF)
	LLAMA_SERVER=$(LLAMA_SERVER) LLAMA_GGUF=$(LLAMA_GGUF) $(BIN)/pytest -m llama_cpp tests/llama_cpp $(ARGS)

.venv/llama.cpp/bin/llama-server: | $(BIN)/uv
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv/llama.cpp --channel conda-forge llama.cpp

$(LLAMA_GGUF): scripts/convert_to_gguf.py | .venv/.installed-dev
	$(INSTALL) -e '.[test-llama]'
	$(BIN)/python scripts/convert_to_gguf.py $(LLAMA_MODEL) $@

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed-docs
	$(BIN)/python scripts/generate_reference.py
	$(BIN)/zensical build --clean --strict

bench: .venv/.installed-dev
	$(BIN)/python -m bench.chooser
	$(BIN)/python -m bench $(ARGS)

cards: .venv/.installed-dev
	PYTHONPATH=tests:. $(BIN)/python tests/integration/agents/test_example_agent_cards.py
	$(MAKE) clients

# The typed clients of the expenses agent. They come from the agents' files, so this works even if they are broken.
clients: .venv/.installed-dev
	$(BIN)/depute generate $(patsubst %,agents/%.py,clock currency ledger library mailer) --output agents/expenses_clients

# Generates, imports and type-checks a client for each card and schema in ../shared/data.
codegen-corpus: .venv/.installed-dev
	$(BIN)/python -m bench.codegen $(ARGS)

# This target and test-system need Node (26 or later). What it builds is committed.
console:
	cd console && npm install --no-audit --no-fund && npm run build

# 100,000 crash points take about 35 minutes. For other seeds: make simulate ARGS="--first-seed 10000"
simulate: .venv/.installed-dev
	PYTHONPATH=tests $(BIN)/python -m simulation $(ARGS)

FUZZ_SECONDS ?= 60

fuzz: .venv/.installed
	$(INSTALL) -e '.[fuzz]'
	for target in rpc legacy rest dialogue card; do \
		$(BIN)/python -m fuzz.parsers $$target -max_total_time=$(FUZZ_SECONDS) || exit 1; done
	$(BIN)/python -m fuzz.api

$(BIN)/uv:
	@$(or $(PYTHON),false) $(NEW_ENOUGH) || { echo "Depute needs Python 3.14 or later: make PYTHON=/path/to/python" >&2; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt uv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) -e '.[demo,embeddings]'
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --compile-bytecode -e '.[dev]'
	@touch $@ .venv/.installed

$(MCP_SERVERS)/.installed: tests/system/mcp/package.json
	npm install --prefix $(<D) --no-package-lock --ignore-scripts --no-audit --no-fund --loglevel error
	@touch $@

.venv/.installed-docs: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) -e '.[docs]'
	@touch $@
