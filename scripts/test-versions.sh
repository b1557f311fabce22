#!/usr/bin/env bash
# Runs the tests on every supported major version, and from the oldest into the newest.
# PAIRS picks some, as SOURCE:TARGET.
set -euo pipefail

failed=()
for pair in ${PAIRS:-14:14 14:18 16:16 17:17 18:18 15:15}; do
  echo "=== PostgreSQL ${pair%:*} into ${pair#*:}"
  source=$(scripts/server.sh "${pair%:*}")
  target=$(scripts/server.sh "${pair#*:}")
  PG_CONFIG=$source TARGET_PG_CONFIG=$target scripts/test.sh "$@" || failed+=("$pair")
done
if ((${#failed[@]} > 0)); then
  echo "The tests failed on ${failed[*]}" >&2
  exit 1
fi
