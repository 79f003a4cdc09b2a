//! Light agents against one real coordinator, while the real `drover status` is run over and over.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use drover_proto::Size;

use crate::Options;
use crate::crowd::Crowd;
use crate::figures::Figure::{Count, Memory, Time};
use crate::figures::{Figures, median, timed};
use crate::programs::{Operator, Process, await_that, binary, count, run};

const BETWEEN_SAMPLES: Duration = Duration::from_millis(100);

/// Killed when dropped.
struct Coordinator(Child);

impl Coordinator {
    /// Returns once it listens.
    fn start(dir: &Path, address: SocketAddr) -> Result<Self> {
        let log = dir.join("coordinator.log");
        // With the limit on open files that a service starts with, not the one raised for the agents.
        let child = Command::new("sh")
            .args(["-c", r#"ulimit -Sn 1024; exec "$0" serve --dir state"#])
            .arg(binary("drover")?)
            .current_dir(dir)
            .stderr(File::create(&log)?)
            .spawn()?;
        let mut coordinator = Self(child);
        await_that("the coordinator listens", || {
            if coordinator.0.try_wait()?.is_some() {
                bail!("the coordinator exited: {}", fs::read_to_string(&log)?);
            }
            Ok(TcpStream::connect(address).is_ok())
        })?;
        Ok(coordinator)
    }

    fn process(&self) -> Process {
        Process(self.0.id())
    }
}

impl Drop for Coordinator {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Below the ephemeral range, so that no agent's connection takes it while the coordinator is down.
fn free_address() -> Result<SocketAddr> {
    let mut addresses = (17_443..18_443).map(|port| (Ipv4Addr::LOCALHOST, port).into());
    addresses.find(|address| TcpListener::bind(address).is_ok()).context("no port is free")
}

/// One run of `drover status`.
struct Sample {
    began: Instant,
    took: Duration,
    error: Option<anyhow::Error>,
}

fn sample(operator: &Operator, done: &AtomicBool) -> Vec<Sample> {
    let mut samples = Vec::new();
    while !done.load(Relaxed) {
        let began = Instant::now();
        let error = operator.command(&["status"]).and_then(|mut status| run(&mut status)).err();
        samples.push(Sample { began, took: began.elapsed(), error });
        std::thread::sleep(BETWEEN_SAMPLES);
    }
    samples
}

struct Load<'a> {
    options: &'a Options,
    operator: &'a Operator,
    address: SocketAddr,
    crowd: Crowd<'a>,
    /// When each part of the run began.
    parts: Vec<(&'static str, Instant)>,
}

const DOWN: &str = "while it was down";

impl Load<'_> {
    fn begin(&mut self, part: &'static str) {
        self.parts.push((part, Instant::now()));
    }

    /// Gives the coordinator back, because the sampling has to end before it does.
    fn play(&mut self, first: Coordinator, figures: &mut Figures) -> Result<Coordinator> {
        let (options, operator) = (self.options, self.operator);
        let (vms, nodes) = (options.vms.get(), options.nodes.get());
        let (all_vms, all_nodes) = (usize::try_from(vms)?, usize::try_from(nodes)?);
        let fleet = self.crowd.fleet();

        figures.note("join and connect", Time(timed(|| self.crowd.join(operator))?.1));
        self.begin("during the apply");
        let (ready, took) = timed(|| operator.apply(&fleet, "Ready"))?;
        figures.note("apply, at the pace of the light agents", Time(took));
        figures.all("VMs Ready", ready, all_vms);
        figures.note("assignments sent", Count(self.crowd.traffic.assignments.load(Relaxed)));
        figures.note("reports taken", Count(self.crowd.traffic.reports.load(Relaxed)));
        figures.note("coordinator's CPU time so far", Time(first.process().cpu_time()?));
        let peak = first.process().peak_resident()?;

        let attached = self.crowd.traffic.attachments.load(Relaxed);
        self.begin(DOWN);
        let killed = Instant::now();
        drop(first);
        let second = Coordinator::start(&operator.dir, self.address)?;
        figures.note("from SIGKILL until it listens again", Time(killed.elapsed()));
        self.begin("while the agents returned");
        self.crowd.await_attachments(attached + all_nodes)?;
        figures.note("from SIGKILL until the last agent is back", Time(killed.elapsed()));
        let ready = count(&operator.json(&["status"])?["vms"], "phase", "Ready");
        figures.all("VMs Ready after the restart", ready, all_vms);

        self.begin("during nodes, plan and destroy");
        let (listed, took) = timed(|| operator.json(&["nodes"]))?;
        figures.all("agents reconnected", count(&listed["nodes"], "connected", true), all_nodes);
        figures.note("drover nodes", Time(took));
        let (plan, took) = timed(|| operator.json(&["plan", "fleet.yaml"]))?;
        figures.all(
            "VMs that a second plan leaves alone",
            plan["unchanged"].as_u64().unwrap_or(0).try_into()?,
            all_vms,
        );
        figures.note("that plan, with its survey of every node", Time(took));
        let destroy = ["destroy", "big", "--yes", "--allow", "delete"];
        figures.note("destroy", Time(timed(|| operator.json(&destroy))?.1));

        let peak = Memory(peak.max(second.process().peak_resident()?));
        figures.at_most("coordinator's peak resident memory", peak, Memory(Size::GIB));
        Ok(second)
    }

    fn judge(&self, mut samples: Vec<Sample>, figures: &mut Figures) -> Result<()> {
        let part = |at: Instant| {
            self.parts.iter().rev().find(|(_, began)| *began <= at).map(|(part, _)| *part)
        };
        let down = self.parts.windows(2).find(|pair| pair[0].0 == DOWN).context("no restart")?;
        for sample in &mut samples {
            let met_restart = sample.began < down[1].1 && sample.began + sample.took > down[0].1;
            if let Some(error) = sample.error.take_if(|_| !met_restart) {
                return Err(error.context("`drover status` failed while the coordinator was up"));
            }
        }
        let slowest = |name: Option<&str>| {
            let chosen = samples.iter().filter(|it| name.is_none() || part(it.began) == name);
            Time(chosen.map(|sample| sample.took).max().unwrap_or_default())
        };
        figures.note("runs of drover status", Count(samples.len()));
        let refused = samples.iter().filter(|sample| sample.error.is_some()).count();
        figures.note("  that found the coordinator down", Count(refused));
        figures.note("  median", Time(median(samples.iter().map(|it| it.took).collect())));
        figures.at_most("  slowest", slowest(None), Time(Duration::from_secs(1)));
        for (name, _) in self.parts.iter().filter(|(name, _)| *name != DOWN) {
            figures.note(&format!("    {name}"), slowest(Some(*name)));
        }
        Ok(())
    }
}

pub fn measure(options: &Options, dir: &Path, figures: &mut Figures) -> Result<()> {
    let Options { vms, nodes, cluster_size, .. } = options;
    figures.heading(&format!(
        "{nodes} agents in clusters of {cluster_size}, {vms} VMs, and a restart"
    ));
    let crowd = Crowd::new(options)?;
    let operator = &Operator { dir: dir.to_owned(), config: dir.join("operator.toml") };
    let address = free_address()?;
    run(&mut operator.command(&["init", "--dir", "state", "--listen", &address.to_string()])?)?;
    operator.make_small_image()?;
    let coordinator = Coordinator::start(dir, address)?;
    let mut load = Load { options, operator, address, crowd, parts: Vec::new() };

    load.begin("while the agents joined");
    let done = AtomicBool::new(false);
    let (played, samples) = std::thread::scope(|scope| {
        let sampler = scope.spawn(|| sample(operator, &done));
        let played = load.play(coordinator, figures);
        done.store(true, Relaxed);
        (played, sampler.join())
    });
    drop(played?);
    load.judge(samples.map_err(|_| anyhow!("the sampling of `drover status` broke off"))?, figures)
}
