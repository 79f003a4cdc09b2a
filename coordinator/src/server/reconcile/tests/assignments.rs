use super::*;
use crate::server::reconcile::assignments::Desired;

fn assignment(bed: &Bed, name: &str, sent: Option<&pb::Assignment>) -> Option<pb::Assignment> {
    let supply = |base: &GuestRecord| (*base.name == *"fetched").then(pb::ImageSupply::default);
    Desired::of(&bed.records, &Vec::from_iter(bed.records.guests.values()), supply)
        .if_changed(&node(name), sent)
}

fn ordered(bed: &Bed, name: &str) -> BTreeSet<String> {
    assignment(bed, name, None).unwrap().orders.into_iter().map(|order| order.name).collect()
}

#[test]
fn a_node_gets_the_orders_it_drives_and_the_snippets_of_its_cluster() {
    let snippet = pb::Snippet { storage: "local".into(), content: "digest".into() };
    let cloud_init = Some(pb::CloudInit { user_data: Some(snippet.clone()), ..Default::default() });
    let settings = Some(pb::Settings { cloud_init, ..Default::default() });
    let bed = Bed::of([
        vm("web", 1).with(|it| it.recipe.settings = settings),
        vm("web", 2).with(|it| it.driver = node("pve2").name),
        vm("web", 3).with(|it| it.cluster = "far".parse().unwrap()),
    ]);
    assert_eq!(ordered(&bed, "pve1"), ["web-1".to_owned()].into());
    assert_eq!(assignment(&bed, "pve2", None).unwrap().snippets, [snippet]);
}

#[test]
fn an_import_is_ordered_only_once_its_image_can_be_read() {
    let bed = Bed::of([base("fetched"), base("lacking"), base("done").reported(State::Ready)]);
    assert_eq!(ordered(&bed, "pve1"), ["done", "fetched"].map(str::to_owned).into());
}

#[test]
fn an_assignment_is_sent_again_only_when_an_order_changes() {
    let is_resent = |edit: fn(&mut GuestRecord)| {
        let mut bed = Bed::of([vm("web", 1)]);
        let sent = assignment(&bed, "pve1", None);
        bed.edit("web-1", |it| it.with(edit));
        assignment(&bed, "pve1", sent.as_ref()).is_some()
    };
    assert!(!is_resent(|it| it.report = Some(report(it, State::Ready))));
    assert!(is_resent(|it| it.revise(Goal::Present)));
    assert!(is_resent(|it| it.consent = None));
    assert!(is_resent(|it| it.applied_protection = Some(pb::Protection::new(true, [], 1))));
    assert!(is_resent(|it| it.driver = node("pve2").name));
}

#[test]
fn a_vm_is_told_to_wait_until_the_groups_before_it_are_ready() {
    let elsewhere = vm("db", 1).with(|it| it.driver = node("pve2").name);
    let mut bed = Bed::of([vm("web", 1).after("db"), elsewhere]);
    let sent = assignment(&bed, "pve1", None).unwrap();
    assert_eq!(sent.orders[0].start_after, ["db"]);
    bed.report("db-1", State::Ready);
    assert_eq!(assignment(&bed, "pve1", Some(&sent)).unwrap().orders[0].start_after, NONE);
}
