#!/usr/bin/env bash
# Usage: PG_CONFIG=... [TARGET_PG_CONFIG=...] test.sh [ARGUMENTS FOR THE TEST PROGRAMS]
set -euo pipefail
source scripts/common.sh
: "${PG_CONFIG:?}"

scripts/build-plugin.sh "$PG_CONFIG"
[[ -z ${TARGET_PG_CONFIG:-} ]] || scripts/build-plugin.sh "$TARGET_PG_CONFIG"
cargo build --locked --release -p pgmi --features failpoints
install -D "$target_dir/release/pgmi" "$target_dir/failpoints/pgmi"
cargo build --locked --release -p pgmi
cargo build --locked --release -p pgmi-bench
cargo build --locked --release -p pgmi-wire --example read_slot

# The end-to-end tests mostly wait for servers, so more of them run than there are cores.
export RUST_TEST_THREADS=${RUST_TEST_THREADS:-$((2 * $(nproc)))}
for package in pgmi-wire pgmi pgmi-harness; do
  cargo test --locked --release -p "$package" -- "$@"
done
