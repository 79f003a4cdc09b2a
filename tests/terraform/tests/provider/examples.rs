//! The examples and the manual, run as they are written.

use std::fs;

use drover_e2e::repository;
use serde_json::json;

use crate::Workspace;

fn read(path: &str) -> String {
    fs::read_to_string(repository().join(path)).unwrap()
}

/// The page's block of this language that holds `part`.
fn block(page: &str, language: &str, part: &str) -> String {
    let blocks = page.split("```").filter_map(|it| it.strip_prefix(language)?.strip_prefix('\n'));
    blocks.into_iter().find(|it| it.contains(part)).unwrap().to_owned()
}

#[test]
#[cfg_attr(not(tofu), ignore = "needs tofu on the path")]
fn a_fleet_is_made_grown_replaced_mended_and_destroyed() {
    let main = read("examples/terraform/web/main.tf");
    assert_eq!(block(&read("docs/terraform.md"), "hcl", "required_providers"), main);
    let tf = Workspace::of_file(&main);
    let (bed, vars) = (&tf.bed, |text: &str| tf.bed.write("terraform.tfvars", text));
    bed.image("debian.qcow2", 64);
    bed.image("newer.qcow2", 64);

    tf.apply().ok().says(r#"+ "web-3" = "create""#).says("4 added");
    assert_eq!(tf.records(), ["192.0.2.50", "192.0.2.51", "192.0.2.52"]);
    tf.assert_no_changes();

    vars("servers = 4");
    tf.apply().ok().says("Plan: 1 to add, 1 to change, 0 to destroy");
    assert_eq!((tf.records().len(), bed.status().len()), (4, 4));

    let first = bed.status()[0].vmid;
    let disk = || bed.guest(first).volume("scsi0").to_owned();
    let old_disk = disk();
    let replace = "servers = 4\nimage = \"./newer.qcow2\"\n";
    vars(replace);
    tf.apply().exits(1).says("Fleet prod needs consent to replace").says(&old_disk);
    assert_eq!((disk(), bed.boots(first)), (old_disk.clone(), 1));
    vars(&format!("{replace}allow = [\"replace\"]"));
    let replaced = tf.apply().ok().says(r#""web-1" = "replace: image"#);
    replaced.says(&format!("\"web-1: {old_disk}\"")).says("Plan: 0 to add, 1 to change");
    assert_ne!(disk(), old_disk);

    bed.qm("pve1", &["stop", &first.to_string()]).ok();
    tf.run(&["plan", "-detailed-exitcode", "-out=saved"])
        .exits(2)
        .says("drift: status stopped -> running");
    tf.run(&["apply", "saved"]).ok();
    assert!(bed.process_of(first).is_some());
    tf.assert_no_changes();

    let last_disk = disk();
    fs::remove_file(bed.path("newer.qcow2")).unwrap();
    tf.run(&["destroy", "-auto-approve", "-refresh=false"])
        .ok()
        .says(&last_disk)
        .says("5 destroyed");
    assert_eq!((bed.status().len(), tf.instances().len()), (0, 0));
    assert_eq!(bed.leftovers(), [""; 0]);
}

const WINDOWS: &str = "bios: ovmf
boot: order=ide0
cpu: host
efidisk0: local-lvm:base-9000-disk-0,efitype=4m,size=4M
ide0: local-lvm:base-9000-disk-1,size=40G
machine: pc-q35-8.1
name: WS-template
net0: e1000=BC:24:11:12:34:56,bridge=vmbr0
ostype: win11
template: 1
tpmstate0: local-lvm:base-9000-disk-2,size=4M,version=v2.0
";

fn windows_clones_boot_as(template: &str) -> Workspace {
    let tf = Workspace::of_file(&read("examples/terraform/windows-clones/main.tf"));
    tf.bed.place("pve1", 9000, template);
    tf.apply().ok();
    assert_eq!(
        tf.run(&["output", "-json", "vmids"]).json(),
        json!({"WindowsTofu-0": 700, "WindowsTofu-1": 701})
    );
    let source = tf.bed.guest(9000);
    for vmid in [700, 701] {
        let clone = tf.bed.guest(vmid);
        for key in ["bios", "boot", "cpu", "machine", "ostype"] {
            assert_eq!(clone.get(key).unwrap(), source.get(key).unwrap());
        }
        for key in ["ide0", "efidisk0", "tpmstate0"] {
            assert!(
                clone.volume(key).starts_with(&format!("local-lvm:vm-{vmid}-")),
                "{}",
                clone.text
            );
        }
        assert_eq!((clone.get("cores"), clone.get("memory")), (Some("4"), Some("8192")));
    }
    tf
}

#[test]
#[cfg_attr(not(tofu), ignore = "needs tofu on the path")]
fn the_windows_clones_keep_firmware_bus_and_cpu() {
    windows_clones_boot_as(WINDOWS);
}

#[test]
#[cfg(tofu)]
#[ignore = "needs ../shared"]
fn shared_data_windows_clones_are_the_fleet_of_that_file() {
    use drover_e2e::shared;
    let tf =
        windows_clones_boot_as(&fs::read_to_string(shared("fleets/WS-template.conf")).unwrap());
    tf.bed
        .drover(&["plan", "--check", shared("fleets/windows-clones.yaml").to_str().unwrap()])
        .ok();
}

#[test]
#[cfg_attr(not(tofu), ignore = "needs tofu on the path")]
fn another_tool_s_vm_is_adopted_and_imported_without_a_restart() {
    let tf = Workspace::with("");
    let bed = &tf.bed;
    bed.qm(
        "pve1",
        &["create", "120", "--name", "web-1", "--tags", "web", "--scsi0", "local-lvm:1"],
    )
    .ok();
    bed.qm("pve1", &["start", "120"]).ok();
    let page = read("docs/comparison.md");
    let commands = block(&page, "sh", "--out prod.yaml");
    let adopt = commands.lines().find_map(|line| line.strip_prefix("drover ")).unwrap();
    bed.drover(&[Vec::from_iter(adopt.split(' ')), vec!["--yes"]].concat()).ok();

    let found = block(&read("docs/terraform.md"), "hcl", "drover_vms");
    tf.write(&(block(&page, "hcl", "import") + &found)).apply().ok().says("1 imported, 0 added");
    tf.assert_no_changes();
    let instances = tf.instances();
    let vms = &instances["drover_fleet.prod"]["vms"];
    assert_eq!((&vms["web-1"]["vmid"], &vms["web-1"]["phase"]), (&json!(120), &json!("Ready")));
    assert_eq!(instances["drover_vms.prod"]["vms"], *vms);
    assert_eq!(bed.boots(120), 1);

    tf.run(&["state", "rm", "drover_fleet.prod"]).ok();
    for id in ["*", "prod/web-1", "web-1", "absent"] {
        tf.run(&["import", "drover_fleet.prod", id]).exits(1).says("There is no fleet");
    }
    tf.run(&["import", "drover_fleet.prod", "prod"]).ok();
    assert_eq!(tf.instances()["drover_fleet.prod"]["vms"], *vms);
}
