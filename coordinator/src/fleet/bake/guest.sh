#!/bin/sh
# Runs in a VM that bakes an image: waits for cloud-init to install the packages, runs the commands
# beside this file, and takes away what would make clones alike. The agent's `bake_report.rs` reads its reports.

dir=/run/drover-bake
begun=/var/lib/drover-bake-begun
export HOME=/root DEBIAN_FRONTEND=noninteractive
cd / || exit

state() {
  echo "$*" >$dir/state.new
  mv $dir/state.new $dir/state
}

# The state is read first, so that a failure comes with all of its output.
report() {
  read -r now <$dir/state
  echo '<'
  tail -c 4000 $dir/output 2>/dev/null | tr '\r' '\n' | sed 's/^/| /'
  printf '\n= %s\n' "$now"
}

# The agent deletes the VM once it has heard.
fail() {
  state failed "$*"
  wait
  exit 1
}

run() {
  interpreter=$(sed -n '1s/^#!//p' "$1")
  ${interpreter:-sh -e} "$1"
}

generalise() (
  set -e
  # It would save a seed at shutdown.
  systemctl stop systemd-random-seed 2>/dev/null || :
  # It would begin another journal on the disk.
  journalctl --relinquish-var 2>/dev/null || :
  cloud-init clean --logs --seed
  : >/etc/machine-id
  [ -L /var/lib/dbus/machine-id ] || rm -f /var/lib/dbus/machine-id
  rm -rf $begun /etc/ssh/ssh_host_* /var/log/journal/* \
    /var/lib/systemd/random-seed /var/lib/systemd/credential.secret /var/lib/seedrng/* \
    /etc/netplan/50-cloud-init.yaml /etc/network/interfaces.d/50-cloud-init* \
    /etc/systemd/network/10-cloud-init-* /etc/udev/rules.d/70-persistent-net.rules \
    /etc/NetworkManager/system-connections/cloud-init-* /etc/sysconfig/network-scripts/ifcfg-eth0 \
    /var/lib/NetworkManager/secret_key /var/lib/NetworkManager/*.lease \
    /var/lib/dhcp/*.leases /var/lib/dhclient/*.lease* /var/lib/dhcpcd/* \
    /var/cache/apt/archives/*.deb
  sync
  # Deleted files, the commands among them, should not travel with the image.
  fstrim / || :
  sync
)

ln -sf /var/log/cloud-init-output.log $dir/output
state working installing packages
exec 3<>/dev/ttyS1
stty 115200 raw -echo clocal <&3
while :; do
  report
  sleep 2
done >&3 &

[ ! -e $begun ] || fail 'the VM rebooted, and a bake has only one boot'
: >$begun
sync

until [ -e /run/cloud-init/result.json ]; do sleep 1; done
cloud-init status --wait >/dev/null 2>&1
# It exits with 2 after warnings.
[ $? -ne 1 ] || fail 'cloud-init could not set up the VM or install the packages'
rm $dir/output

number=1
while [ -e $dir/command-$number ]; do
  state working running command $number
  run $dir/command-$number </dev/null >$dir/output 2>&1 3>&- ||
    fail "command $number of \`run\` exited with $?"
  number=$((number + 1))
done

state working cleaning up
# Called apart from its test, in which `set -e` would have no effect.
generalise >$dir/output 2>&1
status=$?
[ $status -eq 0 ] || fail "cleaning up the VM ended with $status"

state baked
read -r _ <&3
poweroff
