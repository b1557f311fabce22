# The server to build for and to test on. By default it is Debian's.
DEFAULT_PG_CONFIG := $(shell scripts/default-server.sh)
PG_CONFIG ?= $(DEFAULT_PG_CONFIG)
export PG_CONFIG

TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)
# Each gets what is missing, and runs the command that follows it.
FOR_BUILD := scripts/setup.sh build
FOR_TEST := scripts/setup.sh test
RELEASE := --locked --release
BENCH := cargo run $(RELEASE) --quiet -p pgmi-bench --

.NOTPARALLEL:
.PHONY: build setup install demo bench bench-old-source reference lint test test-slow test-versions test-release fuzz package test-package

build:
	$(FOR_BUILD) scripts/build-plugin.sh
	$(FOR_BUILD) cargo build $(RELEASE) -p pgmi

setup:
	@$(FOR_BUILD) true

install: build
	$(FOR_BUILD) scripts/install-plugin.sh "$(DESTDIR)"
	@echo "The client is $(TARGET_DIR)/release/pgmi"

demo: build
	$(FOR_BUILD) $(BENCH) --demo --scenarios catch-up --workloads lineitem --rows 600000 --peers native,pgmi --runs 1

# It compares with pglogical and runs behind PgBouncer, as the tests do.
bench: build
	$(FOR_TEST) $(BENCH) --output $(TARGET_DIR)/bench $(ARGS)

# From PostgreSQL 13 into 18, beside a native subscription.
OLD_SOURCE := --workloads bench_copy --peers native,pgoutput --no-bytes $(ARGS)
bench-old-source:
	$(FOR_BUILD) cargo build $(RELEASE) -p pgmi
	export PG_CONFIG=$$(scripts/server.sh 13) TARGET_PG_CONFIG=$$(scripts/server.sh 18); \
		$(FOR_TEST) $(BENCH) --scenarios catch-up,pgbench $(OLD_SOURCE) && \
		$(FOR_TEST) $(BENCH) --scenarios first-copy --larger 10 $(OLD_SOURCE)

reference:
	$(FOR_BUILD) cargo build $(RELEASE) -p pgmi
	scripts/reference.sh $(TARGET_DIR)/release/pgmi >docs/commands.md

lint:
	scripts/setup.sh lint scripts/lint.sh

# ARGS goes to the test programs, as a filter for one.
test:
	$(FOR_TEST) scripts/test.sh $(ARGS)

test-slow:
	$(FOR_TEST) scripts/test.sh --ignored $(ARGS)

test-versions:
	$(FOR_TEST) scripts/test-versions.sh $(ARGS)

# The commits of releases 0.1 and 0.2.
RELEASES ?= 5877b69 59ca936
test-release:
	$(FOR_TEST) scripts/test-release.sh $(RELEASES)

FUZZ_SECONDS ?= 600
FUZZ_TARGETS ?= decode pgoutput statements archive relay
fuzz:
	$(FOR_BUILD) scripts/fuzz.sh $(FUZZ_SECONDS) $(FUZZ_TARGETS)

package: build
	$(FOR_BUILD) scripts/package.sh

test-package: package
	$(FOR_BUILD) scripts/test-package.sh $(lastword $(RELEASES))
