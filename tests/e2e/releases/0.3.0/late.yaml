version: 1
fleet: late
vmids: 750-799
groups:
  app: { image: ./disk.qcow2.xz, storage: local-lvm, cores: 3 }
