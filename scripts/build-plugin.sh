#!/usr/bin/env bash
# Usage: build-plugin.sh PG_CONFIG
set -euo pipefail
source scripts/common.sh

cargo_plugin "$1" build
install -D -m 755 "$target_dir/release/libpgmi_output.so" "$(plugin_of "$1")"
