#!/usr/bin/env bash
# Usage: install-plugin.sh PG_CONFIG [DESTDIR]
set -euo pipefail
source scripts/common.sh

libraries=${2:-}$("$1" --pkglibdir)
extensions=${2:-}$("$1" --sharedir)/extension

as_root=()
if [[ -z ${2:-} && ! (-w $libraries && -w $extensions) ]]; then
  echo "Writing to $libraries and $extensions takes root, so this uses sudo." >&2
  as_root=(sudo)
fi
# install replaces the file, so a running server keeps the library that it has mapped.
"${as_root[@]}" install -D -m 755 "$(plugin_of "$1")" "$libraries/pgmi_output.so"
"${as_root[@]}" install -D -m 644 -t "$extensions" pgmi_output.control sql/*.sql
