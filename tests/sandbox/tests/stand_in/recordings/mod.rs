//! Replays recordings of the real `qm`, from `tests/sandbox/recordings`, and fails
//! on any difference. Process and `/proc/locks` listings are not compared; `faults` covers those.

mod format;
mod ve8;
mod ve9;

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal::{self, SIGKILL, SIGTERM};
use serde_json::Value;

use self::format::{Block, mask};
use crate::bed::{Bed, Ran, eventually, finish, is_alive, signal};

/// One folder of recordings, and what they leave unsaid.
struct Script {
    folder: &'static str,
    /// Of `drover-sandbox up`.
    options: &'static str,
    order: &'static [&'static str],
    /// What was done before a block, which is given with its scenario and number.
    prepare: fn(&Replay, &str, usize, &Block),
    reason_to_skip: fn(&str, usize, &Block) -> Option<&'static str>,
}

#[test]
fn the_stand_in_matches_ve_8() {
    replay(&ve8::SCRIPT);
}

#[test]
fn the_stand_in_matches_a_cluster_of_ve_9() {
    replay(&ve9::CLUSTER);
}

#[test]
fn the_stand_in_matches_ve_9_on_lvm_thin() {
    replay(&ve9::LVM_THIN);
}

fn replay(script: &Script) {
    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("recordings").join(script.folder);
    for entry in fs::read_dir(&dir).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        let known = name.strip_suffix(".txt").is_none_or(|it| script.order.contains(&it));
        assert!(known, "{name} has no place in the replay order");
    }
    let mut replay = Replay::new(script.options);
    let (mut replayed, mut skipped) = (0, 0);
    for scenario in script.order {
        let text = fs::read_to_string(dir.join(format!("{scenario}.txt"))).unwrap();
        for (number, block) in format::parse(&text).iter().enumerate() {
            replay.place = format!("{scenario}: $ {}", block.command);
            replay.node.clone_from(&block.node);
            (script.prepare)(&replay, scenario, number, block);
            if let Some(reason) = (script.reason_to_skip)(scenario, number, block) {
                eprintln!("skipped {:.90}: {reason}", replay.place);
                skipped += 1;
            } else {
                replay.block(scenario, number, block);
                replayed += 1;
            }
        }
    }
    eprintln!("{replayed} blocks replayed, {skipped} skipped");
    assert!(
        replay.differences.is_empty(),
        "{} differences:\n{}",
        replay.differences.len(),
        replay.differences.join("\n")
    );
    assert!(replayed > skipped);
}

struct Replay {
    bed: Bed,
    /// Where the block at hand ran.
    node: String,
    place: String,
    /// The last task that was interrupted.
    victim: String,
    differences: Vec<String>,
}

impl Replay {
    fn new(options: &str) -> Self {
        let (node, place, victim, differences) = Default::default();
        Self { bed: Bed::up(options), node, place, victim, differences }
    }

    fn root(&self) -> String {
        self.bed.path(&self.node).display().to_string()
    }

    fn path(&self, on_node: &str) -> PathBuf {
        self.bed.path(&self.node).join(on_node.trim_start_matches('/'))
    }

    fn compare(&mut self, what: &str, recorded: &str, seen: &str) {
        let (recorded, seen) = (mask(recorded), mask(&seen.replace(&self.root(), "")));
        if recorded != seen {
            self.differences.push(format!(
                "== {} [{what}]\n-- recorded\n{recorded}\n-- sandbox\n{seen}",
                self.place
            ));
        }
    }

