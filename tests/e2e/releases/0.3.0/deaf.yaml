version: 1
fleet: deaf
vmids: 860-869
networks:
  lan: { bridge: vmbr0, subnet: 127.0.20.0/24, range: 127.0.20.20-127.0.20.29 }
groups:
  mute:
    image: ./disk.qcow2.xz
    storage: local-lvm
    networks: [lan]
    memory: 512M
    ready: { http: "http://me:hush-probe-password@{ip}:8081/health?sig=hush-probe-token", timeout: 1s }
