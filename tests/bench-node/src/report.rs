//! Medians and ratios, as a table or as JSON.

use std::fmt;
use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use crate::calls::Calls;
use crate::contest::{Contestant, Entry, Scenario};
use crate::site::Site;

#[derive(Default, Serialize)]
pub struct Report {
    proxmox: String,
    cores: usize,
    storage_type: String,
    vms: u8,
    image_mib: u16,
    rows: Vec<Row>,
    /// Of drover's warm runs on clones.
    steps: Option<Steps>,
    #[serde(skip)]
    handovers_ms: Vec<f64>,
    #[serde(skip)]
    pauses_ms: Vec<f64>,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    entry: Entry,
    /// In seconds, as measured.
    runs: Vec<f64>,
    /// Why each of the other runs failed.
    failures: Vec<String>,
    /// The median of `runs`, scaled to the full number of VMs. Unset if all failed.
    seconds: Option<f64>,
    /// To `drover` in the same scenario.
    ratio: Option<f64>,
}

#[derive(Serialize)]
struct Steps {
    calls: usize,
    most_at_once: usize,
    handover_ms: Option<f64>,
    same_vm_ms: Option<f64>,
}

fn median(values: &[f64]) -> Option<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    Some(sorted.get(sorted.len() / 2)?.midpoint(sorted[(sorted.len() - 1) / 2]))
}

impl Report {
    pub fn new(site: &Site) -> Self {
        Self {
            proxmox: site.version.clone(),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            storage_type: site.storage.kind.clone(),
            vms: site.args.vms,
            image_mib: site.args.image_mib,
            ..Self::default()
        }
    }

    fn row(&mut self, entry: Entry) -> &mut Row {
        let index = self.rows.iter().position(|row| row.entry == entry).unwrap_or_else(|| {
            let (runs, failures, seconds, ratio) = Default::default();
            self.rows.push(Row { entry, runs, failures, seconds, ratio });
            self.rows.len() - 1
        });
        &mut self.rows[index]
    }

    pub fn add_failure(&mut self, entry: Entry, why: String) {
        self.row(entry).failures.push(why);
    }

    pub fn has_failures(&self) -> bool {
        self.rows.iter().any(|row| !row.failures.is_empty())
    }

    pub fn add(&mut self, entry: Entry, took: Duration) {
        let scale = f64::from(self.vms) / f64::from(entry.vms);
        let row = self.row(entry);
        row.runs.push(took.as_secs_f64());
        row.seconds = median(&row.runs).map(|median| median * scale);
        let peers = |row: &&mut Row| row.entry.scenario == entry.scenario;
        let mut drover = None;
        // drover runs first.
        for row in self.rows.iter_mut().filter(peers) {
            drover = drover.or(row.seconds.filter(|_| row.entry.contestant == Contestant::Drover));
            row.ratio = row.seconds.zip(drover).map(|(seconds, drover)| seconds / drover);
        }
    }

    pub fn add_calls(&mut self, calls: &Calls) {
        let ms = |gap: Duration| gap.as_secs_f64() * 1000.0;
        self.handovers_ms.extend(calls.handovers().into_iter().map(ms));
        self.pauses_ms.extend(calls.pauses().into_iter().map(ms));
        self.steps = (!calls.0.is_empty()).then(|| Steps {
            calls: calls.0.len(),
            most_at_once: calls.most_at_once(),
            handover_ms: median(&self.handovers_ms),
            same_vm_ms: median(&self.pauses_ms),
        });
    }

    pub fn print(&self, json: bool) -> Result<()> {
        if json {
            writeln!(std::io::stdout(), "{}", serde_json::to_string_pretty(self)?)?;
        } else if !self.rows.is_empty() {
            write!(std::io::stdout(), "{self}")?;
        }
        Ok(())
    }

