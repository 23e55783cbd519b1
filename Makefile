# `make run`, `make chat`, `make test`, `make lint` and `make bench` each set up the virtual environment first.
# ARGS goes to pytest, as in `make bench ARGS="-k matmul"`. `make test EXTRAS=peers` also compares with PyTorch.

PYTHON ?= python3
VENV ?= .venv
PROMPT ?= The capital of France is
ARGS ?=
EXTRAS ?=

BIN = $(VENV)/bin
PREPARE = @command -v "$(PYTHON)" >/dev/null \
	|| { echo "$(PYTHON) was not found: install Python 3.11 or newer, or pass PYTHON=path" >&2; exit 1; }; \
	"$(PYTHON)" .ci/prepare.py "$(VENV)"
GPT2 = "$(BIN)/python" examples/gpt2.py
HUB_UNREACHABLE = 3

# Most kernels run once in the tests, so Mesa's software driver would spend more on optimizing them than it saved.
PYTEST = GALLIVM_PERF=nopt OMP_NUM_THREADS=1 "$(BIN)/python" -m pytest -q -n 2 --dist worksteal -p no:benchmark
LAVAPIPE = build/lavapipe

.PHONY: run chat test test-torch test-dawn lint bench typing

run:
	$(PREPARE)
	@$(GPT2) generate --prompt "$(PROMPT)"; status=$$?; \
	[ $$status = $(HUB_UNREACHABLE) ] || exit $$status; \
	echo "Training a tiny model instead, which takes about a minute." >&2; \
	$(GPT2) train

chat:
	$(PREPARE) llm
	@"$(BIN)/python" examples/llm.py chat

test:
	$(PREPARE) --adapter test $(EXTRAS)
	$(PYTEST) $(ARGS)

# The device for PyTorch changes PyTorch for a whole process, so its tests cannot share a run with the others.
test-torch:
	$(PREPARE) --adapter test peers $(EXTRAS)
	$(PYTEST) test/torch_device $(ARGS)

# Dawn refuses Debian's software driver, and conda-forge's has matrices too.
test-dawn: $(LAVAPIPE)/share/vulkan/icd.d
	$(PREPARE) --adapter test dawn $(EXTRAS)
	VK_DRIVER_FILES="$(abspath $<)" $(PYTEST) --device dawn $(ARGS)

$(LAVAPIPE)/share/vulkan/icd.d:
	micromamba create --quiet --yes --prefix "$(abspath $(LAVAPIPE))" --channel conda-forge "mesa-lavapipe=26.2"

lint: typing
	$(PREPARE) lint mpi plot llm
	"$(BIN)/python" -m ruff check .
	"$(BIN)/python" -m ruff format --check .
	"$(BIN)/python" -m mypy

bench:
	$(PREPARE) test peers llm
	"$(BIN)/python" -m pytest test/benchmarks -q --tb=short --benchmark-quiet $(ARGS)

# mypy and editors cannot follow the folder mapping in pyproject.toml, so give them the package as links.
typing:
	@mkdir -p build/typing/lazygrad
	@find -L build/typing/lazygrad -maxdepth 1 -type l -exec rm {} +
	@for path in lazy/[!_]* lazy/*.py ops backends nn examples; do ln -sf "../../../$$path" build/typing/lazygrad/; done
