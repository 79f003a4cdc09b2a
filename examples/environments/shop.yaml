# One definition for every environment. On its own it makes staging:
#
#   drover apply shop.yaml
#   drover apply shop.yaml production.yaml
version: 1
fleet: shop-${env}

params:
  env: staging
  web_count: 1
  vlan: 20 # of the database's network

networks:
  public:
    bridge: vmbr0
    subnet: 192.0.2.0/24
    gateway: 192.0.2.1
    range: 192.0.2.200-192.0.2.219
    subnet6: auto
  backend:
    bridge: vmbr0
    vlan: ${vlan}
    subnet: 198.51.100.0/24
    range: 198.51.100.10-198.51.100.99
    queues: 2

defaults:
  name: ${env}-{group}-{n}
  template: { tags: [debian, stable] }
  clone: full
  storage: local-zfs
  memory: 1G
  ready: started

groups:
  web:
    count: ${web_count}
    networks: [public, backend]
    firewall:
      rules:
        - { allow: in, proto: tcp, port: [80, 443], network: public }

  db:
    networks: [backend]
    data_disks:
      - { name: data, size: 10G, keep: true, options: { iops_wr: 2000 } }
    firewall:
      policy_in: drop
      rules:
        - { allow: in, proto: tcp, port: 5432, from: { group: web } }
