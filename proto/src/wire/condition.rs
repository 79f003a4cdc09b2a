//! The milestones that a guest's report records, as Kubernetes conditions do.

use crate::pb;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Created,
    Configured,
    Started,
    Ready,
}

impl Condition {
    /// As stored, sent and shown in JSON.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Created => "Created",
            Self::Configured => "Configured",
            Self::Started => "Started",
            Self::Ready => "Ready",
        }
    }
}

impl pb::Report {
    /// Unset until the condition has been true once.
    pub fn condition(&self, condition: Condition) -> Option<&pb::Condition> {
        self.conditions.iter().find(|held| held.r#type == condition.name())
    }

    pub fn is(&self, condition: Condition) -> bool {
        self.condition(condition).is_some_and(|held| held.status)
    }

    /// Keeps the time of a condition whose status stays the same.
    pub fn set_condition(&mut self, condition: Condition, status: bool, now_ms: i64) {
        let new = pb::Condition { r#type: condition.name().to_owned(), status, since_ms: now_ms };
        match self.conditions.iter_mut().find(|held| held.r#type == new.r#type) {
            Some(held) if held.status != status => *held = new,
            None if status => self.conditions.push(new),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_condition_dates_from_its_last_change() {
        let mut report = pb::Report::default();
        report.set_condition(Condition::Started, false, 1);
        assert_eq!(report.condition(Condition::Started), None);
        for (status, now_ms, since_ms) in [(true, 2, 2), (true, 3, 2), (false, 4, 4)] {
            report.set_condition(Condition::Started, status, now_ms);
            assert_eq!(
                report.conditions,
                [pb::Condition { r#type: "Started".into(), status, since_ms }]
            );
            assert_eq!(report.is(Condition::Started), status);
        }
    }
}
