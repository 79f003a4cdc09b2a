//! `qm set` and `qm unlock`. Each option is first written to `[PENDING]`, so a failure leaves the
//! earlier ones there.

use anyhow::{Context, Result, anyhow, bail};
use sha_crypt::{PasswordHasher, ShaCrypt};

use super::drives::Maker;
use super::{pending, settings};
use crate::node::{Node, Vmid};
use crate::pve::args::{self, Args};
use crate::pve::config::{self, Config, Section};
use crate::pve::props::{Props, split_list};
use crate::pve::{cfs, lock, options, qemu, replication};
use crate::{files, guest};

pub fn unlock(node: &Node, args: &Args) -> Result<()> {
    remove_lock(node, args.vmid()?)
}

pub fn remove_lock(node: &Node, vmid: Vmid) -> Result<()> {
    let _lock = lock::vm(node, vmid)?;
    let mut config = cfs::load(node, vmid)?;
    config.main.remove("lock");
    config.pending.remove("lock");
    cfs::store(node, vmid, &config)
}

pub fn run(node: &Node, args: &Args) -> Result<()> {
    if args.get("force").is_some() && args.get("delete").is_none() {
        return Err(args::invalid("delete", "missing property required by 'force'"));
    }
    let args = settings::read_key_file(args)?;
    let wanted = settings::from_args(node, &args)?;
    let keys = |option: &str| -> Result<Vec<String>> {
        let check = |key: &str| match key {
            _ if wanted.contains_key(key) => Err(args::invalid(
                "delete",
                format!("you can't use '-{key}' and -{option} {key}' at the same time"),
            )),
            _ if options::kind(key).is_none() => {
                Err(args::invalid(option, format!("unknown option '{key}'")))
            }
            "cdrom" => Ok("ide2".to_owned()),
            _ => Ok(key.to_owned()),
        };
        split_list(args.get(option).unwrap_or_default()).map(check).collect()
    };
    let (delete, revert) = (keys("delete")?, keys("revert")?);
    if let Some(key) = delete.iter().find(|key| revert.contains(key)) {
        let complaint =
            format!("you can't use '-delete {key}' and -revert {key}' at the same time");
        return Err(args::invalid("revert", complaint));
    }
    if wanted.is_empty() && delete.is_empty() && revert.is_empty() {
        bail!("no options specified");
    }
    let vmid = args.vmid()?;
    replication::volumes::check_additions(node, vmid, &wanted)?;
    let _lock = lock::vm(node, vmid)?;
    let config = cfs::load(node, vmid)?;
    if args.get("digest").is_some_and(|digest| digest != config.digest) {
        bail!("checksum mismatch (file change by other user?)");
    }
    if !args.flag("skiplock") {
        config.check_lock()?;
    }
    check_balloon(&config, &wanted)?;
    let shown = |(key, value): (&String, &String)| {
        format!(" -{key} {}", if key == "cipassword" { "<hidden>" } else { value })
    };
    let typed = args.0.iter().filter(|(key, _)| !matches!(key.as_str(), "vmid" | "digest"));
    say!("update VM {vmid}:{}", typed.map(shown).collect::<String>());
    Update { node, vmid, config, force: args.flag("force") }.apply(&wanted, &delete, &revert)
}

fn check_balloon(config: &Config, wanted: &Section) -> Result<()> {
    let value = |key| {
        [wanted, &config.pending, &config.main].into_iter().find_map(|section| section.get(key))
    };
    let memory = value("memory").and_then(|memory| config::memory_mib(memory)).unwrap_or(512);
    let too_large = value("balloon")
        .and_then(|balloon| balloon.parse().ok())
        .is_some_and(|balloon: u64| balloon > memory);
    if too_large && (wanted.contains_key("memory") || wanted.contains_key("balloon")) {
        bail!("balloon value too large (must be smaller than assigned memory)");
    }
    Ok(())
}

pub fn boot_value(order: &[String]) -> String {
    if order.is_empty() { String::new() } else { format!("order={}", order.join(";")) }
}

/// A change to one VM, whose lock is held.
pub struct Update<'a> {
    pub node: &'a Node,
    pub vmid: Vmid,
    pub config: Config,
    pub force: bool,
}

