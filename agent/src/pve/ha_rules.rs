//! The rules of Proxmox's HA, and the next command that brings drover's own in line for one VM.
//!
//! VE 9 has affinity rules. VE 8 has only groups, which tie a VM to nodes and cannot keep VMs apart.
//! A rule or group is drover's if its id begins with this coordinator's prefix; no other is touched.

use std::collections::{BTreeMap, BTreeSet};

use drover_proto::{Vmid, pb, tuning};
use sha2::{Digest, Sha256};

use super::Call;

const NODE_AFFINITY: &str = "node-affinity";
const RESOURCE_AFFINITY: &str = "resource-affinity";

/// One entry of a file under /etc/pve/ha.
#[derive(Clone, Debug, Default)]
pub struct Section {
    pub kind: String,
    values: BTreeMap<String, String>,
}

impl Section {
    /// Empty when absent.
    pub fn get(&self, key: &str) -> &str {
        self.values.get(key).map_or("", String::as_str)
    }

    fn list(&self, key: &str) -> BTreeSet<&str> {
        self.get(key).split(',').filter(|item| !item.is_empty()).collect()
    }

    /// A resource that HA is told to ignore is started, stopped and migrated like any other VM.
    pub fn is_managed(&self) -> bool {
        self.get("state") != "ignored"
    }
}

/// By id.
pub fn sections(text: &str) -> BTreeMap<String, Section> {
    // A flag that is set may be written without a value.
    let or_set =
        |(key, value): (String, String)| (key, if value.is_empty() { "1".into() } else { value });
    let section = |(header, settings): (&str, Vec<_>)| {
        let (kind, id) = header.split_once(':').unwrap_or_default();
        let values = settings.into_iter().map(or_set).collect();
        (id.trim().to_owned(), Section { kind: kind.to_owned(), values })
    };
    super::section_config::parse(text).into_iter().map(section).collect()
}

#[derive(Clone, Debug, Default)]
pub struct HaConfig {
    pub resources: BTreeMap<Vmid, Section>,
    pub rules: BTreeMap<String, Section>,
    pub groups: BTreeMap<String, Section>,
}

impl HaConfig {
    /// Each of these options that a resource lacks: its name, the value it has, and the one it should.
    pub fn unmet<'a>(&'a self, vmid: Vmid, options: &'a str) -> impl Iterator<Item = [&'a str; 3]> {
        let resource = self.resources.get(&vmid);
        tuning::read(tuning::HA, options).filter_map(move |(option, wanted)| {
            let held = resource?.values.get(option.name).map(String::as_str);
            (!option.is_met(held, wanted)).then(|| [option.name, held.unwrap_or_default(), wanted])
        })
    }
}

/// The rules that one VM should be in.
#[derive(Clone, Debug)]
pub struct WantedRules {
    vmid: Vmid,
    prefix: String,
    rules: Vec<pb::HaRule>,
    uses_groups: bool,
}

/// A command, and what it does in words.
pub type RuleChange = (Call, String);

impl WantedRules {
    /// `ca` is the fingerprint in this coordinator's markers.
    pub fn new(vmid: Vmid, ca: &str, pve_version: &str, rules: Vec<pb::HaRule>) -> Self {
        let prefix = format!("drover-{}-", ca.chars().take(8).collect::<String>());
        Self { vmid, prefix, rules, uses_groups: pve_version.starts_with("8.") }
    }

    /// `None` when all is as it should be. The error names a group of someone else's that is in the way.
    pub fn next_change(&self, held: &HaConfig) -> Result<Option<RuleChange>, String> {
        if self.uses_groups {
            self.next_group_change(held)
        } else {
            Ok(self.next_rule_change(held))
        }
    }

