//! The planner alone: a parsed file and one cluster's inventories in, every record of the plan out.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use drover::fleet;
use drover::plan::{
    self, ImageFacts, ImageLookups, Input, Inventories, MoveInput, Plan, Policy, SecretKey,
};
use drover::store::{Change, Records};
use drover_proto::{Size, pb};
use serde_json::json;

use crate::figures::Figure::{Ratio, Time};
use crate::figures::{Figures, median, timed};
use crate::{Options, estate};

const RUNS: usize = 7;

struct Case {
    vms: usize,
    fleet: fleet::Fleet,
    records: Records,
    inventories: Inventories,
    images: ImageLookups,
}

impl Case {
    fn new(wanted: &estate::Fleet, nodes: u32) -> Result<Self> {
        let parsed = fleet::parse(&pb::FleetSource { text: wanted.text(), ..Default::default() });
        parsed.errors.first().map_or(Ok(()), |error| Err(anyhow!("{}", error.message)))?;
        let fleet = parsed.fleet.context("the fleet file was refused")?;
        let (mut records, mut inventories) = (Records::default(), Inventories::new());
        for index in 0..nodes {
            let id = estate::node_id(index, nodes)?;
            let record = json!({"id": id, "certificate": "", "certificate_expires_ms": 0, "cordoned": false});
            records.apply(Change::PutNode(serde_json::from_value(record)?));
            inventories.insert(id, estate::inventory(index));
        }
        let facts =
            ImageFacts { key: [1; 32].into(), virtual_size: Some(Size::GIB), on_node: None };
        let (_, image) = fleet.images().next().context("the fleet has no image")?;
        let images = [((image.origin.value.clone(), "c0".parse()?), Ok(facts))].into();
        Ok(Self { vms: wanted.vms.try_into()?, fleet, records, inventories, images })
    }

    fn plan(&self) -> Result<(Plan, Duration)> {
        let Self { fleet, records, inventories, images, .. } = self;
        let (policy, secrets) = (&Policy::default(), &SecretKey::new(b"key"));
        let input = Input { fleet, records, inventories, images, policy, secrets, nonce: [0; 16] };
        let refused =
            |errors: Vec<pb::Problem>| anyhow!("the plan was refused: {}", errors[0].message);
        let (plan, time) = timed(|| plan::plan(&input).map_err(refused))?;
        let placed = plan.guests.iter().filter(|record| record.vm().is_some()).count();
        ensure!(placed == self.vms, "the plan has {placed} of {} VMs", self.vms);
        Ok((plan, time))
    }

    /// As after the plan has been carried out.
    fn built(mut self) -> Result<Self> {
        for mut record in self.plan()?.0.guests.into_iter().filter(|it| it.vm().is_some()) {
            let inventory =
                self.inventories.get_mut(&record.driver_id()).context("no such node")?;
            inventory.guests.push(estate::running_guest(&record));
            record.report = Some(pb::Report {
                revision: record.revision,
                settled_revision: record.revision,
                state: pb::report::State::Ready.into(),
                smbios_uuid: "made".into(),
                ..Default::default()
            });
            self.records.apply(record.into());
        }
        Ok(self)
    }

    /// Of the node with the most VMs, and how many those are.
    fn time_drain(&self) -> Result<(Duration, usize)> {
        let Self { records, inventories, .. } = self;
        let (node, fullest) =
            inventories.iter().max_by_key(|(_, it)| it.guests.len()).context("no nodes")?;
        let policy = &Policy::default();
        let input = MoveInput {
            records,
            inventories,
            policy,
            relax: false,
            allow: [].into(),
            nonce: [0; 16],
        };
        let (plan, time) = timed(|| Ok(plan::drain(&input, node)))?;
        let vms = fullest.guests.len();
        ensure!(
            plan.actions.len() == vms,
            "the drain moves {} of {vms} VMs: {:?}",
            plan.actions.len(),
            plan.refusals.first()
        );
        Ok((time, vms))
    }
}

/// The medians at the full size and at a tenth. They take turns, so that both meet the same noise.
fn times(options: &Options, shape: impl Fn(u32) -> (u32, u32)) -> Result<(Duration, Duration)> {
    let case = |share: u32| {
        let vms = options.vms.get().div_ceil(share);
        let (groups, sizes) = shape(vms);
        let fleet = estate::Fleet { vms, groups, sizes, clusters: 1 };
        Case::new(&fleet, options.nodes.get().div_ceil(share))
    };
    let (full, tenth) = (case(1)?, case(10)?);
    let runs = (0..RUNS).map(|_| Ok((full.plan()?.1, tenth.plan()?.1)));
    let (full, tenth): (Vec<_>, Vec<_>) = runs.collect::<Result<_>>()?;
    Ok((median(full), median(tenth)))
}

pub fn measure(options: &Options, figures: &mut Figures) -> Result<()> {
    figures.heading(&format!("Planning {} VMs on {} nodes", options.vms, options.nodes));
    let few = times(options, |_| (10, 10))?;
    let many = times(options, |vms| (vms / 10, 12))?;
    for (what, (full, tenth)) in [("10 groups", few), ("groups of 10, in 12 sizes", many)] {
        figures.at_most(what, Time(full), Time(Duration::from_secs(1)));
        let growth = Ratio(full.div_duration_f64(tenth));
        figures.at_most("  against a tenth of the VMs and nodes", growth, Ratio(15.0));
    }
    let (full, tenth) = times(options, |vms| (vms / 10, vms.div_ceil(10)))?;
    figures.note("groups of 10, no two of one size", Time(full));
    figures.note("  against a tenth of the VMs and nodes", Ratio(full.div_duration_f64(tenth)));

    let fleet = estate::Fleet {
        vms: options.vms.get(),
        groups: options.vms.get() / 10,
        sizes: 12,
        clusters: 1,
    };
    let built = Case::new(&fleet, options.nodes.get())?.built()?;
    let (times, vms): (Vec<_>, Vec<_>) =
        (0..RUNS).map(|_| built.time_drain()).collect::<Result<_>>()?;
    let what = format!("a drain of the fullest node, with {} VMs", vms[0]);
    figures.at_most(&what, Time(median(times)), Time(Duration::from_secs(1)));
    Ok(())
}
