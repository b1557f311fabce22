#!/usr/bin/env bash
# Usage: PG_CONFIG=... test-release.sh COMMIT
# Builds an earlier release, and tests its client, its plugin and its state against this tree's.
set -euo pipefail
source scripts/common.sh
: "${PG_CONFIG:?}"

PGMI_RELEASE=$(unpack_release "$1")
export PGMI_RELEASE
(
  cd "$PGMI_RELEASE/source"
  export CARGO_TARGET_DIR=$PGMI_RELEASE
  scripts/build-plugin.sh "$PG_CONFIG"
  cargo build --locked --release -p pgmi --features failpoints
  install -D "$PGMI_RELEASE/release/pgmi" "$PGMI_RELEASE/failpoints/pgmi"
  cargo build --locked --release -p pgmi
)
scripts/test.sh release::
