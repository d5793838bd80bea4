PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TEST_TOOLS := hypothesis onnxruntime playwright pytest pytest-xdist transformers

.PHONY: test test-oldest test-install demo lint bench

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 $(ARGS)

# The tests with every bound of the form `>=` in pyproject.toml's dependencies taken as `==`.
# torchvision and timm are left out, as each build of torchvision is tied to one build of torch.
test-oldest: $(VENV)-oldest/.done
	OMP_NUM_THREADS=1 $(VENV)-oldest/bin/python -m pytest -q -n 2 $(ARGS)

test-install:
	PYTHON=$(PYTHON) .ci/install

demo: $(VENV)/.examples
	$(BIN)/python examples/denoise_demo.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

# One stamp per extra of pyproject.toml.
$(VENV)/.%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --editable ".[$*]"
	touch $@

$(VENV)-oldest/.done: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --editable . $(TEST_TOOLS) \
		$$(sed -n '/^dependencies/,/^dev/p' pyproject.toml | grep -oE '[a-z]+>=[0-9.]+' | tr '>' '=' | sort -u)
	touch $@
