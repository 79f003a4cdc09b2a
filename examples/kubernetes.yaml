# Three control planes on three nodes, then five workers that keep their data through every rebuild.
version: 1
fleet: k8s
vmids: 800-849

networks:
  cluster:
    bridge: vmbr0
    subnet: 203.0.113.0/24
    gateway: 203.0.113.1
    range: 203.0.113.20-203.0.113.60

defaults:
  image: ./node.qcow2
  storage: local-lvm
  networks: [cluster]
  cloud_init: { user: kube, packages: [qemu-guest-agent] }

groups:
  control:
    count: 3
    cores: 2
    memory: 4G
    disk: 20G
    spread: node
    protect: true
  worker:
    count: 5
    cores: 4
    memory: 8G
    disk: 40G
    data_disks: [{ name: volumes, size: 50G, keep: true }]
    after: [control]
    rollout: { canary: 1, max_unavailable: 2 }
