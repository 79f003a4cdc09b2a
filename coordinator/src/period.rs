//! A length of time as people write it, such as `90s`, `4h` or `14d`.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::Deserialize;

const DAY: u32 = 86_400;
const MAX_DAYS: u32 = 3650;

/// In seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Period(pub u32);

impl Period {
    pub const RULE: &str = "write a number and a unit, from 1s to 3650d, as in 30m, 4h or 14d";

    /// Rounded up, so that time that is left never shows as none.
    pub fn from_ms(ms: i64) -> Self {
        Self(ms.max(0).unsigned_abs().div_ceil(1000).try_into().unwrap_or(u32::MAX))
    }

    pub fn ms(self) -> i64 {
        i64::from(self.0) * 1000
    }

    /// Without the seconds of more than an hour, or the minutes of more than a day.
    pub fn rounded(self) -> Self {
        let unit = match self.0 {
            DAY.. => 3600,
            3600.. => 60,
            _ => 1,
        };
        Self(self.0.saturating_add(unit / 2) / unit * unit)
    }
}

/// At least one, and with no upper limit of its own.
pub fn seconds_in(text: &str) -> Option<u32> {
    let days_are_24_hours = jiff::SpanRelativeTo::days_are_24_hours();
    let duration =
        text.parse::<jiff::Span>().and_then(|it| it.to_duration(days_are_24_hours)).ok()?;
    u32::try_from(duration.as_secs()).ok().filter(|seconds| *seconds > 0)
}

/// A bare number is refused: taken for seconds, `expires: 14` would delete a VM at once.
impl FromStr for Period {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        seconds_in(text).filter(|seconds| *seconds <= MAX_DAYS * DAY).map(Self).ok_or(Self::RULE)
    }
}

impl TryFrom<String> for Period {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Period> for Duration {
    fn from(period: Period) -> Self {
        Self::from_secs(period.0.into())
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = self.0;
        let parts =
            [(all / DAY, 'd'), (all % DAY / 3600, 'h'), (all % 3600 / 60, 'm'), (all % 60, 's')];
        let mut shown =
            parts.iter().filter(|(count, unit)| *count > 0 || (all == 0 && *unit == 's'));
        shown.try_for_each(|(count, unit)| write!(f, "{count}{unit}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_could_mean_a_much_shorter_time_is_refused() {
        for text in ["14", "1M", "1mo", "P1M", "1y", "0s", "-2d", "2d ago", "3651d", ""] {
            assert_eq!(text.parse::<Period>(), Err(Period::RULE), "{text}");
        }
    }

    #[test]
    fn a_period_reads_back_as_it_is_shown() {
        for (text, shown) in
            [("90s", "1m30s"), ("2w", "14d"), ("36 hours", "1d12h"), ("1d1s", "1d1s")]
        {
            let period: Period = text.parse().unwrap();
            assert_eq!((period.to_string().as_str(), shown.parse()), (shown, Ok(period)));
        }
        assert_eq!(Period::from_ms(14_399_001).rounded().to_string(), "4h");
        assert_eq!(Period::from_ms(-5).to_string(), "0s");
    }
}
