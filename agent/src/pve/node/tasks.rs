//! The node's task lists and task logs.

use std::path::PathBuf;

use super::Node;
use crate::pve::Upid;
use crate::pve::files::read_tail;

impl Node {
    pub fn tasks_dir(&self) -> PathBuf {
        self.path("/var/log/pve/tasks")
    }

    pub fn task_log(&self, task: &Upid) -> PathBuf {
        self.tasks_dir().join(format!("{:X}", task.started % 16)).join(task.to_string())
    }

    /// Its last MiB.
    pub(crate) fn read_task_log(&self, task: &Upid) -> std::io::Result<String> {
        read_tail(&self.task_log(task), 1 << 20)
    }

    /// Those that run, and the last few that ended.
    pub fn active_tasks(&self) -> Vec<Upid> {
        self.tasks_in("active")
    }

    /// Oldest first. `since` is in seconds.
    pub fn tasks_since(&self, since: i64) -> Vec<Upid> {
        let mut tasks: Vec<Upid> =
            ["index.1", "index", "active"].iter().flat_map(|list| self.tasks_in(list)).collect();
        tasks.retain(|task| task.started >= since);
        tasks.sort_by_key(|task| (task.started, task.start_ticks, task.pid));
        tasks.dedup();
        tasks
    }

    fn tasks_in(&self, list: &str) -> Vec<Upid> {
        let text =
            self.read(format!("/var/log/pve/tasks/{list}")).ok().flatten().unwrap_or_default();
        text.lines().filter_map(|line| line.split(' ').next()?.parse().ok()).collect()
    }
}
