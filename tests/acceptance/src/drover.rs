//! Drives the `drover` command as a script would.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

#[derive(Clone, Deserialize)]
pub struct Node {
    pub cluster: String,
    pub name: String,
    pub cordoned: bool,
    /// The rest is unset when its agent does not answer.
    pub agent_version: Option<String>,
    pub version: Option<String>,
    pub preloaded: Option<bool>,
    pub storages: Option<Vec<Storage>>,
    pub bridges: Option<Vec<String>>,
    pub cluster_vmids: Option<Vec<u32>>,
}

#[derive(Clone, Deserialize)]
pub struct Storage {
    pub id: String,
    pub r#type: String,
    pub shared: bool,
    pub linked_clones: bool,
    pub content: Vec<String>,
    pub trouble: Option<String>,
}

#[derive(Deserialize)]
pub struct Applied {
    pub vms: Vec<Vm>,
    pub actions: Vec<Action>,
}

#[derive(Deserialize)]
pub struct Vm {
    pub group: String,
    pub name: String,
    pub node: String,
    pub vmid: u32,
    pub ips: Vec<String>,
    /// What a guest printed before it failed.
    #[serde(default)]
    pub output: Vec<String>,
}

#[derive(Deserialize)]
pub struct Action {
    pub kind: String,
    pub name: String,
}

#[derive(Deserialize)]
pub struct Image {
    pub source: String,
    pub id: String,
    pub name: String,
    pub cluster: Option<String>,
    pub node: Option<String>,
    pub vmid: Option<u32>,
}

pub struct Drover {
    program: PathBuf,
    config: Option<PathBuf>,
}

impl Drover {
    /// Prefers the `drover` that was built or packaged with this program.
    pub fn find(config: Option<PathBuf>) -> Self {
        let beside = std::env::current_exe().map(|me| me.with_file_name("drover"));
        let program = beside.ok().filter(|path| path.is_file()).unwrap_or_else(|| "drover".into());
        Self { program, config }
    }

    pub fn at(program: PathBuf, config: PathBuf) -> Self {
        Self { program, config: Some(config) }
    }

    pub fn nodes(&self) -> Result<Vec<Node>> {
        self.list(&["nodes"], "nodes")
    }

    pub fn images(&self) -> Result<Vec<Image>> {
        self.list(&["image", "list"], "images")
    }

    pub fn has_fleet(&self, fleet: &str) -> Result<bool> {
        Ok(self.list::<Value>(&["status"], "vms")?.iter().any(|vm| vm["fleet"] == fleet))
    }

    pub fn vms(&self, fleet: &str) -> Result<Vec<Vm>> {
        self.list(&["status", fleet], "vms")
    }

    pub fn apply(&self, file: &Path) -> Result<Applied> {
        let applied = self.call(&["apply", "--yes", &file.to_string_lossy()])?;
        serde_json::from_value(applied).context("`drover apply` printed JSON of another shape")
    }

    fn list<T: DeserializeOwned>(&self, args: &[&str], key: &str) -> Result<Vec<T>> {
        let list = self.call(args)?.get_mut(key).map(Value::take).unwrap_or_default();
        serde_json::from_value(list).with_context(|| format!("cannot read drover's list of {key}"))
    }

    pub fn call(&self, args: &[&str]) -> Result<Value> {
        let mut command = Command::new(&self.program);
        command.arg("--json").stdin(Stdio::null());
        if let Some(config) = &self.config {
            command.arg("--config").arg(config);
        }
        let output = command
            .args(args)
            .output()
            .with_context(|| format!("cannot run {}", self.program.display()))?;
        let verb = args.first().unwrap_or(&"");
        let document: Value = serde_json::from_slice(&output.stdout).with_context(|| {
            let stderr = String::from_utf8_lossy(&output.stderr);
            format!("`drover {verb}` printed no JSON ({}): {}", output.status, stderr.trim())
        })?;
        if !output.status.success() {
            bail!("`drover {verb}` ended with {}: {}", output.status, complaints(&document));
        }
        Ok(document)
    }
}

fn complaints(document: &Value) -> String {
    let lists = ["errors", "vms", "images"].into_iter().filter_map(|key| document[key].as_array());
    let complaints = lists.flatten().filter_map(|it| {
        let message = it["message"].as_str().or(it["detail"].as_str())?;
        let notes = it["notes"].as_array().into_iter().flatten().chain([&it["hint"]]);
        let parts = std::iter::once(message).chain(notes.filter_map(Value::as_str));
        let words = Vec::from_iter(parts).join("; ");
        let whose = it["name"].as_str().or(it["path"].as_str());
        Some(whose.map_or(words.clone(), |whose| format!("{whose}: {words}")))
    });
    complaints.collect::<Vec<_>>().join("; ")
}
