# Two runners by day. At night: drover apply ci-runners.yaml --count runner=12 --yes
version: 1
fleet: ci

groups:
  runner:
    count: 2
    image: ./runner.qcow2
    storage: local-lvm
    cores: 4
    memory: 8G
    disk: 30G
    tags: [ci]
    rollout: all
