#!/usr/bin/env bash
# Usage: PG_CONFIG=... setup.sh build|test|lint COMMAND...
# Gets the Debian packages that are missing, and runs the command with them.
#
# Installing a server's package starts its service, and apt upgrades an installed server to match its headers. So
# servers are only unpacked into a private folder. Compilers and libraries are installed, unless that takes an upgrade.
set -euo pipefail
source scripts/common.sh
purpose=$1
shift

if ! command -v cargo >/dev/null; then
  echo "pgmi needs Rust 1.95 or later; see https://rustup.rs" >&2
  exit 1
fi
# Other systems bring their own: a C compiler, libclang, libpq, and the server with its headers.
command -v dpkg-query >/dev/null || exec "$@"

as_root=()
((EUID == 0)) || as_root=(sudo --non-interactive)

# Prints the version of each installed package that matches the pattern.
installed_version() {
  dpkg-query --show --showformat '${db:Status-Status} ${Version}\n' "$1" 2>/dev/null | sed -n 's/^installed //p' || true
}

missing_of() {
  local package
  for package; do
    [[ -n $(installed_version "$package") ]] || echo "$package"
  done
}

# Prints what apt would do to install these packages. The line of an upgrade has the old version in brackets.
plan_of() {
  LC_ALL=C apt-get install --simulate --no-install-recommends "$@" | grep -E '^(Inst|Remv) ' || true
}

stop_with_command() {
  echo "$1 When it suits you, run this command, and then make again:" >&2
  echo "  sudo sh -c 'apt-get update && apt-get install --no-install-recommends ${*:2}'" >&2
  exit 1
}

install_packages() {
  local changed
  changed=$(plan_of "$@" | awk '$1 == "Remv" || $3 ~ /^\[/ { print $2 }' | xargs)
  [[ -z $changed ]] || stop_with_command "Installing $* would upgrade or remove $changed." "$@"
  "${as_root[@]}" true 2>/dev/null || stop_with_command "Some packages are missing, and installing them takes root." "$@"
  echo "Installing $*" >&2
  # needrestart would restart any service that still runs an older library.
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 \
    apt-get install -y -qq --no-install-recommends --no-remove "$@" >&2
}

# A plugin is best built with the headers of the server's own minor release, while the archive still has that.
unpack_package() {
  local download wanted=$1
  if apt-cache madison "$1" | grep -qF " $server_version |"; then
    wanted=$1=$server_version
  fi
  echo "Unpacking $wanted into $private" >&2
  download=$(mktemp --directory)
  (cd "$download" && apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$wanted")
  dpkg-deb --extract "$download"/*.deb "$private"
  rm -r "$download"
  touch "$private/$1.unpacked"
}

tools=(gcc libc6-dev libpq5 tzdata)
server=()
services=()
server_version=none
if [[ ${PG_CONFIG:-} =~ ^/usr/lib/postgresql/([0-9]+)/ ]]; then
  major=${BASH_REMATCH[1]}
  server=("postgresql-$major" "postgresql-client-$major" "postgresql-server-dev-$major")
  [[ $purpose != test ]] || server+=("postgresql-$major-pglogical" "postgresql-$major-cron")
  [[ -n $(missing_of "${server[@]}") ]] || server=()
  server_version=$(installed_version "postgresql-$major")
  server_version=${server_version:-none}
fi
case $purpose in
  test)
    tools+=(openssl openssh-client bsdutils)
    mapfile -t services < <(missing_of pgbouncer openssh-server)
    ;;
  lint)
    tools+=(shellcheck)
    # Before Debian 13, promtool is a part of the server's package.
    command -v promtool >/dev/null || services=("$(grep -qx 'VERSION_ID="12"' /etc/os-release && echo prometheus || echo promtool)")
    ;;
esac

private=$(private_folder)/debian/$server_version
mapfile -t to_install < <(missing_of "${tools[@]}")
to_unpack=()
for package in "${server[@]}" "${services[@]}"; do
  [[ -e $private/$package.unpacked ]] || to_unpack+=("$package")
done
lacks_clang=$(missing_of 'libclang1-*' 'libclang-common-*-dev')

if [[ -n ${to_install[*]}${to_unpack[*]}$lacks_clang ]]; then
  # Without root, the lists serve as they are.
  ! "${as_root[@]}" true 2>/dev/null || "${as_root[@]}" apt-get update -qq >&2
  if [[ -n $lacks_clang ]]; then
    # libclang-dev itself would bring libraries that are tied to the version of the C library.
    clang=$(apt-cache depends libclang-dev | sed -n 's/.*Depends: libclang-\([0-9]*\)-dev$/\1/p')
    to_install+=("libclang1-$clang" "libclang-common-$clang-dev")
  fi
  # The unpacked programs need their libraries. The headers need none of what their package asks for.
  mapfile -t programs < <(printf '%s\n' "${to_unpack[@]}" | grep -v -e server-dev -e '^$')
  if ((${#programs[@]} > 0)); then
    mapfile -t -O "${#to_install[@]}" to_install < <(plan_of "${programs[@]}" | awk '$1 == "Inst" && $2 ~ /^lib/ && $2 !~ /^libjs/ && $3 !~ /^\[/ { print $2 }')
  fi
  ((${#to_install[@]} == 0)) || install_packages "${to_install[@]}"
  mkdir -p "$private"
  for package in "${to_unpack[@]}"; do
    unpack_package "$package"
  done
fi

# An sshd that root starts drops its rights to this user, which its package would have made.
if [[ $EUID == 0 && " ${services[*]} " == *" openssh-server "* ]] && ! id sshd &>/dev/null; then
  useradd --system --no-create-home --home-dir /run/sshd --shell /usr/sbin/nologin sshd
fi
if [[ -n $(missing_of libpq-dev) ]]; then
  # The linker needs only the name that libpq-dev would give to the library.
  mkdir -p "$private/link"
  ln -sf "$(dpkg-query --listfiles libpq5 | grep -m 1 '/libpq\.so\.5$')" "$private/link/libpq.so"
  export LIBRARY_PATH=$private/link${LIBRARY_PATH:+:$LIBRARY_PATH}
fi
if ((${#server[@]} > 0)); then
  export PG_CONFIG=$private$PG_CONFIG PGMI_UNPACKED=$private
fi
PATH=$PATH:/usr/sbin:$private/usr/sbin:$private/usr/bin exec "$@"
