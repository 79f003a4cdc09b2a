#!/usr/bin/env bash
# Sourced by check-packages: clean Debian roots, made once and then copied for each use.

# Runs a command whose mounts and processes end with it, so that nothing is mounted in a root
# by the time that it is copied or deleted.
isolated() {
  as_root unshare --mount --propagation private --pid --fork --kill-child --mount-proc "$@"
}

debian_mirror() {
  # shellcheck disable=SC2016  # apt fills this in
  apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p
}

# make_root RELEASE FOLDER [MIRROR]
make_root() {
  local release=$1 folder=$2 mirror=${3:-$(debian_mirror)}
  [ ! -d "$folder" ] || return 0
  if [ -z "$mirror" ]; then
    echo "error: apt knows no Debian mirror here; run apt-get update, or pass --mirror URL" >&2
    return 1
  fi
  echo "Making a $release root in $folder" >&2
  as_root rm -rf --one-file-system "$folder.part"
  # Every node has systemd and ca-certificates; the sandbox needs the other two.
  if ! isolated debootstrap --variant=minbase --include=systemd,ca-certificates,perl,qemu-utils \
    "$release" "$folder.part" "$mirror" >"$folder.log" 2>&1; then
    tail "$folder.log" >&2
    return 1
  fi
  as_root find "$folder.part/var/cache/apt" "$folder.part/var/lib/apt/lists" -type f -delete
  as_root mv "$folder.part" "$folder"
}
