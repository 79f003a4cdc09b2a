//! Every command the agent runs. Arguments are a list and never pass a shell.

pub mod effects;

use std::fmt;
use std::path::Path;

use drover_proto::{Size, Vmid};

use super::storage::Storage;

/// The tag on everything drover makes. It is for people; ownership rests on the marker.
pub const TAG: &str = "drover";

/// The slot of a base's one disk.
pub const IMPORTED_DISK: &str = "scsi0";

/// `qm` decodes its arguments by the locale, and a service may have been given none.
pub const LOCALE: [(&str, &str); 1] = [("LC_ALL", "C.UTF-8")];

#[derive(Clone, Default)]
pub struct Call {
    pub program: &'static str,
    pub args: Vec<String>,
    /// For what must not show in a process list.
    pub stdin: Option<String>,
    /// Passed as `--sshkeys`, which takes only a file.
    pub ssh_keys: Option<String>,
    /// The type and id of the task it starts.
    pub task: Option<(&'static str, Vmid)>,
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = self.args.iter().take_while(|arg| arg.chars().all(|c| c.is_ascii_lowercase()));
        f.write_str(self.program)?;
        verb.into_iter().try_for_each(|word| write!(f, " {word}"))
    }
}

/// What `qm clone` is told beside the two VMIDs.
pub struct CloneOptions<'a> {
    pub name: &'a str,
    pub description: &'a str,
    pub full: bool,
    pub storage: Option<&'a str>,
    pub format: Option<&'a str>,
    pub target: Option<&'a str>,
}

impl Call {
    fn new(program: &'static str, words: &[&dyn fmt::Display]) -> Self {
        Self { program, args: words.iter().map(ToString::to_string).collect(), ..Self::default() }
    }

    fn task(self, kind: &'static str, vmid: Vmid) -> Self {
        Self { task: Some((kind, vmid)), ..self }
    }

    /// Perl's option parser takes the next argument as the value even if it begins with a dash.
    #[must_use]
    pub fn option(mut self, name: &str, value: impl fmt::Display) -> Self {
        self.args.extend([format!("--{name}"), value.to_string()]);
        self
    }

    pub(crate) fn maybe(self, name: &str, value: Option<&str>) -> Self {
        value.into_iter().fold(self, |call, value| call.option(name, value))
    }

    /// A base that boots a stock cloud image. NICs and cloud-init differ per VM, and clones add them.
    pub fn import(
        vmid: Vmid,
        name: &str,
        description: &str,
        storage: &Storage,
        image: &Path,
    ) -> Self {
        // Only qcow2 can be the base of linked clones, and take snapshots, where disks are files.
        let format = if storage.wants_qcow2() { ",format=qcow2" } else { "" };
        let (id, image) = (&storage.id, image.display());
        let disk = format!("{id}:0,import-from={image}{format},discard=on,iothread=1");
        Self::new("qm", &[&"create", &vmid])
            .option("name", name)
            .option("description", description)
            .option("tags", TAG)
            .option("ostype", "l26")
            // qm's own default lacks instructions that EL9 needs.
            .option("cpu", "x86-64-v2-AES")
            .option("cores", 2)
            .option("memory", 2048)
            .option("scsihw", "virtio-scsi-single")
            .option(IMPORTED_DISK, disk)
            .option("boot", format!("order={IMPORTED_DISK}"))
            // Debian's images panic after growing their disk if they find no serial port.
            .option("serial0", "socket")
            .task("qmcreate", vmid)
    }

    pub fn clone_of(source: Vmid, vmid: Vmid, options: &CloneOptions) -> Self {
        Self::new("qm", &[&"clone", &source, &vmid])
            .option("name", options.name)
            .option("description", options.description)
            .option("full", u8::from(options.full))
            .maybe("storage", options.storage)
            .maybe("format", options.format)
            .maybe("target", options.target)
            .task("qmclone", source)
    }

    pub fn migrate(vmid: Vmid, node: &str, storage: Option<&str>) -> Self {
        Self::new("qm", &[&"migrate", &vmid, &node])
            .maybe("targetstorage", storage)
            .task("qmigrate", vmid)
    }

