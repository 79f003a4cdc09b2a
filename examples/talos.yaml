# Talos takes a machine config instead of a cloud-config, so the user data is passed on raw.
# The configs here are abridged. Put the same variables into those from `talosctl gen config`,
# and name the files instead: `user_data: ./controlplane.yaml`.
version: 1
fleet: talos
vmids: 900-949

vars:
  machine_token: { env: TALOS_MACHINE_TOKEN }
  cluster_token: { env: TALOS_CLUSTER_TOKEN }

images:
  talos: { file: ./nocloud-amd64.raw.xz }

networks:
  lan:
    bridge: vmbr0
    subnet: 203.0.113.0/24
    gateway: 203.0.113.1
    range: 203.0.113.10-203.0.113.59

defaults:
  image: talos
  storage: local-lvm
  networks: [lan]
  cpu: host
  disk: 40G
  cloud_init: { mode: raw, render: true }

groups:
  control:
    count: 3
    memory: 4G
    spread: node
    cloud_init:
      user_data: |
        version: v1alpha1
        machine:
          type: controlplane
          token: "{{vars.machine_token}}"
          network:
            hostname: "{{name}}"
        cluster:
          clusterName: "{{fleet}}"
          token: "{{vars.cluster_token}}"
          controlPlane:
            endpoint: https://{{groups.control.ips[0]}}:6443
  worker:
    count: 3
    cores: 4
    memory: 8G
    after: [control]
    cloud_init:
      user_data: |
        version: v1alpha1
        machine:
          type: worker
          token: "{{vars.machine_token}}"
          network:
            hostname: "{{name}}"
        cluster:
          token: "{{vars.cluster_token}}"
          controlPlane:
            endpoint: https://{{groups.control.ips[0]}}:6443
