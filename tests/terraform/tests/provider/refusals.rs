//! Wrong input fails the plan, and secrets stay out of what Terraform keeps.

use std::fs;

use drover_e2e::Ran;

use crate::{Workspace, lab};

#[test]
#[cfg_attr(not(tofu), ignore = "needs tofu on the path")]
fn a_plan_fails_with_the_path_of_each_error() {
    let groups =
        r#"a = { memroy = "1G" }, b = { template = "silver" }, c = { storage = "nowhere" }"#;
    let tf = Workspace::with(&lab(groups, ""));
    let refused =
        tf.run(&["plan"]).exits(1).says("at: groups.a.memroy").says("did you mean `memory`?");
    refused.says("at: groups.b.template").says("at: groups.c.storage");

    tf.write(&lab("web = {}", "\"everything\""))
        .run(&["validate"])
        .exits(1)
        .says("The consents are restart");
    let elsewhere =
        "provider \"drover\" { config = \"absent.toml\" }\n".to_owned() + &lab("web = {}", "");
    tf.write(&elsewhere)
        .run(&["plan"])
        .exits(1)
        .says("absent.toml")
        .says("the provider's `config`");
    assert_eq!(tf.bed.status().len(), 0);
}

#[test]
#[cfg_attr(not(tofu), ignore = "needs tofu on the path")]
fn a_secret_is_taken_only_by_reference_and_is_kept_nowhere() {
    let with = |password| {
        lab(&format!("web = {{ cloud_init = {{ user = \"ops\", password = {password} }} }}"), "")
    };
    let tf = Workspace::with(&with("\"hush-1\""));
    let refused =
        tf.run(&["validate"]).exits(1).says("groups.web.cloud_init.password holds a secret");
    assert!(!format!("{refused:?}").contains("hush"), "{refused:?}");

    tf.write(&with("{ env = \"OPS_PASSWORD\" }"));
    let run = |args: &[&str]| Ran::of(tf.command(args).env("OPS_PASSWORD", "hush-2")).ok().stdout;
    let mut kept = [&["plan", "-out=saved"][..], &["show", "-json", "saved"], &["apply", "saved"]]
        .map(run)
        .concat();
    kept += &fs::read_to_string(tf.bed.path("terraform.tfstate")).unwrap();
    assert!(kept.contains("OPS_PASSWORD") && !kept.contains("hush"), "{kept}");
    assert!(tf.bed.guest(700).get("cipassword").is_some());
}

#[test]
#[cfg_attr(not(tofu), ignore = "needs tofu on the path")]
fn fleets_of_one_run_share_vmids_and_addresses() {
    let fleets = lab("web = { count = 2 }", "").replace("= \"lab\"", "= \"lab-${count.index}\"");
    let fleets = fleets.split("resource \"terraform_data\"").next().unwrap().replacen(
        '{',
        "{\n  count = 3",
        1,
    );
    let tf = Workspace::with(
        &(fleets
            + "data \"drover_vms\" \"all\" {\n target = \"lab-*\"\n depends_on = [drover_fleet.lab]\n}"),
    );
    tf.apply().ok();
    tf.assert_no_changes();
    let instances = tf.instances();
    let vms = instances["drover_vms.all"]["vms"].as_object().unwrap();
    let distinct =
        |key| std::collections::HashSet::<_>::from_iter(vms.values().map(|vm| &vm[key])).len();
    assert_eq!((distinct("vmid"), distinct("ips")), (6, 6));
    assert_eq!(vms["lab-2/web-1"], instances["drover_fleet.lab[2]"]["vms"]["web-1"]);
}