    /// A migration that is live if the VM runs. Under HA it is only a request, and `storage` is ignored.
    pub(crate) fn move_vm(vmid: Vmid, node: &str, storage: Option<&str>, under_ha: bool) -> Self {
        let call =
            Self::migrate(vmid, node, storage).option("online", 1).option("with-local-disks", 1);
        if under_ha { call.task("hamigrate", vmid) } else { call }
    }

    /// Copies the disk, and frees the original once the config names the copy.
    pub(crate) fn move_to_storage(
        vmid: Vmid,
        digest: &str,
        disk: &str,
        storage: &str,
        format: Option<&str>,
    ) -> Self {
        Self::new("qm", &[&"disk", &"move", &vmid, &disk, &storage])
            .maybe("format", format)
            .option("delete", 1)
            .option("digest", digest)
            .task("qmmove", vmid)
    }

    /// Writes the cloud-init drive again, and has a running VM open the volume that its config names.
    pub(crate) fn update_cloud_init(vmid: Vmid) -> Self {
        Self::new("qm", &[&"cloudinit", &"update", &vmid])
    }

    /// Ends the export through which a live migration has filled the VM's disks.
    pub(crate) fn stop_disk_export(vmid: Vmid) -> Self {
        Self::new("qm", &[&"nbdstop", &vmid])
    }

    pub(crate) fn resume(vmid: Vmid) -> Self {
        Self::new("qm", &[&"resume", &vmid]).option("skiplock", 1).task("qmresume", vmid)
    }

    /// Stops the process on `node` of a VM whose config `holder` has. It frees nothing.
    pub(crate) fn stop_stray(vmid: Vmid, node: &str, holder: &str) -> Self {
        let call =
            Self::new("pvesh", &[&"create", &format!("/nodes/{node}/qemu/{vmid}/status/stop")]);
        call.option("skiplock", 1).option("migratedfrom", holder)
    }

    pub fn template(vmid: Vmid) -> Self {
        Self::new("qm", &[&"template", &vmid]).task("qmtemplate", vmid)
    }

    /// With the digest, a config that changed since it was read is left alone.
    pub fn set(vmid: Vmid, digest: &str) -> Self {
        Self::new("qm", &[&"set", &vmid]).option("digest", digest)
    }

    pub fn resize(vmid: Vmid, digest: &str, disk: &str, size: Size) -> Self {
        Self::new("qm", &[&"disk", &"resize", &vmid, &disk, &size.exact()])
            .option("digest", digest)
            .task("resize", vmid)
    }

    /// Renames the volume; nothing is copied.
    pub fn move_disk(from: Vmid, disk: &str, to: Vmid, digest: &str) -> Self {
        let call = Self::new("qm", &[&"disk", &"move", &from, &disk]).option("target-vmid", to);
        call.option("target-disk", disk).option("target-digest", digest).task("qmmove", from)
    }

    /// Gives these keys of the config their values.
    pub(crate) fn options<K: AsRef<str>>(
        self,
        values: impl IntoIterator<Item = (K, String)>,
    ) -> Self {
        values.into_iter().fold(self, |call, (key, value)| call.option(key.as_ref(), value))
    }

    /// Drops the pending changes of these keys, if there are any.
    pub(crate) fn reverting(self, keys: &[String]) -> Self {
        if keys.is_empty() { self } else { self.option("revert", keys.join(",")) }
    }

    /// Takes these keys, if there are any, out of the config.
    #[must_use]
    pub fn deleting(self, keys: &[String]) -> Self {
        if keys.is_empty() { self } else { self.option("delete", keys.join(",")) }
    }

    pub fn start(vmid: Vmid) -> Self {
        Self::new("qm", &[&"start", &vmid]).task("qmstart", vmid)
    }

    pub fn stop(vmid: Vmid) -> Self {
        Self::new("qm", &[&"stop", &vmid]).task("qmstop", vmid)
    }

