#!/usr/bin/env bash
# Usage: PG_CONFIG=... lint.sh
set -euo pipefail
source scripts/common.sh
: "${PG_CONFIG:?}"

cargo fmt --all --check
cargo fmt --manifest-path fuzz/Cargo.toml --check
shellcheck --external-sources scripts/*.sh .ci/run
promtool check rules --lint-fatal packaging/pgmi.rules.yml
promtool test rules tests/project/alerts.yml
gcc -Wall -Wextra -Werror -fanalyzer -c -o /dev/null tests/harness/slow_disk.c
cargo_plugin "$PG_CONFIG" clippy -- -D warnings
others=(--locked --release --workspace --exclude pgmi_output)
cargo clippy "${others[@]}" --all-targets --all-features -- -D warnings
cargo clippy --locked --manifest-path fuzz/Cargo.toml --target-dir "$target_dir/fuzz" -- -D warnings
export RUSTDOCFLAGS='-D warnings'
cargo_plugin "$PG_CONFIG" doc --no-deps
cargo doc "${others[@]}" --no-deps
