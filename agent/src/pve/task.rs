//! Proxmox's tasks: their ids, and what their logs say.

use std::fmt;
use std::str::FromStr;

use drover_proto::{Size, pb};

use super::ProcessId;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Upid {
    text: String,
    pub pid: i32,
    pub start_ticks: u64,
    pub started: i64,
    pub kind: String,
    /// The VMID; for a clone, its source's.
    pub id: String,
}

impl FromStr for Upid {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let ["UPID", _node, pid, ticks, started, kind, id, _user, ""] =
            text.split(':').collect::<Vec<_>>()[..]
        else {
            return Err(());
        };
        // It becomes a file name.
        if text.contains(['/', '\0']) {
            return Err(());
        }
        Ok(Self {
            text: text.to_owned(),
            pid: i32::from_str_radix(pid, 16).map_err(drop)?,
            start_ticks: u64::from_str_radix(ticks, 16).map_err(drop)?,
            started: u32::from_str_radix(started, 16).map_err(drop)?.into(),
            kind: kind.to_owned(),
            id: id.to_owned(),
        })
    }
}

impl fmt::Display for Upid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl Upid {
    /// Its worker, if the task is of this boot.
    pub fn worker(&self) -> ProcessId {
        ProcessId::of_this_boot(self.pid, self.start_ticks)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// With or without warnings.
    Ok,
    Error(String),
}

const MAX_WARNINGS: usize = 12;
/// Enough to reach back to an error past the lines of a rollback.
const RECENT_LINES: usize = 40;
const MAX_LINE_BYTES: usize = 2000;
/// How a live migration announces its next disk, and then the VM's memory.
const NEXT_COPY: [&str; 2] = [": start migration to nbd:", "starting online/live migration"];

/// What a task's log has said so far, in bounded memory.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LogReader {
    line: Vec<u8>,
    /// Bytes of the disks before the one being copied.
    earlier_disks: u64,
    disk: Option<pb::Progress>,
    pub verdict: Option<Verdict>,
    pub warnings: Vec<String>,
    /// The last lines that were not progress.
    pub recent: Vec<String>,
}

impl LogReader {
    pub fn feed(&mut self, bytes: &[u8]) {
        for byte in bytes {
            if matches!(byte, b'\n' | b'\r') {
                let line = std::mem::take(&mut self.line);
                self.read_line(String::from_utf8_lossy(&line).trim());
            } else if self.line.len() < MAX_LINE_BYTES {
                self.line.push(*byte);
            }
        }
    }

    /// Over all disks so far, so it never falls.
    pub fn progress(&self) -> Option<pb::Progress> {
        self.disk.map(|disk| pb::Progress {
            done_bytes: self.earlier_disks.saturating_add(disk.done_bytes),
            total_bytes: self.earlier_disks.saturating_add(disk.total_bytes),
        })
    }

    fn finish_copy(&mut self) {
        if let Some(copy) = self.disk.as_mut().map(std::mem::take) {
            self.earlier_disks =
                self.earlier_disks.saturating_add(copy.total_bytes.max(copy.done_bytes));
        }
    }

    fn read_line(&mut self, line: &str) {
        if NEXT_COPY.iter().any(|words| line.contains(words)) {
            self.finish_copy();
        }
        if let Some(now) = transferred(line).or_else(|| copied(line)).or_else(|| memory_sent(line))
        {
            if self.disk.is_some_and(|before| now.done_bytes < before.done_bytes) {
                self.finish_copy();
            }
            self.disk = Some(now);
        } else if line == "TASK OK" || line.starts_with("TASK WARNINGS: ") {
            self.verdict = Some(Verdict::Ok);
        } else if let Some(message) = line.strip_prefix("TASK ERROR: ") {
            self.verdict = Some(Verdict::Error(message.to_owned()));
        } else if !line.is_empty() {
            let warning =
                line.strip_prefix("WARN: ").filter(|_| self.warnings.len() < MAX_WARNINGS);
            self.warnings.extend(warning.map(str::to_owned));
            if self.recent.len() == RECENT_LINES {
                self.recent.remove(0);
            }
            self.recent.push(line.to_owned());
        }
    }
}

