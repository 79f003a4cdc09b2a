//! Faults of every kind at once, from a seed. See docs/reliability.md.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod proxy;
mod storm;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use drover_e2e::{KEPT_DATA, Picture, Site};
use storm::Storm;

const FLEET: &str = "
version: 1
fleet: f
vmids: 700-799
groups:
  db:
    image: ./a.qcow2
    nodes: [pve1]
    storage: local-lvm
    disk: 2G
    pool: lab
    data_disks: [{name: data, size: 1G, keep: true}]
    cloud_init: {user: ops, packages: [htop]}
  copy: {template: golden, nodes: [pve2]}
  web: {image: ./a.qcow2, nodes: [pve2], storage: nfs, ha: true}
";

struct Phase {
    fleet: String,
    command: &'static str,
    faults: usize,
}

fn phases() -> Vec<Phase> {
    let apply = "apply fleet.yaml --allow restart,replace";
    // `db` is replaced, and `copy` restarted.
    let changed = FLEET.replacen("a.qcow2", "b.qcow2", 1).replace("golden,", "golden, cores: 3,");
    vec![
        Phase { fleet: FLEET.into(), command: apply, faults: 9 },
        Phase { fleet: changed.clone(), command: apply, faults: 7 },
        Phase { fleet: changed, command: "destroy f --allow delete-data", faults: 3 },
    ]
}

fn site(preloaded: bool) -> Site {
    let mut site = Site::up(2, preloaded);
    site.template(9000, "local-lvm", &[]);
    site
}

impl Phase {
    fn begin(&self, site: &Site) {
        site.write("fleet.yaml", &self.fleet);
        site.drover(&Vec::from_iter(self.command.split(' ').chain(["--yes", "--detach"]))).ok();
    }
}

/// Writes to the data disks when they are new, and checks them from then on.
fn keep_data(site: &Site, kept: &mut Vec<(u32, String)>) {
    if kept.is_empty() {
        *kept = site.data_disks();
        assert_eq!(kept.len(), 1);
        kept.iter().for_each(|(vmid, key)| site.write_to_disk(*vmid, key, KEPT_DATA));
    } else if !site.status().is_empty() {
        site.assert_data_kept(kept);
    }
}

fn calm_run() -> Vec<Picture> {
    let (site, mut kept) = (site(true), Vec::new());
    let picture = |phase: &Phase| {
        phase.begin(&site);
        assert!(site.settle().iter().all(|vm| vm.phase == "Ready"));
        keep_data(&site, &mut kept);
        site.picture_at_rest()
    };
    phases().iter().map(picture).collect()
}

fn survives(seed: u64, pictures: &[Picture]) -> bool {
    let mut story = Vec::new();
    let run = AssertUnwindSafe(|| {
        let (mut storm, mut kept) =
            (Storm::over(site(seed.is_multiple_of(2)), seed, &mut story), Vec::new());
        for (phase, picture) in phases().iter().zip(pictures) {
            storm.story.push(phase.command.to_owned());
            phase.begin(&storm.site);
            storm.blow(phase.faults);
            storm.mend(|site| phase.begin(site));
            keep_data(&storm.site, &mut kept);
            storm.site.assert_looks_like(picture);
        }
    });
    let survived = catch_unwind(run).is_ok();
    if survived {
        eprintln!("ok seed {seed}");
    } else {
        eprintln!("FAILED seed {seed}:\n  {}", story.join("\n  "));
    }
    survived
}

/// `DROVER_CHAOS` lists seeds and ranges of them: `1-200` or `7,31`.
#[test]
fn the_fleet_survives() {
    let wanted = std::env::var("DROVER_CHAOS").unwrap_or_else(|_| "1-4".into());
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        first.parse::<u64>().unwrap()..=last.parse().unwrap()
    };
    let seeds: Vec<u64> = wanted.split(',').flat_map(range).collect();
    assert!(!seeds.is_empty(), "DROVER_CHAOS names no seed");
    let (pictures, seeds) = (calm_run(), Mutex::new(seeds.into_iter()));
    let next = || seeds.lock().unwrap().next();
    let lane =
        || Vec::from_iter(std::iter::from_fn(next).filter(|seed| !survives(*seed, &pictures)));
    let failed = std::thread::scope(|scope| {
        [scope.spawn(lane), scope.spawn(lane)].map(|lane| lane.join().unwrap()).concat()
    });
    assert_eq!(failed, [0; 0], "these seeds failed");
}
