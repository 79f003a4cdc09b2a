//! From a group's layers to its VMs.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use drover_proto::{ClusterName, GroupName, VmName, Vmid};

use super::layers::{GroupLayer, GroupList, Override, SpecLayer};
use super::networks::is_host_of;
use super::vm_spec;
use crate::fleet::cloud_init::Scope;
use crate::fleet::read::values::is_digits;
use crate::fleet::read::{Layered, Reader};
use crate::fleet::text::{quoted, suggest};
use crate::fleet::{Bounds, Group, Spanned, Spread, Vm, VmSpec};

/// A group as written, with its number of VMs settled.
pub struct GroupDraft {
    pub name: Spanned<GroupName>,
    pub layer: GroupLayer,
    /// With `bounds`, every VM that the group may have.
    pub count: Spanned<u32>,
    pub bounds: Option<Bounds>,
    /// What the file says. `--count` may be lower, and that orphans no override.
    pub written_count: u32,
    pub count_is_guessed: bool,
}

/// What the top level of the file gives every group.
pub struct FleetContext<'a> {
    pub fleet: &'a str,
    pub fleet_is_guessed: bool,
    pub cluster: Option<&'a Spanned<ClusterName>>,
    pub defaults: &'a GroupLayer,
    pub scope: &'a Scope,
}

impl GroupDraft {
    fn pattern(&self, context: &FleetContext) -> Option<Spanned<String>> {
        match self.layer.name.over(&context.defaults.name) {
            Layered::Set(pattern) => Some(pattern),
            Layered::Invalid => None,
            Layered::Unset | Layered::Cleared => Some(self.name.with("{group}-{n}".to_owned())),
        }
    }

    /// The names that overrides may use; `None` when an error hides them.
    pub fn names(&self, context: &FleetContext) -> Option<BTreeSet<String>> {
        let pattern = self.pattern(context)?;
        if self.count_is_guessed || context.fleet_is_guessed && pattern.contains("{fleet}") {
            return None;
        }
        let indexes = 0..self.written_count.max(*self.count);
        indexes.map(|index| expand(&pattern, context.fleet, &self.name, index).ok()).collect()
    }

    pub fn build(&self, r: &mut Reader, context: &FleetContext) -> Option<Group> {
        let (own, defaults, place) = (&self.layer, context.defaults, &self.name.place);
        r.charge(place, 0)?;
        let layer = own.spec.over(&defaults.spec);
        let cloud_init = layer.finish_cloud_init(r, context.scope);
        let spec = vm_spec::build(r, &layer, cloud_init, place);
        let names = self.vm_names(r, context);
        if let Some(overrides) = own.overrides.get()
            && let Some(known) = self.names(context)
        {
            check_overrides(r, overrides, &known);
        }
        let (spec, names) = (spec?, names?);
        let first_vmid = self.first_vmid(r, defaults);

        let (mut vms, mut unnumbered) = (Vec::new(), None);
        for (name, index) in names.into_iter().zip(0..) {
            let vmid =
                first_vmid.as_ref().and_then(|first| Some(first.with(first.checked_add(index)?)));
            let entry = self.override_of(&name, defaults);
            let is_written = |vmid: &Layered<_>| vmid.is_invalid() || vmid.get().is_some();
            let numbered = match entry.as_ref().filter(|it| !it.vmid.is_unset()) {
                Some(entry) => is_written(&entry.vmid),
                None => is_written(&own.vmid.over(&defaults.vmid)) || own.overrides.is_invalid(),
            };
            let mut vm = Vm {
                name,
                index,
                vmid,
                node: None,
                ips: Vec::new(),
                mac: None,
                more_macs: Vec::new(),
                spec: spec.clone(),
            };
            if let Some(entry) = entry {
                self.apply_override(r, context, &layer, &entry, &mut vm)?;
            }
            if vm.spec.adopted && !numbered {
                unnumbered.get_or_insert_with(|| vm.name.value.clone());
            }
            let rendered = vm.spec.cloud_init.as_ref().filter(|init| init.render);
            if let Some(data) = rendered.and_then(|init| init.user_data.as_ref()) {
                r.charge(&data.place, data.expose().len())?;
            }
            vms.push(vm);
        }
        if let Some(name) = unnumbered {
            let message =
                format!("{} is `adopted`, but nothing says which VM {name} is", place.path);
            r.error(place, message, "set `vmid`, on the group or for each VM under `overrides`");
        }
        let apart_from = self.other_groups(&own.apart_from, &defaults.apart_from);
        let after = self.other_groups(&own.after, &defaults.after);
        let cluster = own.cluster.over(&defaults.cluster).into_option();
        let spread = own.spread.over(&defaults.spread).into_option();
        r.charge(place, (apart_from.len() + after.len()) * 200)?;
        Some(Group {
            name: self.name.clone(),
            cluster: cluster.or_else(|| context.cluster.cloned()),
            count: self.count.clone(),
            spread: spread.unwrap_or_else(|| self.name.with(Spread::Even)),
            apart_from,
            after,
            spec,
            vms,
            bounds: self.bounds,
            spare: Vec::new(),
            flawed: false,
        })
    }

