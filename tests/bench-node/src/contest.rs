//! Runs each contestant in turn on an empty range: time it, check its VMs, remove them.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde::Serialize;
use serde_json::json;
use tempfile::TempDir;

use crate::agree::Judge;
use crate::calls::Calls;
use crate::qm::Qm;
use crate::report::Report;
use crate::rig::{Rig, Source};
use crate::site::{Image, Site};
use crate::work::{Vm, go_on};
use crate::{Args, ansible, note, replay, sweep};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Scenario {
    /// Linked clones of a template, configured and resized
    Clones,
    /// The same VMs from an image
    Image,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Contestant {
    /// `drover apply`, its launcher warm; it uploads the image as a file
    Drover,
    /// The same, its launcher cold (clones)
    DroverCold,
    /// The same, given the image as a volume of the node (image)
    DroverVolume,
    /// The same, once an earlier apply has imported the image (image)
    DroverBase,
    /// The calls that drover made, without drover (clones)
    Replay,
    /// The API, as Terraform's bpg provider drives it
    Api,
    /// Ansible's Proxmox modules (clones)
    Ansible,
    /// Plain qm, four VMs at a time (clones)
    Qm4,
    /// Plain qm, one VM at a time (clones)
    Qm1,
}

impl Contestant {
    pub fn is_drover(self) -> bool {
        matches!(self, Self::Drover | Self::DroverCold | Self::DroverVolume | Self::DroverBase)
    }

    /// What it is called in a scenario, if it takes part.
    fn label(self, scenario: Scenario) -> Option<&'static str> {
        Some(match (scenario, self) {
            (Scenario::Clones, Self::Drover) => "drover, launcher warm",
            (Scenario::Clones, Self::DroverCold) => "drover, launcher cold",
            (Scenario::Clones, Self::Replay) => "drover's calls replayed, warm",
            (Scenario::Clones, Self::Api) => "API, ten at a time",
            (Scenario::Clones, Self::Ansible) => "Ansible, ten forks",
            (Scenario::Clones, Self::Qm4) => "qm, four at a time",
            (Scenario::Clones, Self::Qm1) => "qm, one at a time",
            (Scenario::Image, Self::Drover) => "drover, warm, uploading a file",
            (Scenario::Image, Self::DroverVolume) => "drover, warm, from a volume",
            (Scenario::Image, Self::DroverBase) => "drover, warm, from its base",
            (Scenario::Image, Self::Api) => "API, one import per VM",
            _ => return None,
        })
    }

    fn count(self, args: &Args) -> u8 {
        let slow = matches!(self, Self::Ansible | Self::Qm4 | Self::Qm1);
        args.slow_vms.filter(|_| slow).map_or(args.vms, |fewer| fewer.min(args.vms))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Entry {
    pub scenario: Scenario,
    pub contestant: Contestant,
    pub label: &'static str,
    /// How many it really makes.
    pub vms: u8,
}

/// What was asked for, in the order of running.
pub fn entries(args: &Args) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for &scenario in Scenario::value_variants().iter().filter(|it| args.scenarios.contains(it)) {
        let chosen = Contestant::value_variants().iter().filter(|it| args.contestants.contains(it));
        entries.extend(chosen.filter_map(|&contestant| {
            let label = contestant.label(scenario)?;
            Some(Entry { scenario, contestant, label, vms: contestant.count(args) })
        }));
    }
    ensure!(!entries.is_empty(), "none of --contestants takes part in --scenarios; see --help");
    let has = |who| entries.iter().any(|entry| entry.contestant == who);
    ensure!(
        has(Contestant::Drover) || !has(Contestant::Replay),
        "replay repeats the calls of drover; add that to --contestants"
    );
    Ok(entries)
}

/// One scenario.
struct Contest<'a> {
    site: &'a Site,
    /// Unset for clones.
    image: Option<Image>,
    judge: Judge,
    /// Those of the latest warm run of drover.
    calls: Calls,
}

