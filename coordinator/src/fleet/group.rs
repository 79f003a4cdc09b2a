//! From a group's layers to its VMs.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use drover_proto::{ClusterName, GroupName, VmName, Vmid};

use super::cloud_init::Scope;
use super::layer::{GroupLayer, Override, SpecLayer};
use super::networks::is_host_of;
use super::reader::{Reader, Setting};
use super::text::{quoted, suggest};
use super::values::is_digits;
use super::{At, Group, Spread, Vm, VmSpec, vm_spec};

/// A group as written, with its number of VMs settled.
pub struct Draft {
    pub name: At<GroupName>,
    pub layer: GroupLayer,
    pub count: At<u32>,
    /// What the file says. `--count` may be lower, and that orphans no override.
    pub written_count: u32,
    pub count_is_guessed: bool,
}

/// What all groups share.
pub struct Shared<'a> {
    pub fleet: &'a str,
    pub fleet_is_guessed: bool,
    pub cluster: Option<&'a At<ClusterName>>,
    pub defaults: &'a GroupLayer,
    pub scope: &'a Scope,
}

impl Draft {
    fn pattern(&self, shared: &Shared<'_>) -> Option<At<String>> {
        match self.layer.name.over(&shared.defaults.name) {
            Setting::Is(pattern) => Some(pattern),
            Setting::Bad => None,
            Setting::Unset | Setting::Cleared => Some(self.name.with("{group}-{n}".to_owned())),
        }
    }

    /// The names that overrides may use; `None` when an error hides them.
    pub fn names(&self, shared: &Shared<'_>) -> Option<BTreeSet<String>> {
        let pattern = self.pattern(shared)?;
        if self.count_is_guessed || shared.fleet_is_guessed && pattern.contains("{fleet}") {
            return None;
        }
        let indexes = 0..self.written_count.max(*self.count);
        indexes.map(|index| expand(&pattern, shared.fleet, &self.name, index).ok()).collect()
    }

    pub fn build(&self, r: &mut Reader<'_>, shared: &Shared<'_>) -> Option<Group> {
        let (own, defaults, place) = (&self.layer, shared.defaults, &self.name.place);
        r.spend(place, 0)?;
        let layer = own.spec.over(&defaults.spec);
        let cloud_init = vm_spec::cloud_init(r, &layer, shared.scope);
        let spec = vm_spec::build(r, &layer, cloud_init, place);
        let names = self.vm_names(r, shared);
        if let Some((overrides, known)) =
            own.overrides.get().and_then(|it| Some((it, self.names(shared)?)))
        {
            check_overrides(r, overrides, &known);
        }
        let (spec, names) = (spec?, names?);
        let first_vmid = self.first_vmid(r, defaults);

        let (mut vms, mut unnumbered) = (Vec::new(), None);
        for (name, index) in names.into_iter().zip(0..) {
            let vmid =
                first_vmid.as_ref().and_then(|first| Some(first.with(first.checked_add(index)?)));
            let special = self.override_of(&name, defaults);
            let vmid_is_written = |vmid: &Setting<_>| vmid.is_bad() || vmid.get().is_some();
            let numbered = match special.as_ref().filter(|it| !it.vmid.is_unset()) {
                Some(special) => vmid_is_written(&special.vmid),
                None => vmid_is_written(&own.vmid.over(&defaults.vmid)) || own.overrides.is_bad(),
            };
            let mut vm = Vm {
                name,
                index,
                vmid,
                node: None,
                ips: Vec::new(),
                mac: None,
                spec: spec.clone(),
            };
            if let Some(special) = special {
                self.apply(r, shared, &layer, &special, &mut vm)?;
            }
            if vm.spec.adopted && !numbered {
                unnumbered.get_or_insert_with(|| vm.name.value.clone());
            }
            let rendered = vm.spec.cloud_init.as_ref().filter(|init| init.render);
            if let Some(data) = rendered.and_then(|init| init.user_data.as_ref()) {
                r.spend(&data.place, data.expose().len())?;
            }
            vms.push(vm);
        }
        if let Some(name) = unnumbered {
            let message =
                format!("{} is `adopted`, but nothing says which VM {name} is", place.path);
            r.error(place, message, "set `vmid`, on the group or for each VM under `overrides`");
        }
        let (apart_from, after) = (
            self.others(&own.apart_from, &defaults.apart_from),
            self.others(&own.after, &defaults.after),
        );
        r.spend(place, (apart_from.len() + after.len()) * 200)?;
        Some(Group {
            name: self.name.clone(),
            cluster: own
                .cluster
                .over(&defaults.cluster)
                .into_option()
                .or_else(|| shared.cluster.cloned()),
            count: self.count.clone(),
            spread: own
                .spread
                .over(&defaults.spread)
                .into_option()
                .unwrap_or_else(|| self.name.with(Spread::Even)),
            apart_from,
            after,
            spec,
            vms,
            flawed: false,
        })
    }

