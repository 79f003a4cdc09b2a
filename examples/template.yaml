# Clones of a template you already have. Whatever is not named here stays as the template has it.
version: 1
fleet: training

groups:
  seat:
    count: 12
    name: seat-{n:02}
    vmid: 2001 # seat-01 is 2001, seat-02 is 2002, and so on
    template: desktop-template # its name or VMID
    memory: 8G
    tags: [training]
    overrides:
      seat-01:
        memory: 16G
        description: The trainer's machine
