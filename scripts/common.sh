# shellcheck shell=bash
# Shared by the scripts beside it, which run from the repository's root.

target_dir=${CARGO_TARGET_DIR:-$PWD/target}

major_of() {
  "$1" --version | sed -E 's/^PostgreSQL ([0-9]+).*/\1/'
}

# Prints the folder for fetched servers. It is not under the home directory, because root runs a server as another
# user, who must read it.
private_folder() {
  local folder=${PGMI_SERVERS:-/var/tmp/pgmi-postgres-$EUID}
  mkdir -p "$folder"
  if [[ ! -O $folder || -L $folder ]]; then
    echo "$folder is not a folder of yours, so its programs are not safe to run; set PGMI_SERVERS to another" >&2
    return 1
  fi
  echo "$folder"
}

# Prints the directory that this option of pg_config names, as it is where the server is installed and not only unpacked.
installed_dir() {
  local dir
  dir=$("${PG_CONFIG:?}" "$1")
  echo "${dir#"${PGMI_UNPACKED:-}"}"
}

# Where build-plugin.sh leaves the plugin for this pg_config.
plugin_of() {
  echo "$target_dir/plugin/$(major_of "$1")/pgmi_output.so"
}

# shellcheck disable=SC2034 # The scripts that source this one use it.
version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml | head -n 1)

# Runs a cargo command on the plugin, for the server of the given pg_config.
cargo_plugin() {
  local pg_config command=$2
  pg_config=$(command -v "$1")
  shift 2
  PGRX_PG_CONFIG_PATH=$pg_config \
    BINDGEN_EXTRA_CLANG_ARGS="${BINDGEN_EXTRA_CLANG_ARGS:-} -idirafter '$PWD/scripts/include'" \
    cargo "$command" --locked --release -p pgmi_output \
    --no-default-features --features "pg$(major_of "$pg_config")" "$@"
}

# Prints the build directory of an earlier commit, which has that commit's tree in source/.
unpack_release() {
  local dir=$target_dir/releases/$1
  if [[ ! -d $dir/source ]]; then
    mkdir -p "$dir/unpacking" && git archive "$1" | tar -x -C "$dir/unpacking" && mv "$dir/unpacking" "$dir/source" || return
  fi
  echo "$dir"
}
