//! Ending what runs in a sandbox, as a crash would.

use std::fs;
use std::path::PathBuf;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::{Bed, Site};

impl Bed {
    /// Ends everything on a node, and loses what its agent had not synced. The agent stays down.
    pub fn power_cut(&self, node: &str) {
        self.fault(&["power-cut", "--node", node]);
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
        for file in self.journals(node) {
            let kept = without_unsynced_tail(&fs::read(&file).unwrap());
            // The machine under the sandbox has not restarted, so the journal is made to say that it has.
            fs::write(&file, String::from_utf8_lossy(&kept).replace(boot.trim(), "earlier"))
                .unwrap();
        }
    }

    /// The journal files of a node's agent, one per guest.
    pub fn journals(&self, node: &str) -> Vec<PathBuf> {
        let files = fs::read_dir(self.on(node, "var/lib/drover-agent/journal")).unwrap();
        let paths = files.map(|file| file.unwrap().path());
        paths.filter(|path| path.extension().is_some_and(|end| end == "jsonl")).collect()
    }

    /// The live commands and workers of this sandbox, each with its title.
    pub fn processes(&self) -> Vec<(u32, String)> {
        let register = fs::read_dir(self.dir().join("run/processes")).unwrap();
        let live = |name: String| {
            let (pid, ticks) = name.split_once('-')?;
            let title = fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
            let pid = pid.parse().ok()?;
            (Site::stat(pid, 22)? == ticks).then_some((pid, title))
        };
        register.filter_map(|entry| live(entry.ok()?.file_name().into_string().ok()?)).collect()
    }

    /// Kills the process if it is one of this sandbox's.
    pub fn kill(&self, pid: u32) -> bool {
        self.processes().iter().any(|(own, _)| *own == pid)
            && kill(Pid::from_raw(pid.try_into().unwrap()), Signal::SIGKILL).is_ok()
    }
}

/// Up to the last synced line, and half of the line after it.
fn without_unsynced_tail(journal: &[u8]) -> Vec<u8> {
    let mut lines: Vec<&[u8]> = journal.split(|byte| *byte == b'\n').collect();
    let synced = lines.iter().rposition(|line| line.starts_with(br#"{"synced":true"#));
    let whole = synced.unwrap_or(0) + 1;
    let torn = lines.get(whole).map(|line| &line[..line.len() / 2]);
    lines.truncate(whole);
    lines.extend(torn);
    lines.join(&b'\n')
}

#[test]
fn a_power_cut_keeps_what_was_synced_and_tears_the_next_line() {
    let (yes, no) = ("\n{\"synced\":true}", "\n{\"synced\":false}");
    let cut = without_unsynced_tail([no, yes, no, no].concat().as_bytes());
    assert_eq!(String::from_utf8(cut).unwrap(), [no, yes, "\n{\"synced"].concat());
}
