//! Runs `drover`, and tells the oracle what was planned and consented to.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::oracle::{Consent, Promise, Reach};
use crate::plan::{self, IN_PROSE, text};
use crate::scene::Print;
use crate::step::{Allow, Order, Verb, word};
use crate::world::{Taken, World};

fn command_line(order: &Order, node: &str, detach: bool) -> String {
    let allow = match order.allow {
        Allow::Nothing => "",
        Allow::Yes => "--yes",
        Allow::Restart => "--yes --allow restart",
        Allow::Replace => "--yes --allow restart,replace",
        Allow::Delete => "--yes --allow restart,replace,delete",
        Allow::All if *IN_PROSE => "--yes --allow restart,replace,delete,delete-data",
        Allow::All => "--yes --allow restart,replace,delete,delete-data,delete-snapshots",
    };
    let (yes, detach) = (allow.get(..5).unwrap_or_default(), if detach { "--detach" } else { "" });
    let target = order.vm.map_or("f".to_owned(), |vm| format!("f/g-{vm}"));
    let only = |flag: &str| order.vm.map(|vm| format!("{flag} g-{vm}")).unwrap_or_default();
    match order.verb {
        Verb::Apply => format!("apply fleet.yaml {} {allow} {detach} --json", only("--target")),
        Verb::Roll => format!("replace {target} --rolling {allow} {detach} --json"),
        Verb::Scale => {
            format!("scale f/g {} {} {allow} {detach} --json", order.size, only("--remove"))
        }
        Verb::Extend => format!("extend {target} 2d {allow} --json"),
        Verb::Recover => format!("recover fleet.yaml {yes} --json"),
        Verb::Prune => format!("image prune {yes} --json"),
        Verb::Doctor if yes.is_empty() => "doctor --json".to_owned(),
        Verb::Doctor => "doctor --fix --json".to_owned(),
        Verb::Move => {
            let storage =
                order.storage.map(|it| format!("--storage {}", word(&it))).unwrap_or_default();
            format!("move {target} {storage} --relax {allow} {detach} --json")
        }
        Verb::Drain => format!("node drain {node} --relax {allow} {detach} --json"),
        Verb::Return => format!("node uncordon {node} --return --relax {allow} {detach} --json"),
        Verb::Lost => format!("node lost {node} --powered-off --relax {allow} {detach} --json"),
        Verb::Rebalance => format!("rebalance {allow} {detach} --json"),
        verb => format!("{} {target} {allow} {detach} --json", word(&verb)),
    }
}

/// The least consent under which an action may erase what it names, whatever its own `needs` says.
fn least_consent(verb: Verb, action: &Value, after_cancel: bool) -> Allow {
    match (verb, text(action, "kind")) {
        (Verb::Apply, "delete" | "change" | "restart" | "stop" | "start")
            if !needs_only_replace(action) =>
        {
            Allow::Delete
        }
        (Verb::Apply, "retry") if *IN_PROSE => Allow::Yes,
        (Verb::Apply, _) => Allow::Replace,
        (Verb::Lost, "replace") => Allow::Replace,
        (Verb::Scale, _) => Allow::Delete,
        (Verb::Retry, _) if after_cancel => Allow::Replace,
        _ => Allow::Yes,
    }
}

/// Such an action carries on a replace.
fn needs_only_replace(action: &Value) -> bool {
    let needs =
        |what: &str| action["needs"].as_array().is_some_and(|all| all.contains(&what.into()));
    needs("replace") && !needs("delete")
}

fn items<'a>(reply: &'a Value, key: &str) -> &'a [Value] {
    reply[key].as_array().map_or(&[], Vec::as_slice)
}

