#!/usr/bin/env bash
# Runs the tests on every supported major version, and from the oldest into the newest.
set -euo pipefail

for pair in 14:14 15:15 16:16 17:17 18:18 14:18; do
  echo "=== PostgreSQL ${pair%:*} into ${pair#*:}"
  source=$(scripts/server.sh "${pair%:*}")
  target=$(scripts/server.sh "${pair#*:}")
  PG_CONFIG=$source TARGET_PG_CONFIG=$target scripts/test.sh "$@"
done
