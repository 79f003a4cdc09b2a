version: 1
fleet: many
vmids: 800-849
groups:
  spare: { count: 16, image: ./disk.qcow2.xz, storage: local-lvm, disk: 8M, memory: 64M, start: false }
