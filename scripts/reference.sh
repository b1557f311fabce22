#!/usr/bin/env bash
# Usage: reference.sh CLIENT
# Prints docs/commands.md, from the client's own help.
set -euo pipefail

client=$1
# The help would show the values of pgmi's variables, and wrap at the terminal's width.
help() { env -i "$client" "$@" --help </dev/null 2>&1 | sed 's/ *$//'; }
# Usage: block HEADING
# shellcheck disable=SC2016 # The backticks are Markdown.
block() { printf '\n## %s\n\n```text\n%s\n```\n' "$1" "$(cat -s)"; }
# Usage: section 1|0, to keep only the flags that name the servers, or all the rest.
section() { awk -v wanted="$1" '/^[A-Z]/ { inside = $0 == "Servers:" } inside == wanted'; }

cat <<'TEXT'
# Commands

This page is made from `pgmi --help` by `make reference`.

Results go to standard output, and logs to standard error. `PGMI_LOG=pgmi=debug` logs more, and `PGMI_LOG=pgmi=warn` less.
Words, times and sizes may be in any letter case, so `5M` as a time is five minutes. A variable that is empty counts as unset.

libpq makes every connection, so its variables, password files and TLS settings apply. `PGTZ` and `PGDATESTYLE` do not.
TEXT
help | block pgmi
help run | section 1 | block 'Naming the servers'
printf '\nEvery command takes these, except capture-sql, relay and inspect. pgmi drop takes the first three.\n'
for command in $(help | awk '/^[A-Z]/ { inside = $0 == "Commands:" } inside && /^  [a-z]/ && $1 != "help" { print $1 }'); do
  # The flags of check are those of run.
  # shellcheck disable=SC2016 # The dollar sign is for sed.
  [[ $command == check ]] && last='/^Options/,$d' || last=
  help "$command" | section 0 | sed "$last" | block "pgmi $command"
done