    fn next_rule_change(&self, held: &HaConfig) -> Option<RuleChange> {
        let own = format!("vm:{}", self.vmid);
        let id_of = |rule: &pb::HaRule| format!("{}{}", self.prefix, rule.name);
        // Proxmox takes only HA resources, and no rule that keeps fewer than two apart.
        let members = |rule: &pb::HaRule| -> BTreeSet<String> {
            let is_resource = |vmid: &&u32| {
                Vmid::try_from(**vmid).is_ok_and(|it| held.resources.contains_key(&it))
            };
            rule.vmids.iter().filter(is_resource).map(|vmid| format!("vm:{vmid}")).collect()
        };
        let wanted = self.rules.iter().map(|rule| (id_of(rule), (rule, members(rule))));
        let mut wanted: BTreeMap<_, _> = wanted.collect();
        wanted.retain(|_, (rule, members)| {
            members.contains(&own) && (members.len() > 1 || !rule.nodes.is_empty())
        });

        // Leaving comes first, as an old rule could make Proxmox refuse a new one.
        let ours = held.rules.iter().filter(|(id, _)| id.starts_with(&self.prefix));
        for (id, rule) in ours.filter(|(id, _)| !wanted.contains_key(*id)) {
            let mut others = rule.list("resources");
            if others.remove(own.as_str()) {
                return Some(match others.len() {
                    0 | 1 => (
                        Call::ha_manager(&["rules", "remove", id]),
                        format!("removing HA rule {id}"),
                    ),
                    _ => {
                        let call = Call::ha_manager(&["rules", "set", &rule.kind, id]);
                        (
                            call.option("resources", Vec::from_iter(others).join(",")),
                            format!("leaving HA rule {id}"),
                        )
                    }
                });
            }
        }
        wanted.into_iter().find_map(|(id, (rule, members))| {
            let (kind, key, value) = match rule.nodes.is_empty() {
                true => (RESOURCE_AFFINITY, "affinity", "negative"),
                false => (NODE_AFFINITY, "strict", "1"),
            };
            let existing = held.rules.get(&id);
            let is_disabled = existing.is_some_and(|it| it.get("disable") == "1");
            let is_right = |it: &Section| {
                it.list("resources").into_iter().eq(&members)
                    && it.list("nodes") == node_set(rule)
                    && it.get(key) == value
            };
            if existing.is_some_and(is_right) && !is_disabled {
                return None;
            }
            let call = Call::ha_manager(&[
                "rules",
                if existing.is_some() { "set" } else { "add" },
                kind,
                &id,
            ])
            .option("resources", Vec::from_iter(members).join(","))
            .maybe("nodes", Some(rule.nodes.join(",")).as_deref().filter(|it| !it.is_empty()))
            .option(key, value)
            .option("comment", &rule.comment)
            .maybe("delete", is_disabled.then_some("disable"));
            Some((call, format!("writing HA rule {id}")))
        })
    }

    /// VMs with the same nodes share a group.
    fn next_group_change(&self, held: &HaConfig) -> Result<Option<RuleChange>, String> {
        let resource = held.resources.get(&self.vmid);
        let (own, current) =
            (format!("vm:{}", self.vmid), resource.map_or("", |it| it.get("group")));
        let rule =
            self.rules.iter().find(|rule| !rule.nodes.is_empty()).filter(|_| resource.is_some());
        let Some(rule) = rule else {
            let leave = Call::ha_manager(&["set", &own]).option("delete", "group");
            return Ok(current
                .starts_with(&self.prefix)
                .then(|| (leave, format!("leaving HA group {current}"))));
        };
        if !current.is_empty() && !current.starts_with(&self.prefix) {
            return Err(current.to_owned());
        }
        let nodes = Vec::from_iter(node_set(rule)).join(",");
        let id = format!("{}{}", self.prefix, hex::encode(&Sha256::digest(&nodes)[..4]));
        let verb = match held.groups.get(&id) {
            None => "groupadd",
            Some(it) if it.list("nodes") != node_set(rule) || it.get("restricted") != "1" => {
                "groupset"
            }
            Some(_) if current == id => return Ok(None),
            Some(_) => {
                let join = Call::ha_manager(&["set", &own]).option("group", &id);
                return Ok(Some((join, format!("joining HA group {id}"))));
            }
        };
        let call = Call::ha_manager(&[verb, &id]).option("nodes", nodes).option("restricted", 1);
        Ok(Some((call.option("comment", "Made by drover"), format!("writing HA group {id}"))))
    }

