#!/usr/bin/env bash
# Usage: setup.sh build|test|lint
# Installs the Debian packages that are missing, or prints the command that does.
set -euo pipefail

if ! command -v cargo >/dev/null; then
  echo "pgmi needs Rust 1.95 or later; see https://rustup.rs" >&2
  exit 1
fi
# Other systems bring their own: a C compiler, libclang, libpq, and the server with its headers.
command -v dpkg-query >/dev/null || exit 0

wanted=(gcc libc6-dev pkg-config libclang-dev libpq-dev)
if [[ ${PG_CONFIG:-} =~ ^/usr/lib/postgresql/([0-9]+)/ ]]; then
  wanted+=("postgresql-${BASH_REMATCH[1]}" "postgresql-server-dev-${BASH_REMATCH[1]}")
  [[ $1 != test ]] || wanted+=("postgresql-${BASH_REMATCH[1]}-pglogical")
fi
case $1 in
  test) wanted+=(openssl pgbouncer openssh-server openssh-client) ;;
  lint) wanted+=(shellcheck) ;;
esac

missing=()
for package in "${wanted[@]}"; do
  # A package of any version of libclang will do.
  [[ $package == libclang-dev ]] && pattern='libclang-*dev' || pattern=$package
  states=$(dpkg-query --show --showformat '${db:Status-Abbrev}\n' "$pattern" 2>/dev/null || true)
  grep -q '^ii' <<<"$states" || missing+=("$package")
done
((${#missing[@]} > 0)) || exit 0

as_root=()
if ((EUID != 0)); then
  if ! sudo --non-interactive true 2>/dev/null; then
    echo "Some packages are missing. Install them with this command, then run make again:" >&2
    echo "  sudo sh -c 'apt-get update && apt-get install -y ${missing[*]}'" >&2
    exit 1
  fi
  as_root=(sudo)
fi
echo "Installing ${missing[*]}" >&2
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}"