    /// The recorded command, with every absolute path moved into the node.
    fn command(&self, block: &Block) -> Command {
        let localise = |word: String| match word {
            _ if word.starts_with('/') && word != "/pools" => {
                self.path(&word).display().to_string()
            }
            _ if word.starts_with("UPID:") => self.victim.clone(),
            _ if word.len() == 40 && word.contains('a') && hex::decode(&word).is_ok() => {
                let vmid = &block.words()[2];
                let config =
                    fs::read(self.path(&format!("/etc/pve/qemu-server/{vmid}.conf"))).unwrap();
                hex::encode(<sha1::Sha1 as sha1::Digest>::digest(config))
            }
            _ => word.replace("import-from=/", &format!("import-from={}/", self.root())),
        };
        let words: Vec<String> = block.words().into_iter().map(localise).collect();
        assert!(
            ["qm", "pvesm", "pvesh", "cat", "grep", "rm", "sha1sum"].contains(&words[0].as_str()),
            "{}",
            self.place
        );
        let (words, input) = match &words[..] {
            [words @ .., arrow, file] if arrow == "<" => (words, file.as_str()),
            words => (words, "/dev/null"),
        };
        let mut command = self.bed.command(&self.node, words);
        command.stdin(File::open(input).unwrap());
        command
    }

    fn task_logs(&self) -> Vec<PathBuf> {
        let folders = (0..16).map(|digit| self.path(&format!("/var/log/pve/tasks/{digit:X}")));
        folders
            .flat_map(|folder| fs::read_dir(folder).unwrap())
            .map(|entry| entry.unwrap().path())
            .collect()
    }

    fn new_task(&self, earlier: &[PathBuf]) -> Option<PathBuf> {
        self.task_logs().into_iter().find(|log| !earlier.contains(log))
    }

    fn block(&mut self, scenario: &str, number: usize, block: &Block) {
        let earlier = self.task_logs();
        let ran = match ve8::held_lock(scenario, number) {
            Some((path, released)) => self.run_against_lock(block, &path, released),
            None if number == 0 && scenario.contains("-sig") => {
                self.run_interrupted(scenario, block, &earlier)
            }
            None if scenario == "migrate-interrupted" && matches!(number, 1 | 2) => {
                self.run_cut_migration(block, if number == 1 { SIGTERM } else { SIGKILL })
            }
            None => self.command(block).output().unwrap().into(),
        };
        self.compare("success", &(block.exit == 0).to_string(), &ran.ok.to_string());
        self.compare("stdout", block.section("stdout"), &ran.stdout);
        self.compare("stderr", block.section("stderr"), &ran.stderr);
        let task = self.new_task(&earlier);
        let recorded =
            block.sections.iter().find_map(|(heading, _)| heading.strip_prefix("task log "));
        let name = |log: Option<&Path>| {
            log.map_or(String::new(), |log| log.file_name().unwrap().display().to_string())
        };
        self.compare("task", &name(recorded.map(Path::new)), &name(task.as_deref()));
        self.compare_state(block, task.as_deref(), false);
    }

    fn compare_state(&mut self, block: &Block, task: Option<&Path>, before_signal: bool) {
        let upid = task.map_or("no task", |log| log.file_name().unwrap().to_str().unwrap());
        for (heading, recorded) in &block.sections {
            if heading.ends_with(" before the signal") != before_signal {
                continue;
            }
            let seen = match heading.split(' ').collect::<Vec<_>>()[..] {
                ["task", ..] => {
                    task.map(|log| fs::read_to_string(log).unwrap()).unwrap_or_default()
                }
                [list @ ("active" | "index"), ..] => {
                    let text = self.bed.read(&format!("{}/var/log/pve/tasks/{list}", self.node));
                    text.lines().filter(|line| line.starts_with(upid)).collect()
                }
                ["config", vmid, "on", node] => {
                    self.bed.read(&format!("{node}/etc/pve/qemu-server/{vmid}.conf"))
                }
                ["config", vmid, ..] => self.bed.config(vmid.parse().unwrap()),
                ["volumes", vmid] => self.volumes(vmid, &self.node),
                ["volumes", vmid, "on", node] => self.volumes(vmid, node),
                ["stdout" | "stderr" | "processes" | "/proc/locks", ..] => continue,
                _ => panic!("{}: unknown section {heading}", self.place),
            };
            self.compare(heading, recorded, &seen);
        }
    }

