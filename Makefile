PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Runs the tests in the environment of the first prerequisite. PYTHONPATH makes the processes that tests start
# import this checkout, even from an environment that another checkout built. Packages are installed without
# bytecode, so Python must be free to write it, or each of those processes would compile torch again.
PYTEST = OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= PYTHONPATH="$(CURDIR)" $(<D)/bin/python -m pytest -q -n 2 $(ARGS)
# Every bound of the form `>=` in pyproject.toml's dependencies, taken as `==`.
LOWER_BOUNDS = $(shell sed -n '/^dependencies/,/^dev/p' pyproject.toml | grep -oE '[a-z0-9]+>=[0-9.]+' | tr '>' '=' | sort -u)

# $(call install,interpreter,arguments of pip) fills the environment that holds the target, which is a stamp.
define install
	test -x $(@D)/bin/pip || { python=$(1) && "$$python" -m venv $(@D); }
	$(@D)/bin/pip install --quiet --no-compile $(2)
	touch $@
endef

.PHONY: test test-oldest test-newest test-install demo lint bench
.PRECIOUS: $(VENV)-torch%/.dev $(VENV)-python%/.dev

test: $(VENV)/.dev
	$(PYTEST)

test-oldest: $(VENV)-oldest/.dev
	$(PYTEST)

test-newest: $(VENV)-newest/.dev
	$(PYTEST)

# One version of torch: `make test-torch2.14.1`.
test-torch%: $(VENV)-torch%/.dev
	$(PYTEST)

# One version of Python: `make test-python3.14`.
test-python%: $(VENV)-python%/.dev
	$(PYTEST)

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
	$(call install,$(PYTHON),--editable ".[$*]")

$(VENV)-oldest/.dev: pyproject.toml
	$(call install,$(PYTHON),--editable ".[dev]" $(LOWER_BOUNDS))

# A constraints file in pip's configuration would have this target test an older torch without a word.
$(VENV)-newest/.dev: export PIP_CONSTRAINT = /dev/null
$(VENV)-newest/.dev: pyproject.toml
	$(call install,$(PYTHON),--upgrade --editable ".[dev]" torch torchvision)

$(VENV)-torch%/.dev: pyproject.toml
	$(call install,$(PYTHON),--editable ".[dev]" torch==$*)

$(VENV)-python%/.dev: pyproject.toml
	$(call install,"$$(PYTHON=$(PYTHON) .ci/find-python $* $(@D)-base)",--editable ".[dev]")
