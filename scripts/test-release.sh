#!/usr/bin/env bash
# Usage: PG_CONFIG=... test-release.sh COMMIT...
# Builds each of these earlier releases, and tests the upgrade from it to this tree.
set -euo pipefail
source scripts/common.sh
: "${PG_CONFIG:?}"

major=$(major_of "$PG_CONFIG")
for commit in "$@"; do
  PGMI_RELEASE=$(unpack_release "$commit")
  export PGMI_RELEASE
  [[ -f $PGMI_RELEASE/pgmi_output-$major.so ]] || (
    cd "$PGMI_RELEASE/source"
    # Their speed does not matter, and they share their dependencies. Cargo tells their own files apart only by age.
    export CARGO_TARGET_DIR=$target_dir/releases/build CARGO_PROFILE_RELEASE_OPT_LEVEL=0
    find . -type f -exec touch {} +
    cargo build --locked --release -p pgmi --features failpoints
    install "$CARGO_TARGET_DIR/release/pgmi" "$PGMI_RELEASE/pgmi"
    scripts/build-plugin.sh "$PG_CONFIG"
    install "$CARGO_TARGET_DIR/plugin/$major/pgmi_output.so" "$PGMI_RELEASE/pgmi_output-$major.so"
  )
  scripts/test.sh store::release::
done