    /// A list of groups from `defaults` means the others among them.
    fn others(
        &self,
        own: &Setting<Vec<At<GroupName>>>,
        default: &Setting<Vec<At<GroupName>>>,
    ) -> Vec<At<GroupName>> {
        let mut names = own.over(default).into_option().unwrap_or_default();
        let mut seen = BTreeSet::new();
        names.retain(|name| {
            seen.insert(name.value.clone()) && !(own.is_unset() && *name == self.name)
        });
        names
    }

    fn vm_name(
        &self,
        r: &mut Reader<'_>,
        fleet: &str,
        pattern: &At<String>,
        index: u32,
    ) -> Option<At<VmName>> {
        let path = &pattern.place.path;
        let (message, hint) = match expand(pattern, fleet, &self.name, index).map(VmName::try_from)
        {
            Ok(Ok(name)) => return Some(pattern.with(name)),
            Ok(Err(bad)) => {
                let unwritten = pattern.place == self.name.place;
                let remedy = if unwritten { "; rename the group, or give it a `name`" } else { "" };
                // Said of the pattern alone when that is to blame, so that `defaults` is blamed once.
                let neutral =
                    expand(pattern, "a", "a", index).is_ok_and(|it| it.parse::<VmName>().is_ok());
                let message = match neutral {
                    true => {
                        format!("{path} gives {}, which is not a valid VM name", quoted(&bad.value))
                    }
                    false => format!("{path} is {}, which gives no valid VM name", quoted(pattern)),
                };
                (message, format!("{}{remedy}", bad.rule))
            }
            Err(unknown) => (
                format!("{path} has an unknown placeholder {}", quoted(&unknown)),
                "use {fleet}, {group}, {n} from 1, {index} from 0, or a padded one such as {n:02}"
                    .into(),
            ),
        };
        r.error(&pattern.place, message, hint);
        None
    }

    fn vm_names(&self, r: &mut Reader<'_>, shared: &Shared<'_>) -> Option<Vec<At<VmName>>> {
        let pattern = self.pattern(shared)?;
        let first = self.vm_name(r, shared.fleet, &pattern, 0)?;
        if *self.count > 1 && first == self.vm_name(r, shared.fleet, &pattern, 1)? {
            let (path, text) = (&pattern.place.path, quoted(&pattern));
            let message =
                format!("{path} is {text}, which gives every VM of a group the same name");
            r.error(&pattern.place, message, "add {n} or {index} to it");
            return None;
        }
        (0..*self.count).map(|index| self.vm_name(r, shared.fleet, &pattern, index)).collect()
    }

    fn first_vmid(&self, r: &mut Reader<'_>, defaults: &GroupLayer) -> Option<At<Vmid>> {
        let first = self.layer.vmid.over(&defaults.vmid).into_option()?;
        if first.checked_add(self.count.saturating_sub(1)).is_none() {
            let (path, vmid, count) = (&first.place.path, first.value, *self.count);
            let message =
                format!("{path} is {vmid}, so {count} VMs would run past VMID {}", Vmid::MAX);
            r.error(&first.place, message, "begin lower");
            return None;
        }
        Some(first)
    }

    fn override_of(&self, name: &VmName, defaults: &GroupLayer) -> Option<Override> {
        if matches!(self.layer.overrides, Setting::Cleared) {
            return None;
        }
        let [own, default] = [&self.layer, defaults]
            .map(|layer| layer.overrides.get().and_then(|all| all.get(name.as_str())));
        match (own, default) {
            (Some(own), Some(default)) => Some(own.over(default)),
            _ => own.or(default).cloned(),
        }
    }