    /// `after` or `apart_from`. A list from `defaults` skips the group itself.
    fn other_groups(&self, own: &GroupList, default: &GroupList) -> Vec<Spanned<GroupName>> {
        let mut names = own.over(default).into_option().unwrap_or_default();
        let mut seen = BTreeSet::new();
        names.retain(|name| {
            seen.insert(name.value.clone()) && !(own.is_unset() && *name == self.name)
        });
        names
    }

    fn vm_name(
        &self,
        r: &mut Reader,
        fleet: &str,
        pattern: &Spanned<String>,
        index: u32,
    ) -> Option<Spanned<VmName>> {
        let path = &pattern.place.path;
        let (message, hint) = match expand(pattern, fleet, &self.name, index).map(VmName::try_from)
        {
            Ok(Ok(name)) => return Some(pattern.with(name)),
            Ok(Err(error)) => {
                let unwritten = pattern.place == self.name.place;
                let remedy = if unwritten { "; rename the group, or give it a `name`" } else { "" };
                // If the pattern fails for any group, the message names no VM, so that `defaults` gets one error.
                let neutral =
                    expand(pattern, "a", "a", index).is_ok_and(|it| it.parse::<VmName>().is_ok());
                let vm = quoted(&error.value);
                let message = match neutral {
                    true => format!("{path} gives {vm}, which is not a valid VM name"),
                    false => format!("{path} is {}, which gives no valid VM name", quoted(pattern)),
                };
                (message, format!("{}{remedy}", error.rule))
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

    fn vm_names(&self, r: &mut Reader, context: &FleetContext) -> Option<Vec<Spanned<VmName>>> {
        let pattern = self.pattern(context)?;
        let first = self.vm_name(r, context.fleet, &pattern, 0)?;
        if *self.count > 1 && first == self.vm_name(r, context.fleet, &pattern, 1)? {
            let (path, text) = (&pattern.place.path, quoted(&pattern));
            let message =
                format!("{path} is {text}, which gives every VM of a group the same name");
            r.error(&pattern.place, message, "add {n} or {index} to it");
            return None;
        }
        (0..*self.count).map(|index| self.vm_name(r, context.fleet, &pattern, index)).collect()
    }

    fn first_vmid(&self, r: &mut Reader, defaults: &GroupLayer) -> Option<Spanned<Vmid>> {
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
        if matches!(self.layer.overrides, Layered::Cleared) {
            return None;
        }
        let [own, default] = [&self.layer, defaults]
            .map(|layer| layer.overrides.get().and_then(|all| all.get(name.as_str())));
        match (own, default) {
            (Some(own), Some(default)) => Some(own.over(default)),
            _ => own.or(default).cloned(),
        }
    }

    fn apply_override(
        &self,
        r: &mut Reader,
        context: &FleetContext,
        group: &SpecLayer,
        entry: &Override,
        vm: &mut Vm,
    ) -> Option<()> {
        let mut networks_known = !group.networks.is_invalid();
        if let Some(own) = &entry.spec {
            r.charge(&entry.place, 0)?;
            let mut layer = own.over(group);
            if layer.source.is_invalid() {
                layer.source = group.source.clone();
            }
            networks_known = !layer.networks.is_invalid();
            let cloud_init = match own.cloud_init.is_unset() {
                true => vm.spec.cloud_init.clone(),
                false => layer.finish_cloud_init(r, context.scope),
            };
            vm.spec = vm_spec::build(r, &layer, cloud_init, &entry.place)?;
        }
        if let Some(pattern) = entry.name.get() {
            vm.name = self.vm_name(r, context.fleet, pattern, vm.index)?;
        }
        if !entry.vmid.is_unset() {
            vm.vmid = entry.vmid.cloned();
        }
        vm.node = entry.node.cloned();
        let mut macs = entry.mac.cloned().unwrap_or_default();
        let nics =
            vm.spec.networks.as_ref().map_or(if networks_known { 1 } else { macs.len() }, Vec::len);
        if let Some(mac) = macs.get(nics) {
            let which = if nics == 0 { "NIC".into() } else { format!("NIC {}", nics + 1) };
            let message = format!("{} is set, but the VM has no {which}", mac.place.path);
            r.error(&mac.place, message, "give it `networks`");
        }
        macs.truncate(nics);
        let mut macs = macs.into_iter();
        (vm.mac, vm.more_macs) = (macs.next(), macs.collect());
        if let Some(ips) = entry.ips.get().filter(|_| networks_known) {
            vm.ips = addresses(r, &vm.spec, ips);
        }
        Some(())
    }
}

pub fn check_overrides(
    r: &mut Reader,
    overrides: &BTreeMap<String, Override>,
    known: &BTreeSet<String>,
) {
    for (name, entry) in overrides.iter().filter(|(name, _)| !known.contains(*name)) {
        if r.errors.is_full() {
            break;
        }
        let hint = match known.is_empty() {
            true => "there are no VMs here; remove it, or raise `count`".into(),
            false => suggest(name, "VMs here", known.iter().map(String::as_str)),
        };
        r.error(&entry.place, format!("{} names no VM", entry.place.path), hint);
    }
}

/// Keeps the addresses that are hosts in a subnet of the VM's NICs, one per subnet, and reports the rest.
fn addresses(r: &mut Reader, spec: &VmSpec, ips: &[Spanned<IpAddr>]) -> Vec<Spanned<IpAddr>> {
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
