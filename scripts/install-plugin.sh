#!/usr/bin/env bash
# Usage: PG_CONFIG=... install-plugin.sh [DESTDIR]
set -euo pipefail
source scripts/common.sh

if [[ ! -f $(plugin_of "$PG_CONFIG") ]]; then
  echo "There is no pgmi_output for PostgreSQL $(major_of "$PG_CONFIG") to install; such a source needs only the client" >&2
  exit 1
fi

root=${1:-}
if [[ -z $root && ! -x $(installed_dir --bindir)/postgres ]]; then
  root=${PGMI_UNPACKED:-}
  echo "No server is installed, so the plugin goes into the one in $("$PG_CONFIG" --bindir)." >&2
fi
libraries=$root$(installed_dir --pkglibdir)
extensions=$root$(installed_dir --sharedir)/extension

as_root=()
if [[ -z $root && ! (-w $libraries && -w $extensions) ]]; then
  echo "Writing to $libraries and $extensions takes root, so this uses sudo." >&2
  as_root=(sudo)
fi
# install replaces the file, so a running server keeps the library that it has mapped.
"${as_root[@]}" install -D -m 755 "$(plugin_of "$PG_CONFIG")" "$libraries/pgmi_output.so"
"${as_root[@]}" install -D -m 644 -t "$extensions" pgmi_output.control sql/*.sql
