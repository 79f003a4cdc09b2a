//! The provider under the real OpenTofu. `DROVER_TEST_TOFU=terraform` runs the same under Terraform.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod erasing;
mod examples;
mod interruptions;
mod refusals;
mod workspace;

use workspace::Workspace;

/// A `drover_fleet` called `lab`, with these groups and this `allow`, both in HCL.
fn lab(groups: &str, allow: &str) -> String {
    format!(
        r#"resource "drover_fleet" "lab" {{
  allow = [{allow}]
  definition = yamlencode({{
    version  = 1
    fleet    = "lab"
    vmids    = "700-749"
    networks = {{ lan = {{ bridge = "vmbr0", subnet = "192.0.2.0/24", range = "192.0.2.50-192.0.2.99" }} }}
    defaults = {{ template = "gold", storage = "local-lvm", networks = ["lan"], ready = "started" }}
    groups   = {{ {groups} }}
  }})
}}
resource "terraform_data" "dns" {{
  for_each = drover_fleet.lab.vms
  input    = each.value.ips[0]
}}
"#
    )
}
