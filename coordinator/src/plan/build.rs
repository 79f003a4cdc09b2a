//! Plans one cluster: first the VMs that exist, then the new ones, whose records are written here.

use std::collections::BTreeMap;
use std::net::IpAddr;

use drover_proto::pb::action::Kind;
use drover_proto::{Vmid, pb};

use super::addresses::Addresses;
use super::capacity::{Ledger, Load};
use super::change::Changer;
use super::copies::{Copies, Lineage, Parent};
use super::diff::{Build, Diff};
use super::loads::Forecast;
use super::model::{action, succeed};
use super::presets::Presets;
use super::problems::Problems;
use super::schedule::Scheduler;
use super::site::Site;
use super::view::{Cluster, describe_guest};
use super::vmids::Vmids;
use super::words::list;
use super::{Input, Plan, Snapshots, adopt, asked, checks, recipe};
use crate::fleet::Place;
use crate::fleet::cloud_init::Documents;
use crate::store::{GuestRecord, Promise, Role};

pub fn on_cluster<'a>(
    (input, snapshots): (&Input<'a>, Snapshots),
    cluster: &'a Cluster<'a>,
    diff: &Diff<'a>,
    addresses: &Addresses,
    plan: &mut Plan,
    problems: &mut Problems,
) {
    let here = diff
        .builds
        .iter()
        .zip(&addresses.of_builds)
        .filter(|(build, _)| build.cluster == cluster.name);
    let (builds, ips): (Vec<_>, Vec<_>) = here.unzip();
    if cluster.nodes.is_empty() && !builds.is_empty() {
        return problems.errors.add(all_silent(cluster));
    }

    let mint = input.mint();
    let mut ledger = Ledger::new(cluster, input.policy, &diff.replanned);
    let mut copies = Copies::new(cluster);
    let mut vmids = Vmids::new(cluster, &diff.replanned);
    let numbers = vmids.assign(input, &builds, problems);

    for (adoption, ips) in diff.adoptions.iter().zip(&addresses.of_adoptions) {
        if adoption.cluster == cluster.name {
            adopt::plan(input, adoption, addresses, ips, plan, problems);
        }
    }
    let mut changer = Changer {
        input,
        snapshots,
        cluster,
        addresses,
        ledger: &mut ledger,
        copies: &mut copies,
        vmids: &mut vmids,
        plan,
        problems,
        grown: Vec::new(),
    };
    for (kept, ips) in diff.kept.iter().zip(&addresses.of_kept) {
        if kept.record.cluster == *cluster.name {
            changer.vm(kept, ips);
        }
    }
    let grown = changer.grown;
    if cluster.nodes.is_empty() {
        return;
    }
    let acts =
        plan.actions.iter().any(|a| a.cluster == cluster.name.as_str() && a.kind() != Kind::Amend);
    if !cluster.quorate && (acts || !builds.is_empty()) {
        problems.errors.add(checks::no_quorum(&format!("cluster {}", cluster.name)));
    }

    let mut scheduler = Scheduler::new(input, cluster, &ledger, &copies);
    // An empty group is checked too, but a source that has gone must not keep one from being emptied.
    for (group, _) in
        diff.groups.iter().filter(|(group, name)| *name == cluster.name && group.vms.is_empty())
    {
        if !diff.sizes.contains_key(group.name.as_str()) && !group.spec.adopted {
            scheduler.shape(group, &group.spec, problems);
        }
    }
    let seats = scheduler.seat(diff, &builds, problems);
    let shapes = scheduler.shapes;

    let namesakes = cluster.guests.values().filter(|guest| !guest.template && guest.mark.is_none());
    let namesakes = namesakes.map(|guest| (guest.name.as_str(), *guest)).collect();
    let mut writer = Writer { input, cluster, namesakes, problems, vms: Plan::default() };
    let (mut built, mut presets) = (Vec::new(), Presets::default());
    for (((build, ips), vmid), seat) in builds.into_iter().zip(ips).zip(numbers).zip(seats) {
        writer.check(build);
        let Some(vmid) = vmid else { continue };
        let documents = recipe::documents(
            input,
            addresses,
            (build.group, build.vm),
            vmid,
            ips,
            writer.problems,
        );
        let Some(seat) = seat else { continue };
        let site = &shapes[seat.shape].terrain.sites[seat.site];
        let record = copies.provide(&mint, site, &mut vmids, plan).and_then(|parent| {
            let draft = Draft { build, site, parent, vmid, ips, documents };
            writer.record(draft, seat.why, &vmids)
        });
        match record {
            Ok(record) => {
                built.push((site.node.index, Load::promised(&record)));
                presets.note(writer.vms.guests.len(), &record, site);
                writer.vms.add(action(build.kind, &record, build.why.clone()), record);
            }
            Err(problem) => writer.problems.errors.add(problem),
        }
    }
    presets.provide((&mint, cluster), &mut vmids, &mut writer.vms.guests, plan);
    // After the bases and replicas that they wait for.
    let Plan { actions, guests, secrets, .. } = writer.vms;
    plan.actions.extend(actions);
    plan.guests.extend(guests);
    plan.secrets.extend(secrets);

    let forecast = Forecast::new(cluster, &ledger, diff, &built, &grown);
    plan.loads.extend(forecast.loads());
    if let Some(warning) = (!built.is_empty()).then(|| forecast.warning(input)).flatten() {
        problems.warnings.add(warning);
    }
}

