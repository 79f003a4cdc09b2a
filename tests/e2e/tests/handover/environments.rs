//! One definition as several fleets: layers, `--set` and stdin, through to the coordinator.

use std::fs::{self, File};

use drover_e2e::{Bed, Ran};

use crate::bed;

const BASE: &str = "version: 1
fleet: shop-${env}
params:
  env: staging
  replicas: 1
  pw:
  store: local-lvm
groups:
  web:
    count: ${replicas}
    template: base
    storage: ${store}
    cloud_init:
      password: ${pw}
";

const PROD: &str = "params: { env: prod }\ngroups:\n  web:\n    image: ./disk.qcow2\n";

/// Runs in `folder`, with the file `stdin` as its input.
fn run(bed: &Bed, folder: &str, stdin: &str, line: &str) -> Ran {
    let mut command = bed.drover_command(&Vec::from_iter(line.split(' ')));
    command.current_dir(bed.path(folder)).stdin(File::open(bed.path(stdin)).unwrap());
    command.output().unwrap().into()
}

#[test]
fn a_saved_plan_covers_every_input_and_holds_no_secret() {
    let bed = bed();
    fs::create_dir(bed.path("prod")).unwrap();
    bed.write("base.yaml", BASE);
    bed.write("prod/prod.yaml", PROD);
    bed.write("piped", "defaults: { cloud_init: { user: ops } }\nvars: { a: { file: piped } }");
    bed.write("other", "defaults: { cloud_init: { user: adm } }\nvars: { a: { file: piped } }");
    bed.image("prod/disk.qcow2", 4);
    let drover = |line: &str| run(&bed, "", "piped", line);
    let inputs = "base.yaml prod/prod.yaml - --set pw=SECRET --set replicas=2";

    drover(&format!("plan {inputs}")).ok().says(
        "Next: drover apply base.yaml prod/prod.yaml - --set pw=\"${PARAM_PW:?}\" --set replicas=2\n",
    );
    drover(&format!("apply {inputs}")).exits(5).says("add --yes");
    drover(&format!("plan {inputs} --out prod/plan.json")).ok();
    assert!(!fs::read_to_string(bed.path("prod/plan.json")).unwrap().contains("SECRET"));

    let apply = |stdin, more: &str| {
        run(&bed, "prod", stdin, &format!("apply --plan plan.json --yes --json{more}"))
    };
    apply("piped", "").exits(2).says("--set pw=");
    apply("piped", " --set pw=another").exits(5).says("stale");
    apply("piped", " --set pw=SECRET --set replicas=02").exits(5).says("stale");
    apply("other", " --set pw=SECRET").exits(5).says("stale");
    bed.write("prod/prod.yaml", format!("{PROD}    protect: true\n"));
    apply("piped", " --set pw=SECRET").exits(5).says("stale");
    bed.write("prod/prod.yaml", PROD);
    assert_eq!(apply("piped", " --set pw=SECRET").ok().vms().len(), 2);

    drover(&format!("plan {inputs} --check")).ok();
    drover(&format!("recover {inputs} --dry-run")).ok().says("shop-prod: nothing to recover");
    drover("plan base.yaml --set pw=SECRET").ok().says("`shop-prod` has VMs of the same names");
    assert!(!drover("history --json").ok().stdout.contains("SECRET"));

    // The planner's errors point at the input that gave the value.
    bed.write("late.yaml", "groups:\n  web:\n    pool: absent\n");
    let refused = drover("plan base.yaml late.yaml --set pw=SECRET --json").exits(2);
    let error = refused.says("3 |     pool: absent").json()["errors"][0].take();
    assert_eq!((&error["file"], &error["line"]), (&"late.yaml".into(), &3.into()));
    let refused = drover("plan base.yaml --set pw=SECRET --set store=absent --json").exits(2);
    assert_eq!(refused.says("--> --set store").json()["errors"][0]["set"], "store");
    bed.write("late.yaml", "vars:\n  where: ${store}\n");
    let refused = drover("plan base.yaml late.yaml --set pw=a --set store=SECRET --json").exits(2);
    assert!(!refused.says("--> --set store").stdout.contains("SECRET"));
}
