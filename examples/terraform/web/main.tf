terraform {
  required_providers {
    drover = { source = "drover.internal/drover/drover" }
  }
}

variable "servers" { default = 3 }
variable "image" { default = "./debian.qcow2" }
variable "allow" {
  type    = set(string)
  default = []
}

resource "drover_fleet" "prod" {
  allow = var.allow
  definition = yamlencode({
    version = 1
    fleet   = "prod"
    networks = {
      lan = { bridge = "vmbr0", subnet = "192.0.2.0/24", range = "192.0.2.50-192.0.2.99" }
    }
    groups = {
      web = { count = var.servers, image = var.image, memory = "1G", networks = ["lan"] }
    }
  })
}

# In place of your DNS provider's record.
resource "terraform_data" "dns" {
  for_each = drover_fleet.prod.vms
  input    = each.value.ips[0]
}

output "addresses" {
  value = { for name, record in terraform_data.dns : name => record.output }
}
