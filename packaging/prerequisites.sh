#!/usr/bin/env bash
# Sourced by the other scripts: installs what a Debian or Ubuntu machine lacks to build drover.

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

ensure_packages() {
  local package missing=()
  for package in "$@"; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  echo "Installing ${missing[*]}" >&2
  as_root apt-get update -qq
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

rust_is_new_enough() {
  local have
  have=$(cargo --version 2>/dev/null | cut -d' ' -f2)
  [ -n "$have" ] && printf '%s\n' "$1" "$have" | sort -VC
}

# The distributions' own Rust is older than the workspace needs.
ensure_rust() {
  local wanted
  wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
  PATH="${CARGO_HOME:-$HOME/.cargo}/bin:$PATH"
  rust_is_new_enough "$wanted" && return 0
  echo "Installing Rust $wanted with rustup" >&2
  if command -v rustup >/dev/null; then
    rustup toolchain install "$wanted"
  else
    ensure_packages curl ca-certificates
    curl --proto '=https' -sSf https://sh.rustup.rs | sh -s -- -y --no-modify-path --default-toolchain "$wanted"
  fi
  export RUSTUP_TOOLCHAIN=$wanted
}

ensure_build_tools() {
  ensure_packages build-essential perl qemu-utils
  ensure_rust
}
