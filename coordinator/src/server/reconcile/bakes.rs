//! Ends each bake: its VM is deleted whatever came of it, and those that waited are told of a failure.

use crate::images::ImageStore;
use crate::server::images::fetch;
use crate::server::prelude::*;

/// For one bake at a time, since two may concern the same records.
pub fn changes(images: &ImageStore, records: &Records) -> Vec<Change> {
    let has_ended = |it: &&GuestRecord| it.is_baking() && !it.is_being_built();
    let Some(baker) = records.restless().find(has_ended) else { return Vec::new() };
    let image = baker.baked_image().and_then(|key| records.images.get(key));
    let mut changes = match image.map(|image| (image, images.get(&image.key))) {
        Some((image, Some(stored))) => fetch::arrived(records, &image.key, &stored),
        // An earlier leader has taken the image, so the node sends it again.
        Some(_) if baker.has_succeeded() => return vec![baker.revised(Goal::Present)],
        Some((image, None)) => failed(images, records, baker, image),
        None => Vec::new(),
    };
    changes.push(baker.revised(Goal::Absent));
    changes
}

fn failed(
    images: &ImageStore,
    records: &Records,
    baker: &GuestRecord,
    image: &ImageRecord,
) -> Vec<Change> {
    let cause = baker.verdict.as_ref().or(baker.failure());
    let is_cancelled = baker.goal == Goal::Cancelled && baker.verdict.is_none();
    let failure = match cause {
        _ if is_cancelled => {
            let message = format!("baking {} was cancelled", image.name);
            Failure::new(Reason::Cancelled, message, "`drover apply` bakes it")
        }
        Some(cause) => Failure {
            message: format!("baking {} on {} failed: {cause}", image.name, baker.driver),
            hint: without_retry(&cause.hint),
            ..cause.clone()
        },
        None => {
            let message = format!("the VM that was baking {} is gone", image.name);
            Failure::new(Reason::GuestFailed, message, "`drover apply` bakes it")
        }
    };
    let mut waiting = fetch::waiting_bases(images, records);
    waiting.retain(|base| base.base_image() == Some(&image.key));
    let fleet = baker.fleet().and_then(|name| records.fleets.get(name));
    match fleet.filter(|_| waiting.is_empty() && !is_cancelled).cloned() {
        Some(mut fleet) => {
            fleet.failed_bakes.push(failure);
            vec![Change::PutFleet(fleet)]
        }
        None => waiting.iter().map(|base| base.given_up(failure.clone())).collect(),
    }
}

/// The hint of a VM that is about to be deleted, and so has no logs and cannot be retried.
fn without_retry(hint: &str) -> String {
    let hint = hint.replace("`drover logs`", "Proxmox's task log");
    let retry = hint
        .split_once("`drover retry")
        .and_then(|(before, rest)| Some((before, rest.split_once('`')?.1)));
    match retry {
        Some((before, after)) => format!("{before}`drover apply`{after}"),
        None => hint,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hint_names_the_command_that_bakes_again() {
        assert_eq!(
            without_retry("free space, then run `drover retry f/x`."),
            "free space, then run `drover apply`."
        );
        assert_eq!(
            without_retry("`drover logs` shows the tasks; run `drover retry` then"),
            "Proxmox's task log shows the tasks; run `drover apply` then"
        );
        assert_eq!(without_retry("see `pvecm status`"), "see `pvecm status`");
    }
}
