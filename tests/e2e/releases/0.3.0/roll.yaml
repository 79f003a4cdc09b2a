version: 1
fleet: roll
vmids: 850-859
networks:
  lan: { bridge: vmbr0, subnet: 127.0.20.0/24, range: 127.0.20.10-127.0.20.19 }
groups:
  node:
    count: 2
    image: http://me:hush-image-password@127.0.20.1:8020/build-2.qcow2?sig=hush-image-token
    storage: local-lvm
    networks: [lan]
    memory: 512M
    data_disks: [{ name: data, size: 1G, keep: true }, { name: cache, size: 2G }]
    ready: { http: "http://me:hush-probe-password@{ip}:8080/health?sig=hush-probe-token" }
