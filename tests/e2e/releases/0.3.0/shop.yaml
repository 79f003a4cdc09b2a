version: 1
fleet: shop
vmids: 700-749
networks:
  lan: { bridge: vmbr0, subnet: 192.0.2.0/24, gateway: 192.0.2.1, range: 192.0.2.50-192.0.2.99 }
defaults: { image: ./disk.qcow2.xz, storage: local-lvm, networks: [lan], memory: 512M }
groups:
  web:
    count: 2
    tags: [front]
    cloud_init:
      user: ops
      password: throw-away
      render: true
      user_data: "#cloud-config\nruncmd: [echo {{name}}]\n"
  db:
    data_disks: [{ name: data, size: 1G, keep: true }]