    fn apply(
        &self,
        r: &mut Reader<'_>,
        shared: &Shared<'_>,
        group: &SpecLayer,
        special: &Override,
        vm: &mut Vm,
    ) -> Option<()> {
        let mut networks_known = !group.networks.is_bad();
        if let Some(own) = &special.spec {
            r.spend(&special.place, 0)?;
            let mut layer = own.over(group);
            if layer.source.is_bad() {
                layer.source = group.source.clone();
            }
            networks_known = !layer.networks.is_bad();
            let cloud_init = match own.cloud_init.is_unset() {
                true => vm.spec.cloud_init.clone(),
                false => vm_spec::cloud_init(r, &layer, shared.scope),
            };
            vm.spec = vm_spec::build(r, &layer, cloud_init, &special.place)?;
        }
        if let Some(pattern) = special.name.get() {
            vm.name = self.vm_name(r, shared.fleet, pattern, vm.index)?;
        }
        if !special.vmid.is_unset() {
            vm.vmid = special.vmid.cloned();
        }
        vm.node = special.node.cloned();
        vm.mac = special.mac.cloned();
        if let Some(mac) = vm.mac.take_if(|_| vm.spec.networks.as_ref().is_some_and(Vec::is_empty))
        {
            let message = format!("{} is set, but the VM has no NIC", mac.place.path);
            r.error(&mac.place, message, "give it `networks`");
        }
        if let Some(ips) = special.ips.get().filter(|_| networks_known) {
            vm.ips = addresses(r, &vm.spec, ips);
        }
        Some(())
    }
}

pub fn check_overrides(
    r: &mut Reader<'_>,
    overrides: &BTreeMap<String, Override>,
    known: &BTreeSet<String>,
) {
    for (name, special) in overrides.iter().filter(|(name, _)| !known.contains(*name)) {
        if r.errors.is_full() {
            break;
        }
        let hint = match known.is_empty() {
            true => "there are no VMs here; remove it, or raise `count`".into(),
            false => suggest(name, "VMs here", known.iter().map(String::as_str)),
        };
        r.error(&special.place, format!("{} names no VM", special.place.path), hint);
    }
}

/// Those of `ips` that each have a subnet of one of the VM's NICs to themselves.
fn addresses(r: &mut Reader<'_>, spec: &VmSpec, ips: &[At<IpAddr>]) -> Vec<At<IpAddr>> {
    let pools: Vec<_> = spec.networks.iter().flatten().flat_map(|network| &network.pools).collect();
    let mut free = pools.clone();
    let mut usable = Vec::new();
    for ip in ips {
        let found =
            free.iter().position(|pool| pool.subnet.contains(&ip.value)).map(|at| free.remove(at));
        let (why, hint) = match found {
            Some(pool) if pool.gateway == Some(ip.value) => {
                ("is the gateway", "pick another".into())
            }
            Some(pool) if !is_host_of(&pool.subnet, ip.value) => {
                ("is the subnet's own or its broadcast address", "pick another".into())
            }
            Some(_) => {
                usable.push(ip.clone());
                continue;
            }
            None if pools.iter().any(|pool| pool.subnet.contains(&ip.value)) => (
                "is a second address in one subnet",
                "a NIC takes one IPv4 and one IPv6 address".into(),
            ),
            None => {
                let subnets: Vec<_> = pools.iter().map(|pool| pool.subnet.to_string()).collect();
                let hint = match subnets.is_empty() {
                    true => "give the VM a network that has a `subnet`".into(),
                    false => format!("they have {}", subnets.join(", ")),
                };
                ("is in no subnet of the VM's networks", hint)
            }
        };
        r.error(&ip.place, format!("{} is `{}`, which {why}", ip.place.path, ip.value), hint);
    }
    usable
}

/// Fills in a name pattern. The error is the placeholder that is unknown.
fn expand(pattern: &str, fleet: &str, group: &str, index: u32) -> Result<String, String> {
    let mut name = String::new();
    let mut rest = pattern;
    while let Some((before, after)) = rest.split_once('{') {
        let (inside, after) = after.split_once('}').ok_or_else(|| format!("{{{after}"))?;
        let (key, padding) = inside.split_once(':').unwrap_or((inside, "00"));
        let width = padding.strip_prefix('0').filter(|width| width.len() == 1 && is_digits(width));
        name += before;
        name += &match (inside, key, width.and_then(|width| width.parse::<usize>().ok())) {
            ("fleet", ..) => fleet.to_owned(),
            ("group", ..) => group.to_owned(),
            (_, "n", Some(width)) => format!("{:0width$}", index + 1),
            (_, "index", Some(width)) => format!("{index:0width$}"),
            _ => return Err(format!("{{{inside}}}")),
        };
        rest = after;
    }
    Ok(name + rest)
}
