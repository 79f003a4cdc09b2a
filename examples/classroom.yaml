# Thirty desktops from one Windows template. `drover replace classroom` resets them all.
version: 1
fleet: classroom

groups:
  seat:
    count: 30
    name: seat-{n:02}
    vmid: 3001
    template: windows-desktop
    stop_timeout: 20s # their disks are thrown away, so do not wait for Windows
