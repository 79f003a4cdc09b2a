//! The clock that expiry counts by. It counts only time that is known to have passed, so setting a
//! machine's date moves nothing.

use std::sync::LazyLock;

use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// Where the kernel does not tell, each run of the coordinator counts as a boot.
static BOOT: LazyLock<String> = LazyLock::new(|| {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .unwrap_or_else(|_| format!("{} {}", std::process::id(), drover_proto::now_ms()))
});

/// One reading. It is stored only while a VM has an expiry.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Clock {
    pub elapsed_ms: i64,
    boot: String,
    uptime_ms: i64,
    /// The date then, only to show deadlines by.
    date_ms: i64,
}

impl Clock {
    /// The reading now. From a reading of another boot or machine, it goes on where that one stood.
    pub fn now(&self) -> Self {
        let uptime = clock_gettime(ClockId::CLOCK_BOOTTIME).map(std::time::Duration::from);
        let uptime_ms = uptime.ok().and_then(|it| it.as_millis().try_into().ok());
        self.at(BOOT.trim(), uptime_ms.unwrap_or(self.uptime_ms), drover_proto::now_ms())
    }

    fn at(&self, boot: &str, uptime_ms: i64, date_ms: i64) -> Self {
        let passed =
            if boot == self.boot { uptime_ms.saturating_sub(self.uptime_ms).max(0) } else { 0 };
        Self {
            elapsed_ms: self.elapsed_ms.saturating_add(passed),
            boot: boot.to_owned(),
            uptime_ms,
            date_ms,
        }
    }

    /// The date, in whole seconds, at which it will read `elapsed_ms`.
    pub fn date_of(&self, elapsed_ms: i64) -> i64 {
        self.date_ms.saturating_add(elapsed_ms.saturating_sub(self.elapsed_ms)) / 1000 * 1000
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const YEAR_MS: i64 = 365 * 86_400_000;

    #[test]
    fn only_the_uptime_of_one_boot_counts() {
        let first = Clock::default().at("a", 5_000, 0);
        let jumped = first.at("a", 8_000, YEAR_MS);
        let rebooted = jumped.at("b", YEAR_MS, 2 * YEAR_MS);
        let set_back = rebooted.at("b", YEAR_MS + 1_000, 0);
        let readings = [&first, &jumped, &rebooted, &set_back].map(|it| it.elapsed_ms);
        assert_eq!(readings, [0, 3_000, 3_000, 4_000]);
        assert_eq!(jumped.date_of(10_000), YEAR_MS + 7_000);
    }
}