    fn write_row(&self, f: &mut fmt::Formatter<'_>, row: &Row) -> fmt::Result {
        let [seconds, ratio] =
            [row.seconds, row.ratio].map(|it| it.map_or("-".to_owned(), |it| format!("{it:.2}")));
        write!(f, "  {:<38}{seconds:>8}{ratio:>10}", row.entry.label)?;
        if (row.entry.vms != self.vms && !row.runs.is_empty()) || row.runs.len() > 1 {
            let runs = Vec::from_iter(row.runs.iter().map(|run| format!("{run:.2}"))).join(", ");
            if row.entry.vms == self.vms {
                write!(f, "  median of {runs}")?;
            } else {
                write!(f, "  scaled: {} VMs took {runs}", row.entry.vms)?;
            }
        }
        if !row.failures.is_empty() {
            write!(
                f,
                "  FAILED {} of {}",
                row.failures.len(),
                row.failures.len() + row.runs.len()
            )?;
        }
        writeln!(f)?;
        row.failures.iter().try_for_each(|why| writeln!(f, "    {}", why.replace('\n', " ")))
    }

    fn write_steps(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(Steps { calls, most_at_once, handover_ms, same_vm_ms }) = &self.steps else {
            return Ok(());
        };
        write!(f, "\ndrover made {calls} calls for the clones, up to {most_at_once} at once")?;
        let replay = self.rows.iter().find(|row| row.entry.contestant == Contestant::Replay);
        if let Some(ratio) = replay.and_then(|row| row.ratio) {
            write!(f, ", and took {:.2} times as long as their replay", ratio.recip())?;
        }
        writeln!(f, ".")?;
        for (ms, to) in [
            (handover_ms, "the next call on the node"),
            (same_vm_ms, "the same VM's next, its wait for a turn included"),
        ] {
            if let Some(ms) = ms {
                writeln!(f, "From a call's end to {to}: median {ms:.1} ms.")?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { proxmox, cores, storage_type, vms, image_mib, .. } = self;
        writeln!(f, "Proxmox VE {proxmox}, {cores} cores, {storage_type} storage")?;
        for rows in self.rows.chunk_by(|a, b| a.entry.scenario == b.entry.scenario) {
            let title = match rows[0].entry.scenario {
                Scenario::Clones => format!("{vms} linked clones"),
                Scenario::Image => format!("{vms} VMs from {image_mib} MiB of image data"),
            };
            writeln!(f, "\n{title:<40}{:>8}{:>10}", "seconds", "x drover")?;
            rows.iter().try_for_each(|row| self.write_row(f, row))?;
        }
        self.write_steps(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn medians_are_scaled_labelled_and_compared_within_a_scenario() {
        let mut report = Report { vms: 20, ..Report::default() };
        for (scenario, contestant, vms, seconds) in [
            (Scenario::Clones, Contestant::Drover, 20, 9),
            (Scenario::Clones, Contestant::Qm4, 4, 7),
            (Scenario::Clones, Contestant::Drover, 20, 1),
            (Scenario::Clones, Contestant::Qm4, 4, 9),
            (Scenario::Clones, Contestant::Drover, 20, 2),
            (Scenario::Image, Contestant::Api, 20, 30),
        ] {
            report
                .add(Entry { scenario, contestant, label: "", vms }, Duration::from_secs(seconds));
        }
        let figures = Vec::from_iter(report.rows.iter().map(|row| (row.seconds, row.ratio)));
        assert_eq!(figures, [(Some(2.0), Some(1.0)), (Some(40.0), Some(20.0)), (Some(30.0), None)]);
        assert!(report.to_string().contains("20.00  scaled: 4 VMs took 7.00, 9.00\n"));
    }

    #[test]
    fn a_failed_run_is_counted_beside_the_times_and_is_no_time() {
        let mut report = Report { vms: 20, ..Report::default() };
        let entry =
            |contestant, label| Entry { scenario: Scenario::Clones, contestant, label, vms: 20 };
        report.add_failure(entry(Contestant::Drover, "drover"), "no quorum".into());
        report.add_failure(entry(Contestant::Api, "API"), "got timeout".into());
        report.add(entry(Contestant::Api, "API"), Duration::from_secs(9));
        let table =
            Vec::from_iter(report.to_string().split_whitespace().map(str::to_owned)).join(" ");
        assert!(report.has_failures());
        assert!(
            table.ends_with(
                "drover - - FAILED 1 of 1 no quorum API 9.00 - FAILED 1 of 2 got timeout"
            ),
            "{table}"
        );
    }
}
