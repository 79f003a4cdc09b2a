# A stock Debian image, verified against its publisher's checksum list, with your key and some packages.
# Change the network, the storage and the key's path to yours.
version: 1
fleet: shop
vmids: 800-849

images:
  debian:
    url: https://cloud.debian.org/images/cloud/bookworm/latest/debian-12-genericcloud-amd64.qcow2
    checksum: https://cloud.debian.org/images/cloud/bookworm/latest/SHA512SUMS

networks:
  lan:
    bridge: vmbr0
    subnet: 198.51.100.0/24
    gateway: 198.51.100.1
    range: 198.51.100.50-198.51.100.99
    dns: [198.51.100.1]

defaults:
  image: debian
  storage: local-lvm
  networks: [lan]
  disk: 20G
  onboot: true
  ready: { cloud-init: true, timeout: 15m } # asked through the guest agent
  cloud_init:
    user: ops
    ssh_keys: [~/.ssh/id_ed25519.pub]
    packages: [qemu-guest-agent]

groups:
  web:
    count: 3
    name: "{fleet}-web-{n:02}"
    memory: 2G
    cloud_init:
      packages: [qemu-guest-agent, nginx] # a list replaces the one in defaults
      render: true
      user_data: |
        #cloud-config
        write_files:
          - path: /var/www/html/index.html
            content: "Served by {{name}} at {{ip}}"
  db:
    name: "{fleet}-db"
    memory: 8G
    protect: true
    data_disks:
      - { name: pgdata, size: 100G, keep: true }
    overrides:
      shop-db: { ip: 198.51.100.10 }