impl World {
    pub fn order(&mut self, order: &Order) -> Taken {
        // These have no `--detach`, and would wait for the end of the trouble.
        let waits = matches!(order.verb, Verb::Recover | Verb::Prune | Verb::Doctor);
        let is_new = matches!(
            order.verb,
            Verb::Move
                | Verb::Drain
                | Verb::Return
                | Verb::Lost
                | Verb::Rebalance
                | Verb::Restart
                | Verb::Roll
                | Verb::Scale
                | Verb::Extend
        );
        if !self.trouble.has_coordinator()
            || waits && !self.trouble.is_over()
            || is_new && *IN_PROSE
        {
            return Ok(false);
        }
        let traps = self.trouble.is_over() && !waits;
        let until = order.until.as_ref().filter(|_| traps).map(|it| self.set_pauses(it, order.nth));
        let failing = order.failing.as_ref().filter(|_| traps).and_then(|it| it.split_once(':'));
        if let Some((verb, point)) = failing {
            self.bed.fault(&["fail", verb, "it went wrong", "--at", point]);
        }
        if order.verb == Verb::Retry && !self.cancelled.is_empty() {
            // A cancel may have come too late, or have met only a VM whose turn had not come.
            let vms = self.bed.status();
            let is_cancelled = |vmid: &u32| {
                vms.iter().any(|vm| vm.vmid == *vmid && vm.reason.as_deref() == Some("Cancelled"))
            };
            self.cancelled.retain(is_cancelled);
        }
        self.bed.write("fleet.yaml", self.desk.file.text(&self.net));
        self.look()?;

        let (before, was_at_rest) = (self.assignments(), self.is_at_rest());
        if order.verb == Verb::Drain {
            self.vacated = self.stricken_node();
        }
        let recovers = order.verb == Verb::Lost && self.trouble.is_only(&self.vacated);
        let detach = until.is_some() || !(self.trouble.is_over() || recovers);
        let ran = self.drover(&command_line(order, &self.vacated, detach));
        assert!(ran.code.is_some(), "the command never ended:\n{}", ran.stderr);
        let reply = ran.json();
        self.note(&reply);
        let ordered = self.grant(order, &reply);
        let has_succeeded = |vm: &&Value| matches!(text(vm, "phase"), "Ready" | "Stopped");
        self.succeeded =
            items(&reply, "vms").iter().filter(has_succeeded).filter_map(plan::vmid).collect();
        if order.verb == Verb::Apply && reply.get("actions").is_some() {
            let reach = if failing.is_some() { Reach::Store } else { Reach::Node };
            self.note_applied(order, &reply, was_at_rest, reach);
        } else if order.verb == Verb::Apply && ran.code == Some(2) {
            self.desk.note_refused();
        }

        let paused = ordered && until.as_ref().is_some_and(|it| self.await_pause(it, order.nth));
        if paused {
            self.count("commands paused at a point");
        } else if until.is_some() || failing.is_some() {
            self.bed.fault(&["clear"]);
        }
        if !self.trouble.is_over() {
            self.expire_where_heard(&before)?;
        } else if was_at_rest && ran.code != Some(4) {
            self.come_to_rest()?;
        } else {
            self.settle()?;
        }
        Ok(ordered || reply.get("errors").is_some() || waits)
    }

    fn note(&mut self, reply: &Value) {
        for error in items(reply, "errors") {
            self.diary.push(format!("    {}: {}", text(error, "reason"), text(error, "message")));
        }
        match items(reply, "errors").first().map(|error| text(error, "reason")) {
            Some("ConsentMissing") => self.count("commands refused for lack of consent"),
            Some(_) => self.count("commands refused otherwise"),
            None => {}
        }
        for action in items(reply, "actions") {
            if text(action, "kind") == "move" {
                self.count("VMs moved");
            } else if text(action, "why").contains("rebuilt from its source") {
                self.count("VMs rebuilt from a lost node");
            }
            let erases = items(action, "erases")
                .iter()
                .map(|it| format!("{} ({})", text(it, "volume"), text(it, "role")));
            let [kind, name, why] = ["kind", "name", "why"].map(|key| text(action, key));
            self.diary
                .push(format!("    {kind} {name}: {why}; erases {:?}", Vec::from_iter(erases)));
        }
        for vm in items(reply, "vms") {
            let [name, phase, message] = ["name", "phase", "message"].map(|key| text(vm, key));
            self.diary.push(format!("    {name} is {phase} {message}"));
        }
    }

