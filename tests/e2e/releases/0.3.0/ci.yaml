version: 1
fleet: ci
vmids: 870-879
networks:
  lan: { bridge: vmbr0, subnet: 192.0.2.0/24, range: 192.0.2.100-192.0.2.109 }
images:
  golden: { from: ./disk.qcow2.xz, bake: { run: [echo baked] } }
defaults: { storage: local-lvm, networks: [lan], memory: 512M }
groups:
  runner:
    count: { min: 1, max: 4 }
    image: golden
    expires: 3650d
    hooks: { before_delete: note }
  cache: { image: golden, protect: true }
