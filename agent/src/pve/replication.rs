//! Proxmox's replication jobs, and the next change that brings one VM's in line.
//!
//! A job is drover's if its comment says so. Someone else's job to a wanted node serves as it is.

use std::collections::BTreeMap;

use drover_proto::{Vmid, pb};

use super::ha_rules::sections;

pub const COMMENT: &str = "drover";
const DEFAULT_SCHEDULE: &str = "*/15";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Job {
    /// `VMID-NUMBER`.
    pub id: String,
    pub target: String,
    pub is_ours: bool,
    /// Proxmox erases its replicas, and then the job, when it next runs it.
    pub is_leaving: bool,
    is_disabled: bool,
    schedule: String,
    rate: String,
    source: String,
    /// Known only on the VM's own node.
    pub last_run: LastRun,
}

#[derive(Clone, Debug, Default, PartialEq, serde::Deserialize)]
#[serde(default)]
pub struct LastRun {
    /// When it last succeeded; zero if never.
    pub last_sync: i64,
    pub error: Option<String>,
}

/// The file in which a node keeps how its jobs fared: by VMID, and then by `local/TARGET`.
pub type States = BTreeMap<String, BTreeMap<String, LastRun>>;

pub fn with_last_runs(mut jobs: Vec<Job>, vmid: Vmid, states: &States) -> Vec<Job> {
    for job in &mut jobs {
        let state =
            states.get(&vmid.to_string()).and_then(|it| it.get(&format!("local/{}", job.target)));
        job.last_run = state.cloned().unwrap_or_default();
    }
    jobs
}

/// The jobs in replication.cfg, by VM.
pub fn parse(text: &str) -> BTreeMap<Vmid, Vec<Job>> {
    let mut jobs: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (id, section) in sections(text) {
        let Some(vmid) = id.split_once('-').and_then(|(vmid, _)| vmid.parse().ok()) else {
            continue;
        };
        let [target, schedule, rate, source] =
            ["target", "schedule", "rate", "source"].map(|key| section.get(key).to_owned());
        jobs.entry(vmid).or_default().push(Job {
            is_ours: section.get("comment") == COMMENT,
            is_leaving: !section.get("remove_job").is_empty(),
            is_disabled: section.get("disable") == "1",
            id,
            target,
            schedule,
            rate,
            source,
            last_run: LastRun::default(),
        });
    }
    jobs
}

/// A job to the node that the VM has been recovered on turns round at Proxmox's next look at it.
pub fn seen_from(node: &str, mut jobs: Vec<Job>) -> Vec<Job> {
    for job in jobs.iter_mut().filter(|job| job.target == node && !job.source.is_empty()) {
        job.target.clone_from(&job.source);
    }
    jobs
}

#[derive(Debug, PartialEq)]
pub enum Change {
    Create {
        id: String,
        target: String,
    },
    /// With the keys to take out of it.
    Update(Job, Vec<String>),
    Remove(Job),
}

/// What is still to do for a VM on `node`. Jobs that are already leaving are not listed.
pub fn changes(
    vmid: Vmid,
    node: &str,
    jobs: &[Job],
    wanted: Option<&pb::Replication>,
) -> Vec<Change> {
    let targets = Vec::from_iter(wanted.iter().flat_map(|it| &it.nodes).filter(|it| *it != node));
    let mut free_ids = (0..)
        .map(|number| format!("{vmid}-{number}"))
        .filter(|id| jobs.iter().all(|job| job.id != *id));
    let mut changes = Vec::new();
    for (wanted, target) in wanted.into_iter().cycle().zip(&targets) {
        match jobs.iter().find(|job| job.target == **target) {
            None => changes
                .extend(free_ids.next().map(|id| Change::Create { id, target: (*target).clone() })),
            Some(job) if job.is_ours => {
                let spare = [
                    ("remove_job", job.is_leaving),
                    ("disable", job.is_disabled),
                    ("rate", wanted.rate.is_empty() && !job.rate.is_empty()),
                ];
                let spare =
                    Vec::from_iter(spare.iter().filter(|it| it.1).map(|it| it.0.to_owned()));
                let schedule =
                    if job.schedule.is_empty() { DEFAULT_SCHEDULE } else { &job.schedule };
                let same_rate = job.rate.parse::<f64>().ok() == wanted.rate.parse().ok();
                if !spare.is_empty() || schedule != wanted.schedule || !same_rate {
                    changes.push(Change::Update(job.clone(), spare));
                }
            }
            Some(_) => {}
        }
    }
    let spare =
        jobs.iter().filter(|job| job.is_ours && !job.is_leaving && !targets.contains(&&job.target));
    // An old replica goes only when the new ones are there.
    let has_arrived = |target: &&String| {
        jobs.iter().any(|job| job.target == **target && job.last_run.last_sync > 0)
    };
    if targets.iter().all(has_arrived) {
        changes.extend(spare.cloned().map(Change::Remove));
    }
    changes
}

