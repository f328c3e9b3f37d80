PYTHON ?= python3
BIN := .venv/bin
PEERS_BIN := .venv-peers/bin
PROTOS_OUT ?= protos
# If this is the path of uv, it installs the environments, which takes a tenth of pip's time.
UV ?=

# Modules are compiled at their first use. If that were not kept, each of thousands of processes would do it anew.
unexport PYTHONDONTWRITEBYTECODE

QUICK := -n 3 --dist loadgroup
SLOW := -o addopts=--strict-markers --timeout 900

# These tests spend their time starting processes. `make test` leaves them to `make test-processes`.
MANY_PROCESSES := $(addprefix tests/,servers multiprocess test_examples.py test_tutorial.py)

# Each variation repeats only the tests that it can affect.
ON_THE_WIRE := $(addprefix tests/,failures servers coordination execution/test_errors.py execution/test_placement.py \
	functions/test_control.py)
ON_LIBRARIES := $(addprefix tests/,ops execution functions checkpoints transport test_compiled.py \
	servers/test_security.py servers/test_monitoring.py servers/test_direct_link.py coordination/test_commands.py \
	coordination/test_keys.py coordination/test_stock.py)
ON_THE_INTERPRETER := $(addprefix tests/,execution functions transport gradients/test_tape.py test_compiled.py \
	test_public_names.py servers/test_interrupts.py coordination/test_asyncio.py multiprocess/test_runner.py)
SLOW_FAULTS := $(addprefix tests/slow/,test_coordinator_faults.py test_etcd.py test_namespaces.py)
CROWD := tests/slow/test_concurrent_runs.py
# The first folder connects its process's TensorFlow to a cluster, which cannot be undone. The tests of each file share
# their clusters or their imports, so they stay together.
WITH_TENSORFLOW := $(addprefix tests/slow/,tensorflow_ops tensorflow_clients)

.PHONY: compile demo test test-processes test-grpc test-oldest test-newest test-etcd test-slow lint docs bench protos check-protos

# Installing compiles the per-op modules. After an edit to one of them, they run uncompiled until this has run.
compile: .venv/installed
	$(BIN)/python hatch_build.py

demo: compile
	$(BIN)/python examples/digits.py

test: compile
	$(BIN)/pytest $(QUICK) $(addprefix --ignore ,$(MANY_PROCESSES))

test-processes: compile
	$(BIN)/pytest $(QUICK) $(MANY_PROCESSES)

test-grpc: compile
	$(BIN)/pytest $(QUICK) --no-direct $(ON_THE_WIRE)

# This also tests the uncompiled modules.
test-oldest: .venv-oldest/installed
	EAGERLY_COMPILED=0 .venv-oldest/bin/pytest $(QUICK) $(ON_LIBRARIES)

test-newest: .venv-newest/installed
	.venv-newest/bin/python hatch_build.py
	.venv-newest/bin/pytest $(QUICK) $(ON_THE_INTERPRETER)

# test-slow uses the system's etcd. This target runs the same tests on conda-forge's build, which may be another version.
test-etcd: .venv/installed build/etcd
	PATH="$(CURDIR)/build/etcd/bin:$$PATH" $(BIN)/pytest $(SLOW) -n 3 tests/slow/test_etcd.py tests/slow/test_etcd_faults.py

# The crowd takes every core, and would starve a test beside it.
test-slow: compile .venv-peers/installed
	$(PEERS_BIN)/pytest $(SLOW) -n 3 --dist worksteal tests/slow $(addprefix --ignore ,$(CROWD) $(WITH_TENSORFLOW))
	$(PEERS_BIN)/pytest $(SLOW) -n 2 --dist loadfile $(WITH_TENSORFLOW)
	$(PEERS_BIN)/pytest $(SLOW) -n 4 --dist worksteal --no-direct $(SLOW_FAULTS) -k "not direct_link"
	$(PEERS_BIN)/pytest $(SLOW) $(CROWD)
	$(PEERS_BIN)/pytest -n 2 tests/ops --backend torch

bench: compile .venv-peers/installed
	$(PEERS_BIN)/pip install --quiet --no-compile --editable ".[bench]"
	$(PEERS_BIN)/python -m benchmarks $(ONLY)

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# mkdocstrings formats signatures with the ruff that it finds on the PATH.
docs: .venv-docs/installed
	PATH="$(CURDIR)/.venv-docs/bin:$$PATH" mkdocs build --strict

protos: .venv-protos/installed
	PATH="$(CURDIR)/.venv-protos/bin:$$PATH" python -m grpc_tools.protoc -I protos \
		--python_out=$(PROTOS_OUT) --mypy_out=quiet:$(PROTOS_OUT) protos/eagerly_protos/*.proto

check-protos:
	rm -rf build/protos && mkdir -p build/protos
	$(MAKE) protos PROTOS_OUT=build/protos
	diff -r -x '*.proto' -x '__*' -x py.typed build/protos/eagerly_protos protos/eagerly_protos

.venv/installed: EXTRAS = test,lint,compile
.venv-peers/installed: EXTRAS = test,peers
.venv-protos/installed: EXTRAS = protos
.venv-docs/installed: EXTRAS = docs
.venv-newest/installed: EXTRAS = test,compile
.venv-newest/installed: override PYTHON = build/python/bin/python
.venv-newest/installed: | build/python
.venv-oldest/installed: EXTRAS = test
.venv-oldest/installed: MORE = $(shell sed -n '/^dependencies/,/^]/s/.*"\(.*\)>=\(.*\)",/\1==\2/p' pyproject.toml)
# These three never use the binaries, so they do not wait for them.
.venv-docs/installed .venv-oldest/installed .venv-protos/installed: export EAGERLY_COMPILED = 0
build/python build/etcd:
	micromamba create -y -q -p "$(CURDIR)/$@" -c conda-forge $(@F)

%/installed: pyproject.toml
	$(PYTHON) -m venv $*
	$(if $(UV),$(UV) pip install --python $*/bin/python,$*/bin/pip install --no-compile) --quiet --editable ".[$(EXTRAS)]" $(MORE)
	touch $@
