//! The errors and warnings that Terraform shows.

use super::wire::Diagnostic;
use super::wire::diagnostic::Severity;

pub type Result<T> = std::result::Result<T, Diagnostics>;

#[derive(Debug, Default)]
pub struct Diagnostics(pub Vec<Diagnostic>);

impl Diagnostics {
    pub fn error(summary: impl ToString, detail: impl ToString) -> Self {
        Self(vec![one(Severity::Error, summary, detail)])
    }

    pub fn warn(&mut self, summary: impl ToString, detail: impl ToString) {
        self.0.push(one(Severity::Warning, summary, detail));
    }

    /// Takes in the errors of a result that has any.
    pub fn keep<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|errors| self.0.extend(errors.0)).ok()
    }

    /// Terraform fills a detail's lines into paragraphs, unless they are indented.
    pub fn verbatim(text: &str) -> String {
        Vec::from_iter(text.trim_matches('\n').lines().map(|line| format!("  {line}"))).join("\n")
    }
}

impl FromIterator<Self> for Diagnostics {
    fn from_iter<I: IntoIterator<Item = Self>>(all: I) -> Self {
        Self(all.into_iter().flat_map(|it| it.0).collect())
    }
}

fn one(severity: Severity, summary: impl ToString, detail: impl ToString) -> Diagnostic {
    Diagnostic {
        severity: severity.into(),
        summary: summary.to_string(),
        detail: detail.to_string(),
    }
}