    /// Removes one of drover's groups that no resource is in.
    pub fn unused_group(&self, held: &HaConfig) -> Option<RuleChange> {
        let is_used = |id: &str| held.resources.values().any(|it| it.get("group") == id);
        let mut ours =
            held.groups.keys().filter(|id| self.uses_groups && id.starts_with(&self.prefix));
        let id = ours.find(|id| !is_used(id))?;
        Some((Call::ha_manager(&["groupremove", id]), format!("removing HA group {id}")))
    }
}

fn node_set(rule: &pb::HaRule) -> BTreeSet<&str> {
    rule.nodes.iter().map(String::as_str).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn next(
        version: &str,
        resources: &str,
        file: &str,
        wanted: &[(&str, &[&str], &[u32])],
    ) -> String {
        let resources =
            sections(resources).into_iter().map(|(id, it)| (id.parse().unwrap(), it)).collect();
        let held = HaConfig { resources, rules: sections(file), groups: sections(file) };
        let rule = |(name, nodes, vmids): &(&str, &[&str], &[u32])| pb::HaRule {
            name: (*name).into(),
            comment: "c".into(),
            nodes: nodes.iter().map(ToString::to_string).collect(),
            vmids: vmids.to_vec(),
        };
        let wanted = WantedRules::new(
            100.try_into().unwrap(),
            "abcdef0123",
            version,
            wanted.iter().map(rule).collect(),
        );
        match wanted.next_change(&held) {
            Ok(change) => change.map(|(call, _)| call.args.join(" ")).unwrap_or_default(),
            Err(group) => format!("in the way: {group}"),
        }
    }

    #[test]
    fn a_rule_names_only_resources_and_waits_for_a_second() {
        let spread: &[(&str, &[&str], &[u32])] = &[("s", &[], &[100, 101, 102])];
        assert_eq!(next("9.2", "vm: 100\n", "", spread), "");
        assert_eq!(
            next("9.2", "vm: 100\n\nvm: 102\n", "", spread),
            "rules add resource-affinity drover-abcdef01-s --resources vm:100,vm:102 --affinity negative --comment c"
        );
        let written = "resource-affinity: drover-abcdef01-s\n\taffinity negative\n\tresources vm:100,vm:102\n";
        assert_eq!(next("9.2", "vm: 100\n\nvm: 102\n", written, spread), "");
        assert!(
            next("9.2", "vm: 100\nvm: 102\n", &format!("{written}\tdisable 1\n"), spread)
                .ends_with("--delete disable")
        );
    }

    #[test]
    fn a_vm_leaves_only_drovers_rules() {
        let rule =
            |id: &str, members: &str| format!("resource-affinity: {id}\n\tresources {members}\n");
        let leave = |file: String| next("9.2", "vm: 100\n", &file, &[]);
        assert_eq!(leave(rule("mine", "vm:100,vm:101")), "");
        assert_eq!(leave(rule("drover-00000000-s", "vm:100,vm:101")), "");
        assert_eq!(leave(rule("drover-abcdef01-s", "vm:1000,vm:101")), "");
        assert_eq!(
            leave(rule("drover-abcdef01-s", "vm:100,vm:101")),
            "rules remove drover-abcdef01-s"
        );
        assert_eq!(
            leave(rule("drover-abcdef01-s", "vm:100,vm:101,vm:102")),
            "rules set resource-affinity drover-abcdef01-s --resources vm:101,vm:102"
        );
    }

    #[test]
    fn on_ve_8_a_vm_is_not_taken_out_of_someone_elses_group() {
        let nodes: &[(&str, &[&str], &[u32])] = &[("vm100", &["b", "a"], &[100])];
        assert!(next("8.4", "vm: 100\n", "", nodes).contains("--nodes a,b --restricted 1"));
        assert_eq!(next("8.4", "vm: 100\n\tgroup mine\n", "", nodes), "in the way: mine");
        assert_eq!(next("8.4", "vm: 100\n\tgroup mine\n", "", &[]), "");
    }
}