impl Update<'_> {
    pub fn apply(mut self, wanted: &Section, delete: &[String], revert: &[String]) -> Result<()> {
        let (node, vmid, before) = (self.node, self.vmid, self.config.print());
        if !cfs::is_quorate(node) {
            return cfs::store(node, vmid, &self.config);
        }
        // To revert a key is to set it to the value that it has, or else to delete it.
        let (mut wanted, mut delete) = (wanted.clone(), delete.to_vec());
        for key in revert {
            match self.config.get(key) {
                Some(value) => drop(wanted.insert(key.clone(), value.to_owned())),
                None if self.config.pending.contains_key(key) => delete.push(key.clone()),
                None => {}
            }
        }
        if let Err(error) = self.stage(&wanted, &delete) {
            if self.config.print() != before {
                cfs::store(node, vmid, &self.config)?;
            }
            return Err(error);
        }
        let mut config = self.config;
        config.pending.retain(|key, value| config.main.get(key) != Some(value));
        // Proxmox reads back what it staged, which trims values and drops re-attached unused disks.
        let mut config = Config::parse(config.print().as_bytes());
        let outcome = match guest::pid(node, vmid) {
            Some(_) => {
                let touched: Vec<&str> = wanted.keys().chain(&delete).map(String::as_str).collect();
                Ok(pending::hot_plug(node, vmid, &mut config, &touched))
            }
            None => pending::apply_all(node, vmid, &mut config),
        };
        cfs::store(node, vmid, &config)?;
        let complaints: Vec<String> =
            outcome?.iter().map(|(key, message)| format!("{key}: {message}\n")).collect();
        if complaints.is_empty() { Ok(()) } else { Err(args::invalid_all(complaints)) }
    }

    fn stage(&mut self, wanted: &Section, delete: &[String]) -> Result<()> {
        // Each call starts from the current order, whatever order is pending.
        let mut order = self.config.boot_order();
        for key in delete {
            self.stage_deletion(key, &mut order)?;
        }
        // Proxmox takes them in no fixed order. Here existing volumes precede new ones.
        let mut ordered: Vec<_> = wanted.iter().collect();
        ordered.sort_by_key(|(key, value)| {
            options::is_drive(key).then(|| !Props::drive(value).head.contains("-disk-"))
        });
        for (key, value) in ordered {
            if self.config.pending.get(key) != Some(value) {
                self.stage_option(key, value, (wanted, delete), &mut order)?;
            }
        }
        Ok(())
    }

    fn stage_deletion(&mut self, key: &str, order: &mut Vec<String>) -> Result<()> {
        let Self { node, vmid, .. } = *self;
        let Some(value) = self.config.main.get(key).or(self.config.pending.get(key)).cloned()
        else {
            warn!("cannot delete '{key}' - not set in current configuration!");
            return Ok(());
        };
        if options::is_unused(key) {
            self.config.check_protection(&format!("can't remove unused disk '{value}'"))?;
            pending::erase(node, vmid, &self.config, key, &Props::drive(&value))?;
            self.config.main.remove(key);
            self.config.pending.remove(key);
            return Ok(());
        }
        if options::is_drive(key) {
            self.config.check_protection(&format!("can't remove drive '{key}'"))?;
        }
        // If the key has a current drive too, the pending one's volume is left in no config.
        if self.config.pending.remove(key).is_some() && options::is_drive(key) {
            pending::detach(node, vmid, &mut self.config, &Props::drive(&value))?;
        }
        if order.iter().any(|device| device == key) {
            order.retain(|device| device != key);
            self.config.pending.insert("boot".to_owned(), boot_value(order));
        }
        if self.config.main.contains_key(key) {
            pending::set_deletion(&mut self.config, key, Some(self.force));
        }
        Ok(())
    }

    fn stage_option(
        &mut self,
        key: &str,
        value: &str,
        (wanted, delete): (&Section, &[String]),
        order: &mut Vec<String>,
    ) -> Result<()> {
        let staged = match key {
            "tags" => settings::sorted_tags(value),
            "cipassword" if !self.config.is_windows() => hash_unless_hashed(value)?,
            "boot" => {
                let boot = Props::parse(value, &["legacy"]);
                let known = [wanted, &self.config.main, &self.config.pending];
                let is_missing = |device: &&str| {
                    known.iter().all(|keys| !keys.contains_key(*device))
                        || delete.iter().any(|key| key == device)
                };
                if let Some(device) =
                    split_list(boot.get("order").unwrap_or_default()).find(is_missing)
                {
                    bail!("invalid bootorder: device '{device}' does not exist'");
                }
                value.to_owned()
            }
            "vga" => qemu::check_clipboard(value).map(|()| value.to_owned())?,
            "machine" => qemu::check_iommu(value).map(|()| value.to_owned())?,
            "ostype" if !wanted.contains_key("machine") => {
                let mut after = self.config.clone();
                after.set(key, value);
                let pinned = settings::pinned_machine(self.node, &after);
                self.config.pending.extend(pinned.map(|machine| ("machine".to_owned(), machine)));
                value.to_owned()
            }
            _ if options::is_drive(key) => {
                if key == "tpmstate0" {
                    check_tpm_version(self.config.get(key), value)?;
                }
                if let Some(old) = self.config.pending.remove(key) {
                    pending::detach(self.node, self.vmid, &mut self.config, &Props::drive(&old))?;
                }
                let mut maker = Maker::new(self.node, self.vmid);
                let stored =
                    maker.realise(&self.config, key, value).inspect_err(|_| maker.roll_back())?;
                if Props::drive(&stored).is_removable()
                    && !order.is_empty()
                    && order.iter().all(|device| device != key)
                {
                    order.push(key.to_owned());
                    self.config.pending.insert("boot".to_owned(), boot_value(order));
                }
                stored
            }
            _ => value.to_owned(),
        };
        pending::set_deletion(&mut self.config, key, None);
        self.config.pending.insert(key.to_owned(), staged);
        if options::is_drive(key) {
            cfs::store(self.node, self.vmid, &self.config)?;
        }
        Ok(())
    }
}

fn check_tpm_version(old: Option<&str>, new: &str) -> Result<()> {
    let (old, new) = (Props::drive(old.unwrap_or_default()), Props::drive(new));
    let [from, to] = [&old, &new].map(|drive| drive.get("version").unwrap_or("v1.2"));
    if old.head == new.head && from != to {
        bail!("cannot change TPM state version after creation");
    }
    Ok(())
}

fn hash_unless_hashed(password: &str) -> Result<String> {
    let rest = ["$1$", "$5$", "$6$", "$2a$", "$2y$"]
        .iter()
        .find_map(|scheme| password.strip_prefix(scheme));
    if rest.is_some_and(|rest| rest.contains('$')) {
        return Ok(password.to_owned());
    }
    let salt = files::random::<6>().context("cannot make a salt")?;
    let hash = ShaCrypt::SHA256.hash_password_with_salt(password.as_bytes(), &salt);
    Ok(hash
        .map_err(|error| anyhow!("cannot hash the password: {error}"))?
        .as_str()
        .replace("rounds=5000$", ""))
}
