//! Asks the node's own `qm` which values it takes, and its QEMU which version it is.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use drover_proto::options::{Class, classify_on_node};
use drover_proto::pb;

use super::{Call, Node, Runner};

/// One call tries one value of each key. The values that are left after this long wait for the next plan.
const TIME_FOR_OPTIONS: Duration = Duration::from_secs(3);
const CALL_LIMIT: Duration = Duration::from_secs(10);
const MAX_REMEMBERED: usize = 20_000;

/// The keys that drover sets itself, and whose values a fleet file still words.
const OWN_KEYS: [&str; 4] = ["cpu", "machine", "net0", "hostpci0"];

/// What has been learnt since the node's packages last changed.
#[derive(Default)]
pub struct Schema(tokio::sync::Mutex<Learnt>);

#[derive(Default)]
struct Learnt {
    packages_ms: Option<i64>,
    qemu_version: Option<String>,
    /// A refusal is not kept, as its cause may be mended, like a CPU model that is not defined.
    accepted: BTreeSet<(String, String)>,
}

impl Schema {
    /// QEMU's version, and those of `options` that `qm` refuses.
    pub async fn ask(
        &self,
        node: &Node,
        runner: &Runner,
        options: &[pb::QmOption],
    ) -> (String, Vec<pb::RefusedOption>) {
        let packages_ms = node.modified_ms(&node.path("/var/lib/dpkg/status")).ok();
        let mut learnt = self.0.lock().await;
        if learnt.packages_ms != packages_ms || learnt.accepted.len() > MAX_REMEMBERED {
            *learnt = Learnt { packages_ms, ..Learnt::default() };
        }
        if learnt.qemu_version.is_none() {
            let output = runner.query(&Call::qemu_version(), CALL_LIMIT).await.unwrap_or_default();
            let version = output.split_whitespace().skip_while(|word| *word != "version").nth(1);
            learnt.qemu_version = Some(version.unwrap_or_default().to_owned());
        }
        let mut open = BTreeSet::from_iter(
            options.iter().filter(|it| may_try(it)).map(|it| (it.key.clone(), it.value.clone())),
        );
        open.retain(|option| !learnt.accepted.contains(option));
        let (mut refused, began) = (Vec::new(), Instant::now());
        while !open.is_empty() && began.elapsed() < TIME_FOR_OPTIONS {
            let batch = BTreeMap::from_iter(open.iter().cloned());
            let answer =
                runner.query(&Call::try_options().options(batch.clone()), CALL_LIMIT).await;
            let Some(Verdict { mut why, is_complete }) =
                answer.err().and_then(|it| Verdict::of(&it, &batch))
            else {
                break;
            };
            for (key, value) in batch {
                let why = why.remove(&key);
                if why.is_some() || is_complete {
                    open.remove(&(key.clone(), value.clone()));
                }
                match why {
                    Some(why) => refused
                        .push(pb::RefusedOption { option: Some(pb::QmOption { key, value }), why }),
                    None if is_complete => _ = learnt.accepted.insert((key, value)),
                    None => {}
                }
            }
        }
        (learnt.qemu_version.clone().unwrap_or_default(), refused)
    }
}

/// Some of `qm`'s options do something before they are checked, such as reading a file.
fn may_try(pb::QmOption { key, value }: &pb::QmOption) -> bool {
    OWN_KEYS.contains(&key.as_str())
        || matches!(classify_on_node(key, value), Class::Plain | Class::ReachesHost)
}

#[derive(Debug, PartialEq)]
struct Verdict {
    /// By key.
    why: BTreeMap<String, String>,
    /// `qm` has looked at the values. It does not if it meets a name that it does not know.
    is_complete: bool,
}

impl Verdict {
    /// `None` for an error of any other kind.
    fn of(error: &str, tried: &BTreeMap<String, String>) -> Option<Self> {
        let (mut why, mut is_complete) = (BTreeMap::new(), false);
        for line in error.lines() {
            if let Some((_, key)) = line.split_once("Unknown option: ") {
                why.insert(key.trim().to_owned(), "`qm` has no such option".to_owned());
            } else if let Some((path, text)) = line.split_once(": ") {
                let (key, part) = path.split_once('.').unwrap_or((path, ""));
                is_complete |= key == "vmid";
                let text =
                    if part.is_empty() { text.to_owned() } else { format!("{part}: {text}") };
                // A property string's line only says that a more telling one follows, or has gone before.
                if !(text.ends_with("format error") && why.contains_key(key)) {
                    why.insert(key.to_owned(), text.trim().to_owned());
                }
            }
        }
        why.retain(|key, _| tried.contains_key(key));
        (is_complete || !why.is_empty()).then_some(Self { why, is_complete })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(error: &str) -> Option<(Vec<String>, bool)> {
        let tried = ["ostype", "net0", "turbo"].map(|key| (key.to_owned(), String::new())).into();
        let verdict = Verdict::of(error, &tried)?;
        Some((
            verdict.why.iter().map(|(key, why)| format!("{key} {why}")).collect(),
            verdict.is_complete,
        ))
    }

    #[test]
    fn each_refusal_goes_to_its_key_and_no_other_error_counts() {
        let error = "`qm set` failed: 400 Parameter verification failed.\nnet0: invalid format - format error\n\
                     net0.foo: property is not defined\n\nvmid: invalid format\nqm set <vmid> [OPTIONS]";
        assert_eq!(verdict(error), Some((vec!["net0 foo: property is not defined".into()], true)));
        let unknown = verdict("`qm set` failed: Unknown option: turbo\n400 unable to parse option");
        assert_eq!(unknown, Some((vec!["turbo `qm` has no such option".into()], false)));
        assert_eq!(verdict("`qm set` failed: ipcc_send_rec[1] failed: Connection refused"), None);
    }
}
