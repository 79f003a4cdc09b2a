//! The attributes of the provider, its resource and its data source.

use serde_json::{Value, json};

use crate::plugin::wire::{Attribute, Block, Capabilities, Schema, SchemaReply};

/// Of `drover_fleet` as Terraform stores it. An attribute can be added without raising it.
pub const STATE_VERSION: i64 = 0;

pub fn all() -> SchemaReply {
    let text = || json!("string");
    let vm = json!({
        "fleet": "string", "group": "string", "name": "string", "index": "number", "cluster": "string",
        "node": "string", "vmid": "number", "ips": ["list", "string"], "phase": "string",
    });
    let vms = || computed("vms", json!(["map", ["object", vm]]), "The VMs, by name");
    let config =
        "An operator's config file. By default DROVER_CONFIG, or ~/.config/drover/config.toml";
    let fleet = [
        required("definition", text(), "The text of a fleet file, as YAML or JSON"),
        optional(
            "allow",
            json!(["set", "string"]),
            "The disruptions agreed to, as in `drover apply --allow`",
        ),
        computed("id", text(), "The fleet's name"),
        computed("actions", json!(["map", "string"]), "In a plan: what drover would do, by VM"),
        computed(
            "erases",
            json!(["map", "string"]),
            "In a plan: every volume and snapshot that the apply may erase",
        ),
        vms(),
    ];
    let found = [
        required("target", text(), "FLEET, FLEET/GROUP or FLEET/VM, with * and ? as wildcards"),
        vms(),
    ];
    SchemaReply {
        provider: Some(schema("Fleets of VMs on Proxmox VE", [optional("config", text(), config)])),
        resources: [("drover_fleet".into(), schema("A whole fleet of VMs", fleet))].into(),
        data_sources: [("drover_vms".into(), schema("VMs that exist", found))].into(),
        capabilities: Some(Capabilities { plan_destroy: true }),
    }
}

fn schema(description: &str, attributes: impl Into<Vec<Attribute>>) -> Schema {
    let block = Block { attributes: attributes.into(), description: description.into() };
    Schema { version: STATE_VERSION, block: Some(block) }
}

fn required(name: &str, kind: Value, description: &str) -> Attribute {
    Attribute { required: true, ..attribute(name, kind, description) }
}

fn optional(name: &str, kind: Value, description: &str) -> Attribute {
    Attribute { optional: true, ..attribute(name, kind, description) }
}

fn computed(name: &str, kind: Value, description: &str) -> Attribute {
    Attribute { computed: true, ..attribute(name, kind, description) }
}

fn attribute(name: &str, kind: Value, description: &str) -> Attribute {
    let (name, description) = (name.into(), description.into());
    Attribute { name, r#type: kind.to_string().into(), description, ..Default::default() }
}