    /// Whether the command has taken on any work.
    fn grant(&mut self, order: &Order, reply: &Value) -> bool {
        let consents = order.allow > Allow::Nothing;
        let data = order.allow == Allow::All;
        for item in
            items(reply, "images").iter().chain(items(reply, "findings")).filter(|_| consents)
        {
            let prints = plan::named_by(item, &self.oracle);
            // Both commands wait for their work, so no later order need void this.
            self.oracle.grant(Consent { vmid: 0, prints, data: false, revert: false });
            self.oracle.void(|vmid| vmid == 0);
        }
        for action in items(reply, "actions") {
            let Some(vmid) = plan::vmid(action) else { continue };
            let mut prints = plan::named_by(action, &self.oracle);
            let later = self.note_expiry(order, action, vmid);
            prints.retain(|print| !later.contains(print));
            if order.allow < least_consent(order.verb, action, self.cancelled.contains(&vmid)) {
                prints.clear();
            }
            let carries_on = order.verb == Verb::Retry || *IN_PROSE && action["kind"] == "retry";
            let data = data || carries_on && self.oracle.valid_for(vmid).is_some_and(|it| it.data);
            // An amendment changes only drover's record, and gives the node no new order.
            if action["kind"] != "amend" {
                self.oracle.void(|other| other == vmid);
                self.oracle.expire(|other| other == vmid && !self.busy.contains(&vmid));
                self.cancelled.remove(&vmid);
                self.cancelled.extend((order.verb == Verb::Cancel).then_some(vmid));
            }
            if action["kind"] != "amend" || !prints.is_empty() {
                self.oracle.grant(Consent {
                    vmid,
                    prints,
                    data,
                    revert: action["kind"] == "revert",
                });
            }
            self.busy.insert(vmid);
        }
        !items(reply, "actions").is_empty()
    }

    /// Gives the fingerprints that the action names only for when its VM expires.
    fn note_expiry(&mut self, order: &Order, action: &Value, vmid: u32) -> BTreeSet<Print> {
        let later = plan::named_for_expiry(action, &self.oracle);
        let now = plan::named_by(action, &self.oracle);
        let expiries = &mut self.oracle.expiries;
        let is_new = action["kind"] == "create" || !self.oracle.scene.configs.contains_key(&vmid);
        let has_lifetime = items(action, "changes").iter().any(|it| it["field"] == "expires");
        expiries.end(|other| {
            other == vmid && (has_lifetime || (is_new && action.get("expires").is_some()))
        });
        match order.verb {
            Verb::Extend => expiries.extend(vmid),
            _ if action.get("expires").is_some()
                && (order.allow >= Allow::Delete || order.verb == Verb::Scale) =>
            {
                expiries.agree(vmid, now)
            }
            Verb::Replace | Verb::Roll if self.succeeded.contains(&vmid) => expiries.close(vmid),
            _ => {}
        }
        later
    }

    /// `binding` is false where a VM may have been left out, as on a silent node.
    fn note_applied(&mut self, order: &Order, reply: &Value, binding: bool, reach: Reach) {
        self.desk.note_applied();
        let file = &self.desk.file;
        let names = |keep| {
            BTreeSet::from_iter(
                file.disks.iter().filter(|(_, it)| it.keep == keep).map(|(name, _)| word(name)),
            )
        };
        let unkept = if order.allow == Allow::All { names(false) } else { BTreeSet::new() };
        for vm in items(reply, "vms") {
            let (Some(vmid), Some(index)) = (plan::vmid(vm), vm["index"].as_u64()) else {
                continue;
            };
            if order.vm.is_some_and(|only| u64::from(only) != index + 1) {
                continue;
            }
            self.oracle.lift(vmid, file.protect, &unkept);
            let is_deleted = items(reply, "actions")
                .iter()
                .any(|it| it["kind"] == "delete" && it["vmid"] == vmid);
            if binding && if file.scaled { !is_deleted } else { index < file.count.into() } {
                self.oracle.promise(
                    vmid,
                    Promise { keep: names(true), protect: file.protect },
                    reach,
                );
            }
        }
    }
}
