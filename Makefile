# The server to build for and to test on. By default it is Debian's, which the targets install.
DEFAULT_PG_CONFIG := $(shell scripts/default-server.sh)
PG_CONFIG ?= $(DEFAULT_PG_CONFIG)
export PG_CONFIG

TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)
CARGO := cargo
RELEASE := --locked --release
BENCH := $(CARGO) run $(RELEASE) --quiet -p pgmi-bench --

.NOTPARALLEL:
.PHONY: build setup install demo bench lint test test-slow test-versions test-release fuzz package test-package

build: setup
	scripts/build-plugin.sh "$(PG_CONFIG)"
	$(CARGO) build $(RELEASE) -p pgmi

setup:
	@scripts/setup.sh build

install: build
	scripts/install-plugin.sh "$(PG_CONFIG)" "$(DESTDIR)"
	@echo "The client is $(TARGET_DIR)/release/pgmi"

demo: build
	$(BENCH) --demo --scenarios catch-up --workloads lineitem --rows 600000 --peers native,pgmi --runs 1

bench: build
	$(BENCH) --output $(TARGET_DIR)/bench $(ARGS)

lint:
	@scripts/setup.sh lint
	scripts/lint.sh

# ARGS goes to the test programs, as a filter for one.
test:
	@scripts/setup.sh test
	scripts/test.sh $(ARGS)

test-slow:
	@scripts/setup.sh test
	scripts/test.sh --ignored $(ARGS)

test-versions:
	@scripts/setup.sh test
	scripts/test-versions.sh $(ARGS)

# Release 0.2. Release 0.1 is 5877b69.
RELEASE_COMMIT ?= 59ca936
test-release:
	@scripts/setup.sh test
	scripts/test-release.sh $(RELEASE_COMMIT)

FUZZ_SECONDS ?= 1200
FUZZ_TARGETS ?= decode pgoutput
fuzz:
	scripts/fuzz.sh $(FUZZ_SECONDS) $(FUZZ_TARGETS)

package: build
	scripts/package.sh "$(PG_CONFIG)"

test-package: package
	scripts/test-package.sh "$(PG_CONFIG)" $(RELEASE_COMMIT)
