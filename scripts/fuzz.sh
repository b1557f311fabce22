#!/usr/bin/env bash
# Usage: fuzz.sh SECONDS decode|pgoutput|statements|archive|relay...
# Fuzzes each of these parsers for that long. It needs cargo-fuzz. Rust's own checks find the faults, so
# there is no sanitizer, and no need for a nightly compiler.
set -euo pipefail
source scripts/common.sh

command -v cargo-fuzz >/dev/null || cargo install --locked cargo-fuzz
corpus=$target_dir/fuzz/corpus
mkdir -p "$corpus"/{decode,pgoutput,statements,archive,relay}
cargo run --locked --quiet --manifest-path fuzz/Cargo.toml --target-dir "$target_dir/fuzz" --bin seed -- "$corpus"
for target in "${@:2}"; do
  cargo fuzz run --fuzz-dir fuzz --target-dir "$target_dir/fuzz" --sanitizer none "$target" "$corpus/$target" -- \
    -max_total_time="$1" -max_len=8192 -timeout=10 -rss_limit_mb=1024 -malloc_limit_mb=512
done
