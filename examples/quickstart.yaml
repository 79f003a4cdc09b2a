# Nine VMs from one image. Runs as it is in the sandbox, with quickstart.qcow2 beside this file.
version: 1
fleet: quickstart
vmids: 700-799

networks:
  lan:
    bridge: vmbr0
    subnet: 192.0.2.0/24
    gateway: 192.0.2.1
    range: 192.0.2.50-192.0.2.99

defaults:
  image: ./quickstart.qcow2
  storage: local-lvm
  networks: [lan]
  cores: 2
  memory: 2G
  disk: 10G
  cloud_init:
    user: ops

groups:
  db:
    count: 2
    memory: 8G
    spread: node # never two on one node
    data_disks:
      - { name: data, size: 50G }
  web:
    count: 4
    after: [db] # start once db is ready
    tags: [frontend]
  worker:
    count: 3
    cores: 4
    memory: 4G