/// The time of the newest replication snapshot of each dataset, from the lines that `zfs list` prints.
pub fn last_syncs(listing: &str) -> BTreeMap<&str, i64> {
    let mut newest: BTreeMap<&str, i64> = BTreeMap::new();
    for (dataset, snapshot) in listing
        .lines()
        .filter_map(|line| line.split_whitespace().next()?.split_once("@__replicate_"))
    {
        let seconds =
            snapshot.trim_end_matches('_').rsplit('_').next().and_then(|it| it.parse::<i64>().ok());
        let held = newest.entry(dataset.rsplit('/').next().unwrap_or(dataset)).or_default();
        *held = seconds.unwrap_or_default().saturating_mul(1000).max(*held);
    }
    newest
}

#[cfg(test)]
mod tests {
    use super::*;

    fn planned(config: &str, node: &str, nodes: &[&str]) -> Vec<Change> {
        let jobs = seen_from(node, parse(config).remove(&Vmid::MIN).unwrap_or_default());
        let states =
            serde_json::from_str(r#"{"100": {"local/b": {"last_sync": 5, "fail_count": 0}}}"#)
                .unwrap();
        let jobs = with_last_runs(jobs, Vmid::MIN, &states);
        let nodes = nodes.iter().map(|it| (*it).to_owned()).collect();
        let wanted = pb::Replication { nodes, schedule: "*/15".into(), rate: String::new() };
        changes(Vmid::MIN, node, &jobs, Some(&wanted))
    }

    #[test]
    fn only_drover_s_jobs_are_changed_and_another_s_serves() {
        let config = "local: 100-0\n\ttarget b\n\tschedule 2:00\n\nlocal: 100-1\n\ttarget c\n\n\
                      local: 100-3\n\tcomment drover\n\ttarget d\n";
        assert_eq!(
            planned(config, "a", &["a", "b", "e"]),
            [Change::Create { id: "100-2".into(), target: "e".into() }]
        );
        assert_eq!(planned(config, "a", &["a", "c"]), [], "c has no replica yet");
        let found = planned(config, "a", &["a", "b"]);
        assert!(matches!(&found[..], [Change::Remove(job)] if job.id == "100-3"), "{found:?}");
    }

    #[test]
    fn a_job_that_has_yet_to_turn_round_is_as_good_as_turned() {
        let config = "local: 100-0\n\tcomment drover\n\ttarget b\n\tsource a\n";
        assert_eq!(planned(config, "b", &["a", "b"]), []);
    }

    #[test]
    fn a_replica_is_as_old_as_its_newest_replication_snapshot() {
        let listing = "rpool/data/vm-100-disk-0@__replicate_100-0_1700000900__\t7\t1700000901\n\
                       rpool/data/vm-100-disk-0@__replicate_100-1_1700000000__\nrpool/data/vm-101-disk-0@daily\n";
        assert_eq!(last_syncs(listing), [("vm-100-disk-0", 1_700_000_900_000)].into());
    }
}
