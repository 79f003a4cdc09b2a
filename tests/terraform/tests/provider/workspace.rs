//! A sandbox, and beside it a working folder in which the provider is installed as the manual says.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use drover_e2e::{Bed, Ran, binary};
use serde_json::Value;

const REQUIRED_PROVIDERS: &str = r#"terraform {
  required_providers {
    drover = { source = "drover.internal/drover/drover" }
  }
}
"#;

pub struct Workspace {
    pub bed: Bed,
}

impl Workspace {
    /// With one node, the template `gold`, and `resources` in `main.tf`.
    pub fn with(resources: &str) -> Self {
        Self::of_file(&format!("{REQUIRED_PROVIDERS}{resources}"))
    }

    pub fn of_file(main: &str) -> Self {
        let workspace = Self { bed: Bed::with_template(&["--nodes", "1"]) };
        let mut install = Command::new(binary("terraform-provider-drover"));
        Ran::of(install.arg("install").env("HOME", workspace.bed.path("")))
            .ok()
            .says(REQUIRED_PROVIDERS);
        workspace.bed.write("main.tf", main);
        workspace.run(&["init"]).ok();
        workspace
    }

    pub fn write(&self, resources: &str) -> &Self {
        self.bed.write("main.tf", format!("{REQUIRED_PROVIDERS}{resources}"));
        self
    }

    /// Nothing of the user's own settings applies, and nothing is looked up on the network.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command =
            Command::new(std::env::var_os("DROVER_TEST_TOFU").unwrap_or("tofu".into()));
        command.args(args).current_dir(self.bed.path("")).env_clear();
        command.envs(std::env::vars_os().filter(|(name, _)| name == "PATH"));
        command.env("HOME", self.bed.path("")).env("TMPDIR", self.bed.path(""));
        command.env("DROVER_CONFIG", self.bed.dir().join("drover.toml"));
        command.envs([
            ("CHECKPOINT_DISABLE", "1"),
            ("TF_INPUT", "0"),
            ("TF_CLI_ARGS", "-no-color"),
        ]);
        command
    }

    /// Its output is unwrapped: each run of white space is one space.
    pub fn run(&self, args: &[&str]) -> Ran {
        let mut ran = Ran::of(&mut self.command(args));
        ran.stderr = Vec::from_iter(ran.stderr.split_whitespace()).join(" ");
        if args[0] != "init" {
            ran.stdout = Vec::from_iter(ran.stdout.split_whitespace()).join(" ");
        }
        ran
    }

    pub fn apply(&self) -> Ran {
        self.run(&["apply", "-auto-approve"])
    }

    pub fn destroy(&self) -> Ran {
        self.run(&["destroy", "-auto-approve"])
    }

    #[track_caller]
    pub fn assert_no_changes(&self) {
        self.run(&["plan", "-detailed-exitcode"]).ok();
    }

    /// In a process group of its own, as in a terminal.
    pub fn spawn(&self, args: &[&str]) -> Child {
        let mut command = self.command(args);
        command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.spawn().unwrap()
    }

    /// Read from the state file, by address such as `terraform_data.dns["web-1"]`.
    pub fn instances(&self) -> BTreeMap<String, Value> {
        let text = std::fs::read(self.bed.path("terraform.tfstate")).unwrap_or_default();
        let state: Value = serde_json::from_slice(&text).unwrap_or_default();
        let mut instances = BTreeMap::new();
        for resource in state["resources"].as_array().into_iter().flatten() {
            for instance in resource["instances"].as_array().unwrap() {
                let key =
                    instance.get("index_key").map(|key| format!("[{key}]")).unwrap_or_default();
                let [kind, name] = ["type", "name"].map(|it| resource[it].as_str().unwrap());
                assert_ne!(instance["status"], "tainted", "{kind}.{name}");
                instances.insert(format!("{kind}.{name}{key}"), instance["attributes"].clone());
            }
        }
        instances
    }

    /// The addresses that the resources `terraform_data.dns` have been given.
    pub fn records(&self) -> Vec<String> {
        let records =
            self.instances().into_iter().filter(|(it, _)| it.starts_with("terraform_data.dns"));
        records.map(|(_, it)| it["output"]["value"].as_str().unwrap().to_owned()).collect()
    }

    /// Each VM's unique id, which a VM that is made again does not keep.
    pub fn uids(&self) -> Vec<Value> {
        self.bed.status().iter().map(|vm| vm.more["uid"].clone()).collect()
    }
}
