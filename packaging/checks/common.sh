#!/usr/bin/env bash
# Sourced by check-packages, and by what it runs inside a root.

step() { echo "== $*"; }

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

# expect WHAT WANTED FOUND
expect() { [ "$2" = "$3" ] || fail "$1: expected '$2', found '$3'"; }

# In the current folder, which holds quickstart.yaml, and with whichever programs PATH has.
start_sandbox() {
  qemu-img create -q -f qcow2 quickstart.qcow2 64M
  qemu-io -c 'write 0 1M' quickstart.qcow2 >/dev/null
  drover-sandbox up sandbox >/dev/null 2>sandbox.log || fail "$(cat sandbox.log)"
  eval "$(drover-sandbox env sandbox)"
}

# The VMID and PID of each running VM, as the nodes see them.
running_vms() {
  local node
  for node in pve1 pve2 pve3; do
    drover-sandbox qm sandbox $node list
  done | sed -n 's/^ *\([0-9]*\) .* running .* \([0-9][0-9]*\) *$/\1 \2/p' | sort
}

expect_fleet() {
  expect "the fleet" "9 VMs: 9 ready." "$(drover status 2>/dev/null | tail -n 1)"
  expect "running VMs" 9 "$(running_vms | wc -l)"
  drover plan quickstart.yaml --check >/dev/null 2>&1 || fail "the fleet differs from its file"
}
