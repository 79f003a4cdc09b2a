//! Proxmox's own tools, run on a node. They are the witness; drover's word is not taken.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::config::Config;

pub struct Proxmox {
    prefix: Option<Vec<String>>,
    this_node: String,
}

impl Proxmox {
    pub fn new(prefix: Option<&str>) -> Result<Self> {
        let split =
            |text| shlex::split(text).with_context(|| format!("--run {text}: a quote is open"));
        let host = nix::unistd::gethostname()?.to_string_lossy().into_owned();
        let this_node = host.split('.').next().unwrap_or_default().to_owned();
        Ok(Self { prefix: prefix.map(split).transpose()?, this_node })
    }

    fn command_line(&self, node: &str, words: &[&str]) -> Result<Vec<String>> {
        let mut line = match &self.prefix {
            Some(prefix) => prefix.iter().map(|word| word.replace("{node}", node)).collect(),
            None if node == self.this_node => Vec::new(),
            None => ssh_to(Path::new("/etc/pve"), node),
        };
        if uses_ssh(&line) {
            // ssh hands its arguments to a shell as one line.
            line.push(shlex::try_join(words.iter().copied())?);
        } else {
            line.extend(words.iter().map(ToString::to_string));
        }
        Ok(line)
    }

    pub fn run(&self, node: &str, words: &[&str]) -> Result<String> {
        let line = self.command_line(node, words)?;
        let (program, args) = line.split_first().context("there is no command to run")?;
        let mut command = Command::new(program);
        if !uses_ssh(&line) {
            // Out of Ctrl-C's reach: a `qm` cut short would leave a locked VM.
            command.process_group(0);
        }
        let output = command.args(args).stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("cannot run {program}"))?;
        let (what, stderr) = (words.join(" "), String::from_utf8_lossy(&output.stderr));
        ensure!(
            output.status.success(),
            "`{what}` on {node}: {} ({})",
            stderr.trim(),
            output.status
        );
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    pub fn config(&self, node: &str, vmid: u32) -> Result<Config> {
        Ok(Config::parse(&self.run(node, &["qm", "config", &vmid.to_string()])?))
    }

    /// Unset when the node has no such VM.
    pub fn config_if_any(&self, node: &str, vmid: u32) -> Result<Option<Config>> {
        match self.config(node, vmid) {
            Err(error) if error.to_string().contains(&format!("{vmid}.conf' does not exist")) => {
                Ok(None)
            }
            config => config.map(Some),
        }
    }

    pub fn expect_status(&self, node: &str, vmid: u32, expected: &str) -> Result<()> {
        let status = self.run(node, &["qm", "status", &vmid.to_string()])?;
        ensure!(status.trim() == format!("status: {expected}"), "qm says `{}`", status.trim());
        Ok(())
    }

    /// The volumes that belong to a guest, each with its VMID.
    pub fn volumes(&self, node: &str, storage: &str) -> Result<Vec<(u32, String)>> {
        owned_volumes(&self.run(node, &["pvesm", "list", storage])?)
    }
}

/// As Proxmox reaches a node: at its address in the cluster, and by the host key that the cluster has for it.
fn ssh_to(etc_pve: &Path, node: &str) -> Vec<String> {
    let mut line = vec!["ssh".to_owned(), "-oBatchMode=yes".to_owned()];
    let members = std::fs::read(etc_pve.join(".members")).unwrap_or_default();
    let members: serde_json::Value = serde_json::from_slice(&members).unwrap_or_default();
    let address = members["nodelist"][node]["ip"].as_str();
    line.extend(address.map(|_| format!("-oHostKeyAlias={node}")));
    let keys = etc_pve.join(format!("nodes/{node}/ssh_known_hosts"));
    line.extend(keys.exists().then(|| format!("-oUserKnownHostsFile={}", keys.display())));
    line.push(format!("root@{}", address.unwrap_or(node)));
    line
}

fn uses_ssh(line: &[String]) -> bool {
    line.iter().any(|word| Path::new(word).file_name().is_some_and(|name| name == "ssh"))
}

/// Reads the output of `pvesm list`.
pub fn owned_volumes(listing: &str) -> Result<Vec<(u32, String)>> {
    // Without this, a prefix that runs nothing would make every range look free.
    ensure!(listing.lines().any(|line| line.starts_with("Volid")), "`pvesm list` printed no table");
    let owned = listing.lines().filter_map(|line| {
        match line.split_whitespace().collect::<Vec<_>>().as_slice() {
            [volume, _, "images" | "rootdir", _, vmid] => {
                Some((vmid.parse().ok()?, (*volume).to_owned()))
            }
            _ => None,
        }
    });
    Ok(owned.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(prefix: Option<&str>, node: &str) -> Vec<String> {
        let proxmox = Proxmox { this_node: "here".into(), ..Proxmox::new(prefix).unwrap() };
        proxmox.command_line(node, &["qm", "a b;c"]).unwrap()
    }

    #[test]
    fn words_are_quoted_only_for_a_remote_shell() {
        assert_eq!(line(None, "here"), ["qm", "a b;c"]);
        assert_eq!(line(None, "far"), ["ssh", "-oBatchMode=yes", "root@far", "qm 'a b;c'"]);
        assert_eq!(
            line(Some("/bin/ssh {node}.lan"), "here"),
            ["/bin/ssh", "here.lan", "qm 'a b;c'"]
        );
        assert_eq!(
            line(Some("run 'my dir' {node}"), "pve2"),
            ["run", "my dir", "pve2", "qm", "a b;c"]
        );
    }

    #[test]
    fn a_member_is_reached_at_its_address_by_the_key_that_the_cluster_has() {
        let etc = tempfile::tempdir().unwrap();
        let keys = etc.path().join("nodes/b/ssh_known_hosts");
        std::fs::create_dir_all(keys.parent().unwrap()).unwrap();
        std::fs::write(&keys, "").unwrap();
        let members = r#"{"nodelist": {"b": {"ip": "192.0.2.2"}}}"#;
        std::fs::write(etc.path().join(".members"), members).unwrap();
        let known = format!("-oUserKnownHostsFile={}", keys.display());
        assert_eq!(ssh_to(etc.path(), "b")[2..], ["-oHostKeyAlias=b", &known, "root@192.0.2.2"]);
    }

    #[test]
    fn only_guests_disks_are_volumes() {
        let listing = "Volid Format Type Size VMID\n\
                       s:iso/a b.img iso iso 9900\n\
                       s:backup/vzdump-qemu-9901.vma vma backup 12 9901\n\
                       s:vm-9902-disk-0 raw images 1024 9902\n";
        assert_eq!(owned_volumes(listing).unwrap(), [(9902, "s:vm-9902-disk-0".to_owned())]);
        assert!(owned_volumes("").is_err());
    }
}
