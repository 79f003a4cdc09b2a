# Follows a distribution's "latest" image, but only when `drover image update` says so.
version: 1
fleet: shop

images:
  debian:
    url: https://cloud.debian.org/images/cloud/trixie/latest/debian-13-genericcloud-amd64.qcow2
    checksum: https://cloud.debian.org/images/cloud/trixie/latest/SHA512SUMS

networks:
  dmz: { bridge: vmbr0, subnet: 198.51.100.0/24, gateway: 198.51.100.1, range: 198.51.100.20-198.51.100.40 }

groups:
  web:
    count: 4
    image: debian
    storage: local-lvm
    disk: 10G
    networks: [dmz]
    data_disks: [{ name: uploads, size: 20G, keep: true }]
    ready: { tcp: 22, timeout: 5m }
    rollout: { canary: 1, max_unavailable: 2 }
