#!/usr/bin/env python3
"""A drover hook that drains, uncordons and deletes the Kubernetes node named like the VM.

  before_stop    drains the node, and uncordons it if the drain fails
  after_ready    waits until the node is registered and Ready, then uncordons it
  before_delete  deletes the node object

Any fleet can give a VM any name, so the node must have the label drover/fleet=FLEET. Set it with
kubelet's --node-labels. In coordinator.toml:

  [hooks.k8s]
  command = ["/etc/drover/hooks/kubernetes_node.py", "--kubeconfig", "/etc/drover/kubeconfig"]
  timeout = "10m"
  fleets = ["k8s"]

The user drover must be able to read the kubeconfig, which needs these rights:

  nodes: get, patch, delete      pods: get, list      pods/eviction: create
  daemonsets.apps: get           leases.coordination.k8s.io in kube-node-lease: get
"""

import argparse
import json
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Any

LABEL = "drover/fleet"
POLL_SECONDS = 2


class KubectlFailed(Exception):
    pass


@dataclass
class Node:
    kubeconfig: str
    name: str
    fleet: str

    def kubectl(self, *args: str, capture: bool = False) -> str:
        # The default cache folder would be among the coordinator's state. /dev/null keeps none.
        options = [f"--kubeconfig={self.kubeconfig}", "--cache-dir=/dev/null"]
        command = ["kubectl", *options, "--request-timeout=15s", *args]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=capture, text=True)
        if done.returncode != 0:
            reason = done.stderr.strip().rpartition("\n")[2] if capture else "see above"
            raise KubectlFailed(f"kubectl {args[0]} failed: {reason}")
        return done.stdout or ""

    def get(self, *args: str) -> Any:
        """Returns the object of the node's name, or None if there is none."""
        text = self.kubectl("get", *args, self.name, "--ignore-not-found", "-ojson", capture=True)
        return json.loads(text) if text.strip() else None

    def readiness(self) -> str | None:
        """Returns "True", "False" or "Unknown", or None for no node. Refuses another's node."""
        node = self.get("node")
        if node is None:
            return None
        owner = node["metadata"].get("labels", {}).get(LABEL)
        if owner is None:
            sys.exit(
                f"node {self.name} has no label {LABEL}. If it is this VM, run `kubectl label node "
                f"{self.name} {LABEL}={self.fleet}` and add the label to kubelet's --node-labels"
            )
        if owner != self.fleet:
            sys.exit(
                f"node {self.name} belongs to another fleet than {self.fleet}, by its label "
                f"{LABEL}. Give the VM another name, or correct the label if the node is this VM"
            )
        conditions = node["status"].get("conditions", [])
        return next((it["status"] for it in conditions if it["type"] == "Ready"), "Unknown")

    def heartbeat(self) -> str | None:
        lease = self.get("--namespace=kube-node-lease", "lease")
        return lease["spec"].get("renewTime") if lease else None


def drain(node: Node, readiness: str, timeout_seconds: int, extra: list[str]) -> None:
    options = ["--ignore-daemonsets", "--delete-emptydir-data", f"--timeout={timeout_seconds}s"]
    if readiness == "Unknown":
        # A dead kubelet never confirms that a pod has ended, so wait for the grace period only.
        options.append("--skip-wait-for-delete-timeout=1")
    try:
        node.kubectl("drain", node.name, *options, *extra)
    except KubectlFailed:
        # SIGTERM ends the script before this line: after a cancel, drover runs after_ready.
        node.kubectl("uncordon", node.name)
        raise


def uncordon_when_ready(node: Node, timeout_seconds: int) -> None:
    # After a quick reboot, Ready may date from before it. A kubelet renews its lease and checks its
    # status every 10 s, so the status is current once the lease has changed twice.
    deadline = time.monotonic() + timeout_seconds
    heartbeats: set[str] = set()
    shown = None
    while True:
        try:
            if len(heartbeats) < 3 and (heartbeat := node.heartbeat()):
                heartbeats.add(heartbeat)
            readiness = node.readiness()
            if readiness is None:
                waiting = "it has not registered"
            elif readiness != "True":
                waiting = "it is not Ready"
            elif len(heartbeats) < 3:
                waiting = "its kubelet has yet to show that it is running"
            else:
                node.kubectl("uncordon", node.name)
                return
        except KubectlFailed as error:
            # The API server may be on the VM that has just started.
            waiting = str(error)
        if time.monotonic() >= deadline:
            sys.exit(f"gave up on node {node.name} after {timeout_seconds} s: {waiting}")
        if waiting != shown:
            print(f"waiting for node {node.name}: {waiting}", flush=True)
            shown = waiting
        time.sleep(POLL_SECONDS)


def duration(text: str) -> int:
    match = re.fullmatch(r"([1-9][0-9]*)([smh])", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration such as 90s, 9m or 1h")
    return int(match[1]) * {"s": 1, "m": 60, "h": 3600}[match[2]]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kubeconfig", required=True, metavar="FILE")
    parser.add_argument(
        "--timeout", type=duration, default="9m",
        help="default 9m; keep it a minute under the hook's, or a stuck drain stays cordoned",
    )
    parser.add_argument("drain_option", nargs="*", help="for kubectl drain, as in: -- --force")
    args = parser.parse_args()

    request = json.load(sys.stdin)
    event, vm = request["event"], request["vm"]
    if event not in ("before_stop", "after_ready", "before_delete"):
        sys.exit(f"this hook is for before_stop, after_ready and before_delete, not {event}")
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.-]*", vm["name"]):
        sys.exit(f"{vm['name']!r} cannot be the name of a node")
    # A kubelet registers under its host name in lower case.
    node = Node(args.kubeconfig, vm["name"].lower(), vm["fleet"])

    if event == "after_ready":
        uncordon_when_ready(node, args.timeout)
    elif (readiness := node.readiness()) is None:
        print(f"there is no node {node.name}")
    elif event == "before_stop":
        drain(node, readiness, args.timeout, args.drain_option)
    else:
        node.kubectl("delete", "node", node.name, "--ignore-not-found", "--wait=false")


if __name__ == "__main__":
    try:
        main()
    except (KubectlFailed, OSError) as failure:
        sys.exit(str(failure))
