//! Ansible's Proxmox modules, with one inventory host per VM so that they work side by side.

use std::fs::{self, File};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use drover_acceptance::tally::interrupted;
use drover_agent::pve::process;
use drover_agent::pve::runner::read_tail;
use rustix::process::Signal;
use serde_json::{Map, Value, json};
use tokio::process::Command;

use crate::Args;
use crate::api::AT_ONCE;
use crate::site::Site;
use crate::work::{CORES, DISK, MEMORY_MIB, USER, Vm, go_on};

pub fn expect_installed(args: &Args) -> Result<()> {
    let mut command = std::process::Command::new(&args.ansible_playbook);
    command.arg("--version").output().map(drop).with_context(|| {
        format!(
            "cannot run {}; give --ansible-playbook, or leave ansible out of --contestants",
            args.ansible_playbook.display()
        )
    })
}

fn inventory(vms: &[Vm]) -> Value {
    let hosts =
        vms.iter().map(|vm| (vm.name.clone(), json!({"vmid": vm.vmid, "ipconfig": vm.ipconfig})));
    json!({"all": {
        "hosts": Map::from_iter(hosts),
        "vars": {
            "ansible_connection": "local",
            "ansible_python_interpreter": "{{ ansible_playbook_python }}",
        },
    }})
}

fn playbook(site: &Site) -> Value {
    let (work, node) = (&site.work, site.node.name.as_str());
    json!([{
        "hosts": "all",
        "gather_facts": false,
        "strategy": "free",
        "tasks": [
            {
                "name": "Clone",
                "community.proxmox.proxmox_kvm": {
                    "node": node, "clone": site.template_name(), "vmid": work.template,
                    "newid": "{{ vmid }}", "name": "{{ inventory_hostname }}",
                    "full": false, "format": "unspecified", "timeout": 300,
                },
                // The module passes over a VMID that is taken; the next tasks would change that VM.
                "register": "cloned",
                "failed_when": "cloned is failed or cloned is not changed",
            },
            {
                "name": "Configure",
                "community.proxmox.proxmox_kvm": {
                    "node": node, "vmid": "{{ vmid }}", "name": "{{ inventory_hostname }}",
                    "update": true, "update_unsafe": true,
                    "cores": CORES, "memory": MEMORY_MIB, "net": {"net0": work.nic()},
                    "ciuser": USER, "sshkeys": work.ssh_key,
                    "ipconfig": {"ipconfig0": "{{ ipconfig }}"},
                },
            },
            {
                "name": "Resize",
                "community.proxmox.proxmox_disk":
                    {"vmid": "{{ vmid }}", "disk": "scsi0", "size": DISK, "state": "resized"},
            },
        ],
    }])
}

pub async fn make_clones(site: &Site, vms: &[Vm], folder: &Path) -> Result<()> {
    let [hosts, play, log] = ["hosts.json", "play.json", "log"].map(|name| folder.join(name));
    fs::write(&hosts, inventory(vms).to_string())?;
    fs::write(&play, playbook(site).to_string())?;
    let (output, api, token) = (File::create(&log)?, &site.args.api, &site.api.token);
    let mut child = Command::new(&site.args.ansible_playbook)
        .args(["--forks", &AT_ONCE.to_string(), "--inventory"])
        .args([hosts, play])
        .env("PROXMOX_HOST", api.host_str().unwrap_or_default())
        .env("PROXMOX_PORT", api.port_or_known_default().unwrap_or_default().to_string())
        .env("PROXMOX_USER", &token.user)
        .env("PROXMOX_TOKEN_ID", &token.name)
        .env("PROXMOX_TOKEN_SECRET", &token.secret)
        .env_remove("PROXMOX_PASSWORD")
        .env("PROXMOX_VALIDATE_CERTS", "true")
        .env("REQUESTS_CA_BUNDLE", std::path::absolute(&site.args.ca)?)
        .envs(["ANSIBLE_HOME", "ANSIBLE_REMOTE_TMP"].map(|name| (name, folder)))
        .envs([("no_proxy", "*"), ("LC_ALL", "C.UTF-8")])
        .stdin(Stdio::null())
        .stdout(output.try_clone()?)
        .stderr(output)
        .process_group(0)
        .spawn()?;
    let mut running = child.id().and_then(|pid| process::stat(pid.try_into().ok()?));
    let status = loop {
        if let Ok(status) = tokio::time::timeout(Duration::from_millis(200), child.wait()).await {
            break status?;
        }
        if let Some(running) = running.take_if(|_| interrupted()) {
            running.id.signal(Signal::TERM);
        }
    };
    go_on()?;
    ensure!(status.success(), "ansible-playbook failed:\n{}", read_tail(&log, 3000)?.trim());
    Ok(())
}
