#!/usr/bin/env bash
# Usage: build-plugin.sh [PG_CONFIG]
set -euo pipefail
source scripts/common.sh

pg_config=${1:-$PG_CONFIG}
major=$(major_of "$pg_config")
if ! grep -q "^pg$major = " Cargo.toml; then
  echo "There is no pgmi_output for PostgreSQL $major; pgmi reads such a source through pgoutput" >&2
  exit
fi
cargo_plugin "$pg_config" build
install -D -m 755 "$target_dir/release/libpgmi_output.so" "$(plugin_of "$pg_config")"