pub async fn run(site: &Site, report: &mut Report) -> Result<()> {
    for entries in entries(&site.args)?.chunk_by(|a, b| a.scenario == b.scenario) {
        go_on()?;
        let image = match entries[0].scenario {
            Scenario::Clones => site.make_template().await.map(|()| None),
            Scenario::Image => site.make_image().map(Some),
        };
        let image = image.context("cannot make what the VMs are made from")?;
        let mut contest = Contest { site, image, judge: Judge::default(), calls: Calls::default() };
        // Taking turns spreads a change in the node's load over all contestants.
        for &entry in (0..site.args.repeats).flat_map(|_| entries) {
            match contest.round(entry).await.context(entry.label)? {
                Ok(took) => {
                    note(&format!(
                        "{}: {} VMs in {:.2} s",
                        entry.label,
                        entry.vms,
                        took.as_secs_f64()
                    ));
                    report.add(entry, took);
                    if (entry.scenario, entry.contestant) == (Scenario::Clones, Contestant::Drover)
                    {
                        report.add_calls(&contest.calls);
                    }
                }
                Err(why) => {
                    note(&format!("{} failed: {why:#}", entry.label));
                    report.add_failure(entry, format!("{why:#}"));
                }
            }
            sweep::all_but_the_template(site).await?;
        }
    }
    Ok(())
}

impl Contest<'_> {
    /// The inner error is the contestant's. The outer one ends the benchmark.
    async fn round(&mut self, entry: Entry) -> Result<Result<Duration>> {
        go_on()?;
        let site = self.site;
        let (vms, folder) = (&site.work.vms[..entry.vms.into()], TempDir::new_in(&site.folder)?);
        let took = self.make(entry.contestant, vms, folder.path()).await;
        sweep::settle(site, folder.path()).await?;
        go_on()?;
        let check = |vm: &Vm| {
            let file = std::fs::read_to_string(site.node.config_path(&site.node.name, vm.vmid));
            file.map_err(anyhow::Error::from)
                .and_then(|file| self.judge.check(entry.label, &site.work, vm, &file))
                .with_context(|| format!("VM {} is wrong", vm.vmid))
        };
        Ok(took.and_then(|took| vms.iter().try_for_each(check).map(|()| took)))
    }

    async fn make(&mut self, who: Contestant, vms: &[Vm], folder: &Path) -> Result<Duration> {
        let (site, work) = (self.site, &self.site.work);
        match (who, &self.image) {
            (
                Contestant::Drover
                | Contestant::DroverCold
                | Contestant::DroverVolume
                | Contestant::DroverBase,
                _,
            ) => self.apply(who, folder).await,
            (Contestant::Replay, _) => {
                ensure!(!self.calls.0.is_empty(), "no run of drover has logged its calls");
                timed(replay::run(site, &self.calls)).await
            }
            (Contestant::Api, None) => timed(site.api.make_clones(work, vms)).await,
            (Contestant::Api, Some(image)) => timed(site.api.import_each(site, image, vms)).await,
            (Contestant::Ansible, _) => timed(ansible::make_clones(site, vms, folder)).await,
            (Contestant::Qm4 | Contestant::Qm1, _) => {
                let at_once = if who == Contestant::Qm4 { 4 } else { 1 };
                timed(Qm::plain(&site.node, folder)?.make_clones(work, vms, at_once)).await
            }
        }
    }

    async fn apply(&mut self, who: Contestant, folder: &Path) -> Result<Duration> {
        let source = match (&self.image, who) {
            (None, _) => Source::Template,
            (Some(image), Contestant::DroverVolume | Contestant::DroverBase) => {
                Source::Image(json!({"volume": image.volume}))
            }
            (Some(image), _) => Source::Image(json!({"file": image.file.to_string_lossy()})),
        };
        let rig = Rig::start(self.site, folder).await?;
        rig.write_fleet(self.site, source)?;
        if who == Contestant::DroverCold {
            rig.cool().await?;
        }
        if who == Contestant::DroverBase {
            rig.leave_base(self.site)?;
        }
        let since_ms = drover_proto::now_ms();
        let took = timed(async { rig.apply() }).await?;
        if who == Contestant::Drover {
            self.calls = rig.calls(since_ms)?;
        }
        Ok(took)
    }
}

async fn timed(work: impl Future<Output = Result<()>>) -> Result<Duration> {
    // Nobody should pay for writing out what an earlier contestant left in memory.
    rustix::fs::sync();
    let began = Instant::now();
    work.await?;
    Ok(began.elapsed())
}