    pub fn shutdown(vmid: Vmid, timeout_seconds: u32) -> Self {
        let call = Self::new("qm", &[&"shutdown", &vmid]).option("timeout", timeout_seconds);
        call.option("forceStop", 1).task("qmshutdown", vmid)
    }

    /// Never with `--destroy-unreferenced-disks`, which would also take someone else's volume of that VMID.
    pub fn destroy(vmid: Vmid) -> Self {
        Self::new("qm", &[&"destroy", &vmid]).task("qmdestroy", vmid)
    }

    pub fn free(volume: &str) -> Self {
        Self::new("pvesm", &[&"free", &volume])
    }

    pub fn delete_snapshot(vmid: Vmid, name: &str) -> Self {
        Self::new("qm", &[&"delsnapshot", &vmid, &name]).task("qmdelsnapshot", vmid)
    }

    pub fn list_logical_volumes(group: &str) -> Self {
        let time = r#"report/time_format="%s""#;
        let format: [&dyn fmt::Display; 5] =
            [&"--noheadings", &"--separator", &",", &"--config", &time];
        Self::new("lvs", &[&format[..], &[&"-o", &"lv_name,lv_uuid,lv_time", &group]].concat())
    }

    pub fn list_zvols(pool: &str) -> Self {
        let fields = "name,guid,creation";
        Self::new("zfs", &[&"list", &"-Hp", &"-t", &"volume", &"-d", &1, &"-o", &fields, &pool])
    }

    pub fn list_volumes(storage: &str) -> Self {
        Self::new("pvesm", &[&"list", &storage])
    }

    pub fn storage_status() -> Self {
        Self::new("pvesm", &[&"status"])
    }

    pub fn join_pool(vmid: Vmid, pool: &str) -> Self {
        Self::new("pvesh", &[&"set", &"/pools"]).option("poolid", pool).option("vms", vmid)
    }

    /// As Proxmox VE 8.0 takes it, which has no nested pools.
    pub fn join_flat_pool(vmid: Vmid, pool: &str) -> Self {
        Self::new("pvesh", &[&"set", &format!("/pools/{pool}")]).option("vms", vmid)
    }

    /// `pvesh` reaches the other node as a migration does.
    pub fn list_volumes_on(node: &str, storage: &str, vmid: Vmid) -> Self {
        let path = format!("/nodes/{node}/storage/{storage}/content");
        Self::new("pvesh", &[&"get", &path]).option("vmid", vmid).option("output-format", "json")
    }

    pub fn free_on(node: &str, storage: &str, volume: &str) -> Self {
        let path = format!("/nodes/{node}/storage/{storage}/content/{volume}");
        Self::new("pvesh", &[&"delete", &path])
    }

    pub fn join_ha(vmid: Vmid, started: bool) -> Self {
        Self::new("ha-manager", &[&"add", &format!("vm:{vmid}")])
            .option("state", if started { "started" } else { "stopped" })
    }

    pub fn leave_ha(vmid: Vmid) -> Self {
        Self::new("ha-manager", &[&"remove", &format!("vm:{vmid}")])
    }

    fn of_words(program: &'static str, words: &[&str]) -> Self {
        Self { program, args: words.iter().map(ToString::to_string).collect(), ..Self::default() }
    }

    pub(crate) fn ha_manager(words: &[&str]) -> Self {
        Self::of_words("ha-manager", words)
    }

    pub(crate) fn pvesr(words: &[&str]) -> Self {
        Self::of_words("pvesr", words)
    }

    pub(crate) fn list_zfs_snapshots(pool: &str) -> Self {
        Self::of_words(
            "zfs",
            &["list", "-Hp", "-t", "snapshot", "-d", "2", "-o", "name,guid,creation", pool],
        )
    }

    /// No VM has the id 0, so `qm` only says which of its arguments are wrong.
    pub(crate) fn try_options() -> Self {
        Self::of_words("qm", &["set", "0"])
    }

    pub(crate) fn qemu_version() -> Self {
        Self::of_words("kvm", &["--version"])
    }

    pub fn version() -> Self {
        Self::new("pveversion", &[])
    }
}
