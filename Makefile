PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
TREE := build/tree

# Containers often set this, and then each of the many processes that the tests start compiles txnflow again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint docs pins

demo: $(INSTALLED)
	$(BIN)/txnflow run

test: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow and not networked"

test-all: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist loadfile

# mypy and import-linter cannot follow the mapping of top-level folders into txnflow.*, so they get a tree of links.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(TREE)/txnflow && mkdir -p $(TREE)/txnflow
	ln -sf $(addprefix $(CURDIR)/,$(wildcard txnflow/*) cli configs deployments flows tasks training) $(TREE)/txnflow/
	cd $(TREE) && $(CURDIR)/$(BIN)/mypy --config-file $(CURDIR)/pyproject.toml -p txnflow
	cd $(TREE) && $(CURDIR)/$(BIN)/lint-imports --no-logo $(CURDIR)/pyproject.toml

docs: $(INSTALLED)
	$(BIN)/python -m txnflow.config.reference > docs/config.md

pins:
	echo "# Exact versions for make demo, make test and CI. Regenerate with: make pins" > constraints.txt
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' >> constraints.txt

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "txnflow needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
