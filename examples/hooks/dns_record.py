#!/usr/bin/env python3
"""A drover hook that keeps a VM's A and AAAA records in a DNS zone, with nsupdate.

  after_create, after_ready  sets NAME.ZONE to the VM's addresses
  before_delete              removes the records

Any fleet can give a VM any name, so a TXT record "drover/fleet=FLEET" marks whose the name is. The
server checks it as part of each update (RFC 2136), and a name with other records is left alone.
A free name goes to the first fleet that asks, so give fleets that distrust each other a zone each.
In coordinator.toml:

  [hooks.dns]
  command = ["/etc/drover/hooks/dns_record.py", "--server", "ns1.example.org",
             "--zone", "vms.example.org", "--key", "/etc/drover/dns.key"]
  timeout = "2m"
  fleets = ["k8s", "shop"]

Make the key with `tsig-keygen drover`, and let the user drover read it. In BIND's zone:

  update-policy { grant drover zonesub A AAAA TXT; };
"""

import argparse
import ipaddress
import json
import re
import subprocess
import sys
from dataclasses import dataclass

TTL_SECONDS = 300
DNS_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"


@dataclass
class Zone:
    server: str
    port: int
    name: str
    key: str

    def update(self, prerequisite: str, changes: list[str]) -> bool:
        """Makes all the changes at once. Returns False, with none made, if `prerequisite` fails."""
        lines = [f"server {self.server} {self.port}", f"zone {self.name}."]
        lines += [f"prereq {prerequisite}", *(f"update {it}" for it in changes), "send", ""]
        command = ["nsupdate", "-v", "-t", "30", "-k", self.key]
        done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
        if re.search("could not (read|create) key", done.stderr):
            # nsupdate's own message may quote the secret.
            sys.exit(f"{self.key} is unreadable, or is not a key as tsig-keygen writes it")
        if done.returncode == 0:
            return True
        if re.search(r"^update failed: (YXDOMAIN|NXRRSET)$", done.stderr, re.MULTILINE):
            return False
        sys.exit(f"cannot update {self.name} on {self.server}: {done.stderr.strip()}")


def address_record(text: str) -> str:
    # Python takes any text after a % for an IPv6 scope, line breaks included.
    if "%" in text:
        raise ValueError(f"{text!r} has a scope, which DNS cannot hold")
    address = ipaddress.ip_address(text)
    return f"{'A' if address.version == 4 else 'AAAA'} {address}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--server", required=True, metavar="HOST", help="the zone's primary")
    parser.add_argument("--port", type=int, default=53, metavar="N")
    parser.add_argument("--zone", required=True)
    parser.add_argument("--key", required=True, metavar="FILE", help="a TSIG key")
    args = parser.parse_args()
    zone = Zone(args.server, args.port, args.zone.lower().removesuffix("."), args.key)

    request = json.load(sys.stdin)
    event, vm = request["event"], request["vm"]
    if event not in ("after_create", "after_ready", "before_delete"):
        sys.exit(f"this hook is for after_create, after_ready and before_delete, not {event}")
    # One label only, or a fleet could make names below another fleet's.
    label = vm["name"].lower().removesuffix(f".{zone.name}")
    if not re.fullmatch(DNS_LABEL, label):
        if event == "before_delete":
            print(f"{vm['name']!r} has no records to remove")
            return
        sys.exit(f"{vm['name']!r} is not a name directly in {zone.name}. Name the VM without dots")

    name = f"{label}.{zone.name}."
    marker = f'TXT "drover/fleet={vm["fleet"]}"'
    ours = f"yxrrset {name} {marker}"
    clear = [f"delete {name} A", f"delete {name} AAAA"]

    if event == "before_delete":
        # Another's name is no failure, or a VM that was refused its name could not be deleted.
        removed = zone.update(ours, [*clear, f"delete {name} {marker}"])
        print(f"removed {name}" if removed else f"this fleet has no records at {name}")
        return

    records = [address_record(it) for it in vm["ips"]]
    add = [f"add {name} {TTL_SECONDS} {it}" for it in [marker, *records]]
    if not (zone.update(f"nxdomain {name}", add) or zone.update(ours, clear + add)):
        sys.exit(
            f"{name} is in use, and not by fleet {vm['fleet']}. Give the VM another name, or, if "
            f"the name is this VM's, make {marker} its only TXT record"
        )
    print(f"{name} has {', '.join(records) or 'no address yet'}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as failure:
        sys.exit(str(failure))
