# Two runners by day. At night: drover scale ci/runner 12 --yes
version: 1
fleet: ci

groups:
  runner:
    count: { min: 2, max: 12 }
    image: ./runner.qcow2
    storage: local-lvm
    cores: 4
    memory: 8G
    disk: 30G
    tags: [ci]
    rollout: all
