#!/usr/bin/env bash
# Usage: PG_CONFIG=... [TARGET_PG_CONFIG=...] test.sh [ARGUMENTS FOR THE TEST PROGRAMS]
set -euo pipefail
source scripts/common.sh
: "${PG_CONFIG:?}"

scripts/build-plugin.sh "$PG_CONFIG"
[[ -z ${TARGET_PG_CONFIG:-} ]] || scripts/build-plugin.sh "$TARGET_PG_CONFIG"
# Only the crash tests use this client, and its rows go through the optimized crates all the same.
cargo build --locked --release -p pgmi --features failpoints --config profile.release.package.pgmi.opt-level=0
install -D "$target_dir/release/pgmi" "$target_dir/failpoints/pgmi"
cargo build --locked --release -p pgmi
cargo build --locked --release -p pgmi-bench
cargo build --locked --release -p pgmi-wire --example read_slot

# The end-to-end tests mostly wait for servers, so more of them run than there are cores.
export RUST_TEST_THREADS=${RUST_TEST_THREADS:-$((2 * $(nproc)))}
cargo test --locked --release -p pgmi-wire -- "$@"
for package in pgmi-core pgmi; do
  cargo test --locked --release -p "$package" --config "profile.release.package.$package.opt-level=0" -- "$@"
done
cargo test --locked --release -p pgmi-harness -- "$@"
