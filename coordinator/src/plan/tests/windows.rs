//! User data and names of Windows VMs.

use drover_proto::pb;

use super::testbed::*;
use crate::plan::Plan;

const SCRIPT: &str = "#ps1_sysnative\necho 1\n";

fn windows_template(edit: impl FnOnce(&mut pb::Guest)) -> Testbed {
    let mut guest = pb::Guest { windows: true, ..template("nfs") };
    edit(&mut guest);
    Testbed::new(1).with("pve1", guest)
}

fn file(source: &str, data: &str) -> String {
    web(&format!("{source}, cloud_init: {{ password: hunter2, user_data: {data:?} }}"))
}

/// The file name or else the type of each part of the user data, and its text.
fn sent(plan: &Plan) -> Vec<(String, String)> {
    let init = plan.vm("web-1").recipe.cloud_init().unwrap();
    assert_eq!(plan.secrets[init.password.as_ref().unwrap()].expose(), "hunter2");
    assert_eq!(init.vendor_data, None);
    let message = plan.secrets[&init.user_data.as_ref().unwrap().content].expose();
    assert!(message.starts_with("Content-Type: multipart") && !message.contains("hunter2"));
    let part = |part: &mailparse::ParsedMail| {
        let name = part.get_content_disposition().params.remove("filename");
        let text = String::from_utf8(part.get_body_raw().unwrap()).unwrap();
        (name.unwrap_or_else(|| part.ctype.mimetype.clone()), text)
    };
    mailparse::parse_mail(message.as_bytes()).unwrap().subparts.iter().map(part).collect()
}

#[test]
fn a_script_arrives_beside_the_password_and_the_hostname() {
    let tagged = "<powershell>\necho 1\n</powershell>\n";
    let config = "#cloud-config\nusers: [{name: ada}]\n";
    for (data, name, text) in [
        (SCRIPT, "user-data-1.ps1", SCRIPT),
        ("#ps1\necho é\n", "user-data-1.ps1", "\u{FEFF}#ps1\necho é\n"),
        ("#ps1_x86\necho 1\n", "user-data-1", "#ps1_x86\necho 1\n"),
        ("REM CMD\necho 1\n", "user-data-1.cmd", "REM CMD\r\necho 1\r\n"),
        (tagged, "user-data-1", tagged),
        (config, "text/cloud-config", config),
    ] {
        let plan = windows_template(|_| ()).plan(&file("template: gold", data));
        let hostname = ("text/cloud-config".into(), "#cloud-config\nhostname: \"web-1\"\n".into());
        assert_eq!(sent(&plan), [hostname, (name.into(), text.into())]);
        assert_eq!(plan.warnings, []);
    }
    let image = format!("{IMAGE}, options: {{ ostype: win11 }}");
    assert_eq!(sent(&Testbed::new(1).plan(&file(&image, SCRIPT)))[1].1, SCRIPT);

    let mut bed = windows_template(|_| ());
    bed.apply(&file("template: gold", SCRIPT));
    assert_eq!(bed.plan(&file("template: gold", SCRIPT)).actions, []);
    let replaced = bed.plan(&file("template: gold, replace_on: [cloud_init]", config));
    let init = replaced.queued().version.recipe.cloud_init().unwrap();
    assert!(init.user_data.is_some() && init.vendor_data.is_none());
}

#[test]
fn what_would_miss_windows_is_reported() {
    let (gold, meta) = ("template: gold", ("meta".to_owned(), "local:snippets/m".to_owned()));
    for (bed, source, data, words) in [
        (windows_template(|it| it.windows = false), gold, SCRIPT, "has no such `ostype`"),
        (Testbed::new(1), IMAGE, SCRIPT, "has no such `ostype`"),
        (windows_template(|it| it.citype = "nocloud".into()), gold, SCRIPT, "`citype: nocloud`"),
        (windows_template(|it| it.snippets.extend([meta])), gold, SCRIPT, "in the metadata"),
        (windows_template(|_| ()), gold, "#include\nfile:///a\n", "would skip"),
        (windows_template(|_| ()), gold, "#cloud-config\nset_hostname: a", "two names"),
    ] {
        says(&bed.error(&file(source, data)).message, words);
    }
    let nocloud = parse(&file("template: gold, options: { citype: nocloud }", SCRIPT));
    says(&nocloud.errors[0].hint, "use `configdrive2`");

    let image = |options| file(&format!("{IMAGE}, options: {{ {options} }}"), "#cloud-config\n");
    says(&Testbed::new(1).plan(&image("ostype: win11")).warning().hint, "citype: configdrive2");
    assert_eq!(sent(&Testbed::new(1).plan(&image("ostype: win11, citype: configdrive2"))).len(), 2);
}

#[test]
fn names_that_agree_in_15_characters_are_warned_of() {
    let named = |name: &str| web(&format!("template: gold, count: 2, name: '{name}'"));
    let bed = windows_template(|_| ());
    let plan = bed.plan(&named("terminal-server-{n}"));
    says(&plan.warning().message, "both get the computer name TERMINAL-SERVER");
    assert_eq!(bed.plan(&named("terminal-serve{n}-a")).warnings, []);
    assert_eq!(
        windows_template(|it| it.windows = false).plan(&named("terminal-server-{n}")).warnings,
        []
    );

    let other = pb::Guest { windows: true, name: "Terminal-serve1-b".into(), ..foreign_vm(500, 1) };
    says(&bed.with("pve1", other).plan(&named("terminal-serve{n}-a")).warning().message, "VM 500");
}
