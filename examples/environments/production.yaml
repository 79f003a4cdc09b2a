# What production has differently from shop.yaml.
params:
  env: prod
  web_count: 3
  vlan: 10

networks:
  public: { range: 192.0.2.20-192.0.2.99 }

groups:
  db:
    memory: 4G
    # The disks are on local ZFS. HA restarts the VM on the node that has their replica.
    replicate: { to: 1, schedule: "*/5" }
    ha: { rules: true, max_restart: 2 }
    protect: true