/// `transferred 256.0 MiB of 1.0 GiB (25.00%)`. The percentage has more digits than the amount.
fn transferred(line: &str) -> Option<pb::Progress> {
    let (_, rest) = line.split_once("transferred ")?.1.split_once(" of ")?;
    let (total, rest) = rest.split_once(" (")?;
    let total = Size::parse(total, Size::BYTE).ok()?.0;
    let hundredths = Size::parse(rest.split_once('%')?.0, Size(100)).ok()?.0.min(10_000);
    let done = u128::from(total) * u128::from(hundredths) / 10_000;
    Some(pb::Progress { done_bytes: done.try_into().ok()?, total_bytes: total })
}

/// `transferred 1.2 GiB of 4.0 GiB VM-state, 110.0 MiB/s`. Pages that change are sent again, so the first may pass the second.
fn memory_sent(line: &str) -> Option<pb::Progress> {
    let (done, rest) = line.split_once("transferred ")?.1.split_once(" of ")?;
    let [done, total] =
        [done, rest.split_once(" VM-state")?.0].map(|it| Size::parse(it, Size::BYTE).ok());
    Some(pb::Progress { done_bytes: done?.min(total?).0, total_bytes: total?.0 })
}

/// What `dd` prints in a migration: `1048576 bytes (1.0 MB, 1.0 MiB) copied, 1 s, 1.0 MB/s`.
fn copied(line: &str) -> Option<pb::Progress> {
    let (before, _) =
        line.split_once(" bytes (").filter(|(_, after)| after.contains(") copied"))?;
    Some(pb::Progress { done_bytes: before.rsplit(' ').next()?.parse().ok()?, total_bytes: 0 })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(text: &str) -> LogReader {
        let mut reader = LogReader::default();
        reader.feed(text.as_bytes());
        reader
    }

    #[test]
    fn a_upid_names_its_worker_and_its_log() {
        let task: Upid =
            "UPID:n1:000004D2:100000000:6500000B:qmclone:9000:root@pam:".parse().unwrap();
        assert_eq!((task.pid, task.start_ticks, task.id.as_str()), (1234, 1 << 32, "9000"));
        let node = crate::pve::Node::named("/".as_ref(), "n1".parse().unwrap()).unwrap();
        assert!(node.task_log(&task).starts_with("/var/log/pve/tasks/B"));
        assert!("UPID:n1:1:1:1:x:/../../../etc/shadow:u:".parse::<Upid>().is_err());
    }

    #[test]
    fn progress_adds_up_over_disks() {
        let reader = read(
            "transferred 1.0 GiB of 1.0 GiB (100.00%)\ncreate full clone\ntransferred 0.0 B of 4.0 GiB (0.00%)\n\
             transferred 1.0 GiB of 4.0 GiB (25.00%)\ntransferred 2.0 GiB of 4.",
        );
        assert_eq!(
            reader.progress(),
            Some(pb::Progress { done_bytes: 2 << 30, total_bytes: 5 << 30 })
        );
        assert_eq!(reader.verdict, None);
    }

    #[test]
    fn warnings_are_success() {
        let reader = read("WARN: iothread is only valid with virtio disk\nTASK WARNINGS: 1\n");
        assert_eq!(reader.verdict, Some(Verdict::Ok));
        assert_eq!(reader.warnings, ["iothread is only valid with virtio disk"]);
        assert_eq!(
            read("\nTASK ERROR: no space\n").verdict,
            Some(Verdict::Error("no space".into()))
        );
    }

    proptest! {
        #![proptest_config(crate::pve::seeded())]

        #[test]
        fn progress_never_falls_however_the_log_is_cut(
            lines in prop::collection::vec("transferred 1 B of [0-9]{1,3}\\.[0-9] [KMG]iB \\([0-9]{1,3}\\.[0-9]{2}%\\)|\\PC{0,30}", 0..20),
            piece in 1_usize..40,
        ) {
            let text = lines.join("\n");
            let (mut reader, mut done) = (LogReader::default(), 0);
            for bytes in text.as_bytes().chunks(piece) {
                reader.feed(bytes);
                let now = reader.progress().unwrap_or_default();
                prop_assert!(done <= now.done_bytes && now.done_bytes <= now.total_bytes);
                done = now.done_bytes;
            }
            prop_assert_eq!(reader, read(&text));
        }
    }
}
