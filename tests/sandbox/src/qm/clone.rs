//! `qm clone`.

use anyhow::{Result, bail};

use super::drives::{Destination, Maker};
use crate::faults::{self, Point};
use crate::node::{Node, Vmid};
use crate::pve::args::Args;
use crate::pve::config::{self, Config};
use crate::pve::lock::{self, Mode};
use crate::pve::props::{Nic, Props};
use crate::pve::storage::Storage;
use crate::pve::volume::Volume;
use crate::pve::{cfs, firewall, options, pools, task};
use crate::{files, guest};

struct Request<'a> {
    node: &'a Node,
    args: &'a Args,
    source: Vmid,
    new: Vmid,
    target: Option<Node>,
    running: bool,
}

/// A drive of the source, and whether it is copied in full.
type Cloned = (String, Props, bool);

pub fn run(node: &Node, args: &Args) -> Result<()> {
    let source = args.vmid()?;
    guest::check_config_is_here(node, source)?;
    let target = args.get("target").filter(|name| *name != node.spec.name && *name != "localhost");
    let request = Request {
        node,
        args,
        source,
        new: args.required("newid")?.parse()?,
        target: target.map(|name| node.member(name)).transpose()?,
        running: guest::pid(node, source).is_some(),
    };
    request.check()?;
    task::run(node, "qmclone", source, || request.work())
}

impl Request<'_> {
    fn check(&self) -> Result<(Config, Vec<Cloned>)> {
        let Self { node, args, .. } = *self;
        args.get("pool").map_or(Ok(()), |pool| pools::check_exists(node, pool))?;
        if let Some(id) = args.get("storage") {
            let storage = Storage::for_images(node, id)?;
            storage.check_enabled()?;
            if let Some(target) = &self.target {
                Storage::find(target, id)?.check_enabled()?;
                if !storage.is_shared() {
                    bail!("can't clone to non-shared storage '{id}'");
                }
            }
        }
        cfs::check_quorum(node)?;
        let mut config = cfs::load(node, self.source)?;
        config.check_lock()?;
        let full = args.get("full").map_or(!config.flag("template"), |full| full == "1");
        if let Some(name) = args.get("snapname") {
            config.main = config.snapshot(name)?.clone();
        }
        if let Some(name) =
            ["storage", "format"].into_iter().find(|name| !full && args.get(name).is_some())
        {
            bail!("parameter '{name}' not allowed for linked clones");
        }
        let mut drives = config::drives(&config.main);
        drives.retain(|(key, _)| options::is_drive(key));
        if let Some(target) = &self.target {
            for (_, drive) in drives.iter().filter(|(_, drive)| drive.is_volume()) {
                if !Volume::parse(node, &drive.head)?.storage.is_shared() {
                    bail!("can't clone VM to node '{}' (VM uses local storage)", target.spec.name);
                }
            }
        }
        if cfs::config_path(node, self.new).exists() {
            bail!("unable to create VM {}: config file already exists", self.new);
        }
        let mut cloned = Vec::new();
        for (key, drive) in drives.into_iter().filter(|(_, drive)| !drive.is_removable()) {
            if key == "tpmstate0" && self.running {
                bail!("cannot clone TPM state while VM is running");
            }
            let full = full || drive.is_cloudinit() || key == "tpmstate0";
            if !drive.is_volume() || !(full || Volume::parse(node, &drive.head)?.can_link()) {
                let kind = if full { "Full" } else { "Linked" };
                bail!("{kind} clone feature is not supported for '{}' ({key})", drive.head);
            }
            cloned.push((key, drive, full));
        }
        Ok((config, cloned))
    }

    /// Everything the clone inherits or is given, without its drives.
    fn inherit(&self, source: &Config, drives: &[Cloned]) -> Result<Config> {
        const DROPPED: [&str; 7] = [
            "parent",
            "runningcpu",
            "runningmachine",
            "snapstate",
            "snaptime",
            "template",
            "vmstate",
        ];
        let mut config = Config::locked("clone");
        for (key, value) in &source.main {
            if options::family(key) == "net" {
                config.set(key, Nic { mac: None, ..Nic::parse(value) }.print()?);
            } else if !DROPPED.contains(&key.as_str())
                && !options::is_unused(key)
                && drives.iter().all(|(drive, ..)| drive != key)
            {
                config.set(key, value);
            }
        }
        let mut smbios = Props::parse(source.get("smbios1").unwrap_or_default(), &[]);
        smbios.set("uuid", files::uuid()?);
        config.set("smbios1", smbios);
        if source.get("vmgenid").is_some_and(|id| id != "0") {
            config.set("vmgenid", files::uuid()?);
        }
        let copy_of =
            format!("Copy-of-VM-{}", source.get("name").unwrap_or(&self.source.to_string()));
        config.set("name", self.args.get("name").unwrap_or(&copy_of));
        if let Some(description) = self.args.get("description").filter(|text| !text.is_empty()) {
            config.set("description", description);
        }
        Ok(config)
    }

    fn work(&self) -> Result<()> {
        let Self { node, new, .. } = *self;
        let mode = if self.running { Mode::Exclusive } else { Mode::Shared };
        let _source_lock = lock::vm_within(node, self.source, mode, 1)?;
        let _new_lock = lock::vm_within(node, new, Mode::Exclusive, 1)?;
        let (source, drives) = self.check()?;
        if node.is_pve9() {
            say!("creating a clone of VM {} with ID {new}", self.source);
        }
        let config = self.inherit(&source, &drives)?;
        cfs::store_text(node, new, "# qmclone temporary file\nlock: clone\n")?;
        firewall::copy(node, self.source, new)?;
        let has_agent = guest::has_agent(node, self.source)
            || source.flag("template") && source.enables_agent();
        guest::record_agent(node, new, has_agent)?;

        node.interrupt_message.set("interrupted by signal");
        let mut maker = Maker::new(node, new);
        let Err(error) = self.fill(&source, config, &drives, &mut maker) else { return Ok(()) };
        std::thread::sleep(node.patience(1));
        maker.roll_back();
        firewall::remove(node, new);
        if cfs::config_path(node, new).exists() {
            let _ = cfs::delete(node, new);
        }
        bail!("clone failed: {error:#}")
    }

    fn fill<'n>(
        &'n self,
        source: &Config,
        mut config: Config,
        drives: &[Cloned],
        maker: &mut Maker<'n>,
    ) -> Result<()> {
        let Self { node, args, new, .. } = *self;
        faults::reach(node, Point::Stub)?;
        for (key, drive, full) in drives {
            let storage = match args.get("storage") {
                Some(id) => Storage::find(node, id)?,
                None => Volume::parse(node, &drive.head)?.storage,
            };
            let to = Destination {
                storage,
                format: args.get("format"),
                limit_kib: args.number("bwlimit"),
            };
            config.set(key, maker.clone_drive(key, drive, full.then_some(to))?);
            cfs::store(node, new, &config)?;
            node.check_interrupt()?;
        }
        if !source.pending.is_empty() {
            let keys: Vec<&str> = source.pending.keys().map(String::as_str).collect();
            warn!("found pending changes for '{}', discarding for clone", keys.join(","));
        }
        config.main.remove("lock");
        cfs::store(node, new, &config)?;
        self.target.as_ref().map_or(Ok(()), |target| cfs::hand_over(node, new, target))?;
        args.get("pool").map_or(Ok(()), |pool| pools::add_vm(node, pool, new))
    }
}
