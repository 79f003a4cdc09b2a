//! Gets the operator's consent, from `--yes` and `--allow` or at a prompt.

use drover_client::{Allow, Consent, Consents};

use super::args::RunOptions;
use super::render::text::printable;
use super::{Error, Reason, Result, Session, terminal};

/// The consents that only `--allow` gives, and never an answer at a prompt.
const BY_FLAG_ONLY: [Allow; 2] = [Allow::DeleteData, Allow::DeleteSnapshots];

#[derive(Debug, PartialEq, Eq)]
enum Decision {
    Proceed,
    Ask,
    /// Only the whole word `yes` will do.
    AskInFull,
    NeedsYes,
    NeedsAllow,
}

fn decide(missing: &Consents, yes: bool, can_prompt: bool) -> Decision {
    let needs_flag = BY_FLAG_ONLY.iter().any(|it| missing.contains(&Consent::Known(*it)));
    match (missing.is_empty(), yes, can_prompt) {
        (true, true, _) => Decision::Proceed,
        (true, false, true) => Decision::Ask,
        (true, false, false) => Decision::NeedsYes,
        (false, false, true) if !needs_flag => Decision::AskInFull,
        (false, ..) => Decision::NeedsAllow,
    }
}

/// Prompts if it must, and gives what the coordinator may be told is allowed.
/// `implied` is the consent that the command itself stands for, once `--yes` confirms it.
pub async fn obtain(
    needs: &Consents,
    implied: Option<Allow>,
    run: &RunOptions,
) -> Result<Consents> {
    if run.allow.contains(&Allow::SkipHooks) {
        terminal::stderr("note: no hook runs for this command, as `--allow skip-hooks` says");
    }
    let implied = implied.filter(|_| run.yes || !terminal::can_prompt());
    let allowed: Consents = run.allow.iter().copied().chain(implied).map(Consent::Known).collect();
    ask(needs - &allowed, run.yes).await?;
    Ok(&allowed | needs)
}

/// The same for `node lost`, where a wrong answer costs more than any consent says.
pub async fn obtain_for_lost_node(
    session: &Session,
    node: &str,
    needs: &Consents,
    run: &RunOptions,
) -> Result<Consents> {
    let node = printable(node);
    session.preview(&format!(
        "drover cannot check that {node} is off. If it still runs any of these VMs, each will run\n\
         twice, and its disks on shared storage will be corrupted.\n"
    ));
    let allowed: Consents = run.allow.iter().copied().map(Consent::Known).collect();
    match decide(&(needs - &allowed), run.yes, terminal::can_prompt()) {
        Decision::Ask | Decision::AskInFull => {
            let agreed =
                terminal::prompt(&format!("Type `yes` if {node} is powered off, to go ahead:"))
                    .await
                    == "yes";
            let refusal = || {
                Error::new(
                    Reason::CONSENT_MISSING,
                    "the answer was not `yes`; nothing was changed",
                    "",
                )
            };
            agreed.then(|| &allowed | needs).ok_or_else(refusal)
        }
        _ => obtain(needs, None, run).await,
    }
}

/// For work that disrupts no VM.
pub async fn confirm(yes: bool) -> Result<()> {
    ask(Consents::new(), yes).await
}

async fn ask(missing: Consents, yes: bool) -> Result<()> {
    let refuse = |why, hint| {
        Err(Error::new(Reason::CONSENT_MISSING, format!("{why}; nothing was changed"), hint))
    };
    let can_prompt = terminal::can_prompt();
    let agreed = match decide(&missing, yes, can_prompt) {
        Decision::Proceed => true,
        Decision::Ask => matches!(terminal::prompt("Go ahead? [y/N]").await.as_str(), "y" | "yes"),
        Decision::AskInFull => {
            let what = Consent::names(&missing).join(" and ");
            terminal::prompt(&format!("This will {what} VMs. Type `yes` to go ahead:")).await
                == "yes"
        }
        Decision::NeedsYes => return refuse("there is no terminal to ask on", "add --yes"),
        Decision::NeedsAllow => return Err(Error::consent_missing(missing, !yes && !can_prompt)),
    };
    if agreed { Ok(()) } else { refuse("the answer was not `yes`", "") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn harmless_work_needs_yes_or_an_answer() {
        let none = Consents::new();
        assert_eq!(decide(&none, true, false), Decision::Proceed);
        assert_eq!(decide(&none, false, true), Decision::Ask);
        assert_eq!(decide(&none, false, false), Decision::NeedsYes);
    }

    #[test]
    fn yes_alone_allows_nothing_disruptive() {
        let delete = Consents::from([Consent::Known(Allow::Delete)]);
        assert_eq!(decide(&delete, true, true), Decision::NeedsAllow);
        assert_eq!(decide(&delete, true, false), Decision::NeedsAllow);
        assert_eq!(decide(&delete, false, false), Decision::NeedsAllow);
        assert_eq!(decide(&delete, false, true), Decision::AskInFull);
    }

    #[test]
    fn no_answer_erases_a_kept_disk() {
        let missing = Consents::from([Allow::Delete, Allow::DeleteData].map(Consent::Known));
        assert_eq!(decide(&missing, false, true), Decision::NeedsAllow);
    }
}
