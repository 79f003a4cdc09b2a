# Two full clones of a Windows template. Each keeps the template's firmware, TPM, disk bus and CPU type.
terraform {
  required_providers {
    drover = { source = "drover.internal/drover/drover" }
  }
}

resource "drover_fleet" "classroom" {
  definition = yamlencode({
    version = 1
    fleet   = "classroom"
    groups = {
      windows = {
        count    = 2
        name     = "WindowsTofu-{index}"
        vmid     = 700
        template = "WS-template"
        clone    = "full"
        cores    = 4
        memory   = "8G"
      }
    }
  })
}

output "vmids" {
  value = { for name, vm in drover_fleet.classroom.vms : name => vm.vmid }
}
