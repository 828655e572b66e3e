# Every target does its own set-up. `test-unit` and `lint` run as any user. Run the others as root,
# with sudo, or as a user who may use sudo.

BIN := .venv/bin
# Tests and benchmarks start VMs. Root must not leave compiled files in a user's checkout.
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env env PYTHONDONTWRITEBYTECODE=1)
PREPARE_HOST := $(AS_ROOT) $(BIN)/python -m sandlot_cli.stack.host
PYTEST := $(BIN)/python -m pytest $(if $(AS_ROOT)$(SUDO_UID),-p no:cacheprovider)

ifdef SUDO_UID
export PYTHONDONTWRITEBYTECODE := 1
endif

.PHONY: run down test test-unit chaos test-kvm test-other-architecture lint bench soak test-tools venv dev-venv
.NOTPARALLEL:

# The example must reach this stack, whichever other the shell points at.
run: venv
	@$(BIN)/sandlot up --detach --install-deps
	@echo
	@env -u SANDLOT_URL -u SANDLOT_API_KEY $(BIN)/python examples/hello.py
	@echo
	@echo "Next:"
	@echo "  source $(BIN)/activate"
	@echo "  sandlot run -- uname -a    # one command in a new microVM"
	@echo "  sandlot --help"
	@echo "  sandlot down               # stop everything"

down: venv
	@$(BIN)/sandlot down

test-tools: dev-venv
	@$(PREPARE_HOST) git ip=iproute2 chromium curl tmux docker-registry busybox=busybox-static \
		systemd-analyze=systemd faketime redis-cli=redis-tools
	@$(AS_ROOT) $(BIN)/python -m scripts.prepare_tests

test: test-tools
	$(AS_ROOT) $(PYTEST) -n auto --dist loadgroup --no-loadscope-reorder -m "not soak_only" $(ARGS)

# Without tests/conftest.py there are no fixtures for servers or VMs, so no unit test can use one.
test-unit: dev-venv
	$(BIN)/python -m pytest --confcutdir tests/unit -o testpaths=tests/unit $(ARGS)

test-other-architecture: export SANDLOT_GUEST_ARCHITECTURE = $(if $(filter x86_64,$(shell uname -m)),aarch64,x86_64)
test-other-architecture: export SANDLOT_VMM = qemu
test-other-architecture: dev-venv
	@$(PREPARE_HOST)
	$(AS_ROOT) $(PYTEST) $(or $(ARGS),tests/vmm)

test-kvm: dev-venv
	@$(PREPARE_HOST) git ip=iproute2
	$(AS_ROOT) $(BIN)/python -m tests.lab $(ARGS)

chaos: dev-venv
	@$(PREPARE_HOST) ip=iproute2 faketime
	@$(AS_ROOT) $(BIN)/python -m scripts.tools weed
	$(AS_ROOT) $(BIN)/python -m tests.chaos $(ARGS)

soak: test-tools
	$(AS_ROOT) env SANDLOT_TEST_SOAK=1 $(PYTEST) -m "soak or soak_only" $(ARGS)

bench: dev-venv
	@$(PREPARE_HOST) git runsc curl ip=iproute2 docker-registry busybox=busybox-static \
		redis-cli=redis-tools
	@$(AS_ROOT) $(BIN)/python -m scripts.e2b_clients baseline newest
	$(AS_ROOT) $(BIN)/python -m bench $(ARGS)

lint: dev-venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

venv:
	@scripts/setup-venv

dev-venv:
	@scripts/setup-venv dev
