#!/usr/bin/env bash
# Runs the tests on every supported major version, and from each older source into 18.
# PAIRS picks some, as SOURCE:TARGET.
set -euo pipefail

# The other tests use SQL that an older source lacks, or the plugin, or a way back.
for_old_source=(random:: server::faults server::whole server::data source::old with_an_object_of_every_kind
  differ_in_encoding published_while_a_transaction_is_open trigger_of_a_new_partition)

failed=()
for pair in ${PAIRS:-10:18 11:18 12:18 13:18 14.1:18 14:14 14:18 16:16 17:17 18:18 15:15}; do
  echo "=== PostgreSQL ${pair%:*} into ${pair#*:}"
  source=$(scripts/server.sh "${pair%:*}")
  target=$(scripts/server.sh "${pair#*:}")
  filters=("$@")
  [[ $# -gt 0 || ! ${pair%:*} =~ ^(1[0-3]|14\.1)$ ]] || filters=("${for_old_source[@]}")
  PG_CONFIG=$source TARGET_PG_CONFIG=$target scripts/test.sh "${filters[@]}" || failed+=("$pair")
done
if ((${#failed[@]} > 0)); then
  echo "The tests failed on ${failed[*]}" >&2
  exit 1
fi
