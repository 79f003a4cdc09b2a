//! Whether a command may go ahead.

use std::collections::BTreeSet;

use drover_proto::pb;

use super::args::Consent;
use super::outcome::{Error, Exit};
use super::terminal;

/// Never given by an answer at a prompt.
const BY_FLAG_ONLY: [&str; 2] = ["delete-data", "delete-snapshots"];

pub fn needs(actions: &[pb::Action]) -> BTreeSet<&str> {
    actions.iter().flat_map(|action| &action.needs).map(String::as_str).collect()
}

pub fn deletes_snapshots(consents: &[String]) -> bool {
    consents.iter().any(|consent| consent == "delete-snapshots")
}

pub fn allow_flag(needs: &BTreeSet<&str>) -> String {
    format!("--allow {}", mildest_first(needs).join(","))
}

fn mildest_first<'a>(needs: &BTreeSet<&'a str>) -> Vec<&'a str> {
    let mut needs = Vec::from_iter(needs.iter().copied());
    needs.sort_by_key(|&need| (need != "restart", need != "replace"));
    needs
}

#[derive(Debug, PartialEq, Eq)]
enum Verdict {
    Go,
    Ask,
    /// Only the whole word will do.
    AskInFull,
    NeedsYes,
    NeedsAllow,
}

fn decide(missing: &BTreeSet<&str>, yes: bool, can_ask: bool) -> Verdict {
    match (missing.is_empty(), yes, can_ask) {
        (true, true, _) => Verdict::Go,
        (true, false, true) => Verdict::Ask,
        (true, false, false) => Verdict::NeedsYes,
        (false, false, true) if !BY_FLAG_ONLY.iter().any(|it| missing.contains(it)) => {
            Verdict::AskInFull
        }
        (false, ..) => Verdict::NeedsAllow,
    }
}

/// Asks if it must, and gives what the coordinator may be told is allowed.
/// `implied` is consent that lies in the command itself, once `--yes` confirms it.
pub async fn obtain(
    needs: &BTreeSet<&str>,
    implied: Option<&str>,
    consent: &Consent,
) -> Result<Vec<String>, Error> {
    let can_ask = terminal::can_ask();
    let mut allowed: BTreeSet<&str> = consent.allow.iter().map(String::as_str).collect();
    allowed.extend(implied.filter(|_| consent.yes || !can_ask));
    let missing = needs - &allowed;
    let agreed = match decide(&missing, consent.yes, can_ask) {
        Verdict::Go => true,
        Verdict::Ask => matches!(terminal::ask("Go ahead? [y/N]").await.as_str(), "y" | "yes"),
        Verdict::AskInFull => {
            let what = mildest_first(&missing).join(" and ");
            terminal::ask(&format!("This will {what} VMs. Type `yes` to go ahead:")).await == "yes"
        }
        Verdict::NeedsYes => {
            return Err(withheld("there is no terminal to ask on", "add --yes"));
        }
        Verdict::NeedsAllow => {
            return Err(lacking(&missing, !consent.yes && !can_ask));
        }
    };
    if !agreed {
        return Err(withheld("the answer was not `yes`", ""));
    }
    Ok(allowed.union(needs).map(|&need| need.to_owned()).collect())
}

pub fn lacking(missing: &BTreeSet<&str>, also_yes: bool) -> Error {
    let what = mildest_first(missing).join(", ");
    let yes = if also_yes { "--yes " } else { "" };
    withheld(&format!("this needs consent to {what}"), &format!("add {yes}{}", allow_flag(missing)))
}

pub fn stale() -> Error {
    let message = "what was shown is out of date; nothing was changed";
    Error::new(Exit::Held, "Stale", message, "run the command again to see what it would do now")
}

fn withheld(why: &str, hint: &str) -> Error {
    Error::new(Exit::Held, "ConsentMissing", format!("{why}; nothing was changed"), hint)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn harmless_work_needs_yes_or_an_answer() {
        let none = BTreeSet::new();
        assert_eq!(decide(&none, true, false), Verdict::Go);
        assert_eq!(decide(&none, false, true), Verdict::Ask);
        assert_eq!(decide(&none, false, false), Verdict::NeedsYes);
    }

    #[test]
    fn yes_alone_allows_nothing_disruptive() {
        let delete = BTreeSet::from(["delete"]);
        assert_eq!(decide(&delete, true, true), Verdict::NeedsAllow);
        assert_eq!(decide(&delete, true, false), Verdict::NeedsAllow);
        assert_eq!(decide(&delete, false, false), Verdict::NeedsAllow);
        assert_eq!(decide(&delete, false, true), Verdict::AskInFull);
    }

    #[test]
    fn no_answer_erases_a_kept_disk() {
        let missing = BTreeSet::from(["delete", "delete-data"]);
        assert_eq!(decide(&missing, false, true), Verdict::NeedsAllow);
    }
}