fn all_silent(cluster: &Cluster) -> pb::Problem {
    Place::default()
        .problem(format!("no agent of cluster {} answers", cluster.name))
        .because(pb::Reason::Unschedulable)
        .hint(format!("see `systemctl status drover-agent` on {}", list(cluster.node_names())))
}

/// All that has been decided about one VM.
struct Draft<'a> {
    build: &'a Build<'a>,
    site: &'a Site<'a>,
    parent: Option<Parent>,
    vmid: Vmid,
    ips: &'a [IpAddr],
    documents: Option<Documents>,
}

struct Writer<'a> {
    input: &'a Input<'a>,
    cluster: &'a Cluster<'a>,
    /// Guests that are not drover's, by name.
    namesakes: BTreeMap<&'a str, &'a pb::Guest>,
    problems: &'a mut Problems,
    vms: Plan,
}

impl Writer<'_> {
    fn check(&mut self, build: &Build) {
        let Build { group, vm, .. } = build;
        if let Some(guest) = self.namesakes.get(vm.name.as_str()) {
            self.problems.warnings.of_vm(&group.name, &vm.name, "namesake", || {
                let message = format!(
                    "{} has the same name as the new {}; it is not touched",
                    describe_guest(guest),
                    vm.name.value
                );
                vm.name.place.problem(message).hint("set `name` to tell them apart")
            });
        }
        let has_nic = vm
            .spec
            .networks
            .as_ref()
            .map_or(recipe::is_from_image(&vm.spec), |list| !list.is_empty());
        if let Some(mac) = vm.mac.as_ref().filter(|_| !has_nic && !vm.spec.is_broken(&["networks"]))
        {
            let problem = || checks::mac_without_nic(mac);
            self.problems.errors.of_vm(&group.name, &vm.name, "mac without NIC", problem);
        }
    }

    fn record(
        &mut self,
        draft: Draft,
        placement: String,
        vmids: &Vmids,
    ) -> Result<GuestRecord, pb::Problem> {
        let Draft { build, site, parent, vmid, ips, documents } = draft;
        let input = self.input;
        self.check_inherited_snippets(build, site);
        let Lineage { origin, driver, source } = Lineage::new(site, parent.as_ref());
        let seal = |secret| input.seal(secret, &mut self.vms.secrets);
        let mut asked = build.asked.clone();
        asked::note_template(&mut asked, site);
        let mut record = GuestRecord {
            errand: pb::Errand::default(),
            queued: None,
            previous: None,
            held_running: None,
            stints: Vec::new(),
            consent: Some(pb::Consent::default()),
            applied_protection: None,
            uid: input.mint().uid(
                self.cluster.name,
                vmid,
                &format!("{}/{}", input.fleet.name.value, build.vm.name.value),
            ),
            cluster: self.cluster.name.clone(),
            vmid,
            vmids: recipe::may_be_renumbered(build.vm).then(|| vmids.range(input)),
            name: build.vm.name.value.clone(),
            role: Role::Vm(recipe::role(&input.fleet.name, build.group, build.vm, asked)),
            revision: 1,
            goal: pb::Goal::Present,
            recipe: recipe::recipe(build.vm, site, origin, ips, documents, seal),
            driver,
            promise: Promise {
                memory: site.memory,
                vcpus: site.vcpus,
                disks: recipe::by_storage(&site.disks)?,
            },
            placement,
            source,
            report: None,
            verdict: None,
            collisions: 0,
        };
        if let Some(previous) = build.previous {
            succeed(&mut record, previous);
        }
        Ok(record)
    }

    /// Nothing copies a template's own snippets, and a VM does not start without them.
    fn check_inherited_snippets(&mut self, build: &Build, site: &Site) {
        let Some(template) = site.route.template().filter(|t| t.home.index != site.node.index)
        else {
            return;
        };
        let init = build.vm.spec.cloud_init.as_ref().filter(|init| init.needs_snippet());
        let replaced = init.map(|init| if init.raw { "user" } else { "vendor" });
        for (_, volume) in
            template.guest.snippets.iter().filter(|(part, _)| Some(part.as_str()) != replaced)
        {
            let storage = volume.split_once(':').and_then(|(id, _)| site.node.storage(id));
            if !storage.is_some_and(|storage| storage.shared) {
                self.problems.warnings.of_vm(&build.group.name, &build.vm.name, volume, || {
                    let (name, node, label) =
                        (&build.vm.name.value, site.node.name(), template.label());
                    let message = format!(
                        "{name} starts only if {node} has its own {volume}, which {label} names"
                    );
                    build
                        .vm
                        .spec
                        .source
                        .place
                        .problem(message)
                        .hint("copy that file to each node, or to shared storage")
                });
            }
        }
    }
}
