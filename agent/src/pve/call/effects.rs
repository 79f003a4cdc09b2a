//! What a command would erase, read off its arguments and the config that it meets.

use drover_proto::Vmid;

use super::Call;
use crate::pve::{Config, Props};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Effects {
    pub volumes: Vec<String>,
    pub snapshots: Vec<String>,
    /// A volume on another node, after that node's name.
    pub elsewhere: Option<(String, String)>,
}

impl Call {
    fn value_of(&self, option: &str) -> Option<&str> {
        let names = |arg: &String| arg.strip_prefix("--") == Some(option);
        self.args.windows(2).find(|pair| names(&pair[0])).map(|pair| pair[1].as_str())
    }

    fn list_of(&self, option: &str) -> Vec<&str> {
        self.value_of(option).into_iter().flat_map(|list| list.split(',')).collect()
    }

    /// What it erases are originals, each of which it has first copied.
    pub(crate) fn frees_only_originals(&self) -> bool {
        matches!(self.task, Some(("qmigrate" | "hamigrate" | "qmmove", _)))
    }

    /// `config` is that of `vmid`. The error is for a command whose effects nobody has written down here.
    pub fn effects(&self, vmid: Vmid, config: &Config, running: bool) -> Result<Effects, String> {
        let words: Vec<&str> = self.args.iter().map(String::as_str).collect();
        let volume_at = |key| config.drive(key).map(|it| it.file().to_owned()).unwrap_or_default();
        let forced_deletes = || config.forced_deletes().into_iter();
        let mut snapshots = Vec::new();
        let mut volumes = match (self.program, &words[..]) {
            ("pvesm", ["free", volume]) => {
                return Ok(Effects { volumes: vec![(*volume).to_owned()], ..Effects::default() });
            }
            ("pvesh", ["delete", path])
                if let ["", "nodes", node, "storage", _, "content", volume] =
                    path.splitn(7, '/').collect::<Vec<_>>()[..] =>
            {
                let elsewhere = Some((node.to_owned(), volume.to_owned()));
                return Ok(Effects { elsewhere, ..Effects::default() });
            }
            // A migration frees the originals.
            ("qm", ["destroy" | "migrate", ..]) => config.volumes(),
            ("qm", ["delsnapshot", _, name, ..]) => {
                snapshots.push((*name).to_owned());
                let state = config.sections.get(*name).and_then(|values| values.get("vmstate"));
                Vec::from_iter(state.and_then(|state| Props::parse(state).head))
            }
            // Each of these carries out what is pending.
            ("qm", ["start" | "stop" | "shutdown", ..]) => {
                forced_deletes().map(volume_at).collect()
            }
            ("qm", ["set", ..]) => {
                let (forced, reverted) = (self.value_of("force").is_some(), self.list_of("revert"));
                let deleted = self.list_of("delete").into_iter();
                let erased =
                    deleted.filter(|key| forced || key.starts_with("unused") || *key == "vmstate");
                let pending = forced_deletes().filter(|key| !running && !reverted.contains(key));
                erased.chain(pending).map(volume_at).collect()
            }
            ("qm", ["disk", "move", ..]) if self.value_of("target-vmid").is_some() => Vec::new(),
            ("qm", ["disk", "move", _, key, ..]) => vec![volume_at(key)],
            ("qm", ["nbdstop" | "resume", ..] | ["cloudinit", "update", ..]) => Vec::new(),
            ("pvesh", ["create", ..]) if self.value_of("migratedfrom").is_some() => Vec::new(),
            ("qm", ["create" | "clone" | "template", ..] | ["disk", "resize", ..])
            | (
                "ha-manager",
                ["add" | "remove" | "set" | "rules" | "groupadd" | "groupset" | "groupremove", ..],
            ) => Vec::new(),
            // Only replicas go, and never a volume on this node.
            ("pvesr", ["create-local-job" | "update" | "delete" | "run", ..]) => Vec::new(),
            ("pvesh", ["set", path, ..]) if path.starts_with("/pools") => Vec::new(),
            _ => return Err(format!("the agent cannot tell what `{self}` would erase")),
        };
        volumes.retain(|volume| config.owner_of(volume) == Some(vmid));
        Ok(Effects { volumes, snapshots, elsewhere: None })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VM: &str = "scsi0: s:vm-100-disk-0\nscsi1: s:vm-100-disk-1\nscsi2: s:vm-999-disk-0\nunused0: s:vm-100-disk-2\n\
                      [PENDING]\ndelete: !scsi1,scsi0\n[a]\nvmstate: s:vm-100-state-a\n";

    fn erased(call: &Call, running: bool) -> String {
        let effects = call.effects(Vmid::MIN, &Config::parse(VM.as_bytes()), running).unwrap();
        effects.volumes.join(" ").replace("s:vm-100-", "")
    }

    #[test]
    fn detaching_erases_nothing_but_forcing_it_or_deleting_an_unused_disk_does() {
        let deleting = |key: &str| Call::set(Vmid::MIN, "").deleting(&[key.to_owned()]);
        assert_eq!(erased(&deleting("scsi0"), true), "");
        assert_eq!(erased(&deleting("scsi0").option("force", 1), true), "disk-0");
        assert_eq!(erased(&deleting("unused0"), true), "disk-2");
    }

    #[test]
    fn whatever_carries_out_a_pending_forced_delete_erases_its_disk() {
        let set = Call::set(Vmid::MIN, "").option("cores", 2);
        assert_eq!([erased(&set, false), erased(&set, true)], ["disk-1", ""]);
        assert_eq!(erased(&set.option("revert", "scsi1"), false), "");
        for call in [Call::start(Vmid::MIN), Call::stop(Vmid::MIN), Call::shutdown(Vmid::MIN, 1)] {
            assert_eq!(erased(&call, true), "disk-1");
        }
    }

    #[test]
    fn destroy_takes_all_that_the_vm_owns_and_a_snapshot_its_saved_memory() {
        assert_eq!(erased(&Call::destroy(Vmid::MIN), false), "disk-0 disk-1 disk-2 state-a");
        assert_eq!(erased(&Call::delete_snapshot(Vmid::MIN, "a"), false), "state-a");
    }

    #[test]
    fn an_unknown_command_is_not_taken_for_harmless() {
        let args = ["disk", "unlink", "100", "--idlist", "scsi0", "--force", "1"].map(String::from);
        let call = Call { program: "qm", args: args.into(), ..Call::default() };
        assert!(call.effects(Vmid::MIN, &Config::default(), false).is_err());
    }
}