    /// Those on shared storage count for the block's own node.
    fn volumes(&self, vmid: &str, node: &str) -> String {
        // A node mounts a shared storage when it first uses it.
        self.bed.on(node, "pvesm list shared");
        let root = self.bed.path(node);
        let storages = ["mnt/btr", "mnt/data", "mnt/other", "mnt/shared", "var/lib/vz"].into_iter();
        let storages = storages.filter(|storage| *storage != "mnt/shared" || node == self.node);
        let folders = Vec::from_iter(storages.map(|it| root.join(it).join("images").join(vmid)));
        let entries = folders.iter().filter_map(|folder| fs::read_dir(folder).ok()).flatten();
        let mut files: Vec<PathBuf> = entries.map(|entry| entry.unwrap().path()).collect();
        files.sort();
        let describe = |file: &PathBuf| {
            let output = Command::new("qemu-img")
                .args(["info", "-U", "--output=json"])
                .arg(file)
                .output()
                .unwrap();
            let info: Value = serde_json::from_slice(&output.stdout).unwrap();
            let backing = info["backing-filename"]
                .as_str()
                .map_or(String::new(), |name| format!(" backing={name}"));
            let (format, mode) =
                (info["format"].as_str().unwrap(), file.metadata().unwrap().mode() & 0o777);
            let path = file.strip_prefix(&root).unwrap().display();
            format!("/{path} {format} {} mode={mode:o}{backing}\n", info["virtual-size"])
        };
        files.iter().map(describe).collect()
    }

    fn run_against_lock(&self, block: &Block, path: &str, released: bool) -> Ran {
        let lock = File::options().create(true).append(true).open(self.path(path)).unwrap();
        lock.lock().unwrap();
        let mut child = self.command(block).spawn().unwrap();
        if !released {
            return finish(child);
        }
        let (mut pipe, mut stderr) = (BufReader::new(child.stderr.take().unwrap()), String::new());
        pipe.read_line(&mut stderr).unwrap();
        lock.unlock().unwrap();
        pipe.read_to_string(&mut stderr).unwrap();
        Ran { stderr, ..finish(child) }
    }

    /// The signal comes once the cloud-init volume has been sent, while the disk is on its way.
    fn run_cut_migration(&self, block: &Block, how: Signal) -> Ran {
        self.bed.fault("pause migrate copying");
        self.bed.fault("pause migrate copying");
        let child = self.command(block).spawn().unwrap();
        self.bed.paused("migrate copying");
        fs::remove_file(self.bed.path("faults/arrived/migrate.copying")).unwrap();
        let pids = self.bed.paused("migrate copying");
        let victims: &[&str] = if how == SIGKILL { &["qm", "worker", "pid"] } else { &["qm"] };
        victims.iter().for_each(|victim| signal(&pids[victim], how));
        let ran = finish(child);
        self.bed.fault("resume migrate copying");
        ran
    }

    fn run_interrupted(&mut self, scenario: &str, block: &Block, earlier: &[PathBuf]) -> Ran {
        let (verb, how) = scenario.split_once('-').unwrap();
        let place = format!("{verb} copying");
        self.bed.fault(&format!("pause {place}"));
        let child = self.command(block).spawn().unwrap();
        let pids = self.bed.paused(&place);
        let task = self.new_task(earlier).unwrap();
        eventually("the log has caught up", || {
            fs::read_to_string(&task).unwrap().contains("transferred")
        });
        self.victim = task.file_name().unwrap().display().to_string();
        self.compare_state(block, Some(&task), true);
        signal(&pids["qm"], if how == "sigterm" { SIGTERM } else { SIGKILL });
        if how == "sigkill-both" {
            signal(&pids["worker"], SIGKILL);
        }
        let ran = finish(child);
        self.bed.fault(&format!("resume {place}"));
        eventually("the worker and its copy are gone", || {
            !is_alive(&pids["worker"]) && !is_alive(&pids["pid"])
        });
        ran
    }
}
