//! The node on which the run takes place, checked before anything is made.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use drover_acceptance::proxmox::owned_volumes;
use drover_acceptance::samples::{make_image, random_hex};
use drover_agent::pve::Node;
use drover_agent::pve::storage::Storage;
use tempfile::TempDir;

use crate::api::Api;
use crate::contest::{Contestant, Scenario, entries};
use crate::qm::{Qm, call};
use crate::work::{HARDWARE, Work};
use crate::{Args, ansible, rig};

pub struct Site {
    pub args: Args,
    /// Begins the name of everything this run makes itself.
    pub run: String,
    pub node: Node,
    pub storage: Storage,
    pub work: Work,
    pub api: Api,
    /// The version of Proxmox VE.
    pub version: String,
    pub preloaded: Qm,
    /// The CA fingerprints of this run's coordinators, which their VMs' markers carry.
    pub authorities: RefCell<Vec<String>>,
    pub folder: TempDir,
}

/// Removed when dropped.
pub struct Image {
    pub file: tempfile::TempPath,
    pub volume: String,
}

impl Site {
    pub async fn survey(args: Args) -> Result<Self> {
        let entries = entries(&args)?;
        let run = format!("bench-{}", random_hex(4)?);
        let work = Work::new(&run, args.vmids, args.vms, &args.bridge)?;
        let node = Node::open(Path::new("/")).context("run this as root on a Proxmox VE node")?;
        ensure!(rustix::process::geteuid().is_root(), "run this as root");
        let storage = storage(&node, "--storage", &args.storage, "images")?;
        ensure!(storage.has_linked_clones(), "{} has no linked clones; choose another", storage.id);
        let bridges = node.bridges();
        ensure!(
            bridges.contains(&args.bridge),
            "there is no bridge {}; give --bridge one of: {}",
            args.bridge,
            bridges.join(", ")
        );
        if args.scenarios.contains(&Scenario::Image) {
            import_folder(&node, &args)?;
        }
        if entries.iter().any(|entry| entry.contestant.is_drover()) {
            rig::programs(&args)?;
        }
        if entries.iter().any(|entry| entry.contestant == Contestant::Ansible) {
            ansible::expect_installed(&args)?;
        }
        let api = Api::new(&args, &node.name)?;
        let folder = std::path::absolute(&args.work_dir)
            .and_then(|dir| TempDir::with_prefix_in(format!("drover-{run}-"), dir))
            .with_context(|| format!("cannot write in --work-dir {}", args.work_dir.display()))?;
        let site = Self {
            version: api.version().await?,
            preloaded: Qm::preloaded(&node, &folder.path().join("preloaded")).await?,
            authorities: RefCell::default(),
            args,
            run,
            node,
            storage,
            work,
            api,
            folder,
        };
        let (taken, range) = (site.occupants().await?, site.args.vmids);
        let taken = Vec::from_iter(taken.into_iter().map(|(_, what)| what));
        ensure!(taken.is_empty(), "{range} holds {}; choose an unused range", taken.join(", "));
        Ok(site)
    }

    /// The cluster's guests and the storage's volumes in the range, each with its VMID.
    pub async fn occupants(&self) -> Result<Vec<(u32, String)>> {
        let guests = self.node.vmlist()?.into_keys().map(|id| (id.get(), format!("guest {id}")));
        let listing = self.preloaded.run(&call("pvesm", &[&"list", &self.storage.id])).await?;
        let range = self.args.vmids.first().get()..=self.args.vmids.last().get();
        Ok(guests.chain(owned_volumes(&listing)?).filter(|(id, _)| range.contains(id)).collect())
    }

    /// A system disk on the storage, as drover makes it from an image.
    pub fn disk(&self, origin: &str) -> String {
        let format = if self.storage.is_file_based() { ",format=qcow2" } else { "" };
        format!("{}:{origin}{format},discard=on,iothread=1", self.storage.id)
    }

    pub fn cloud_init_drive(&self) -> String {
        format!("{}:cloudinit", self.storage.id)
    }

    pub fn template_name(&self) -> String {
        format!("{}-template", self.run)
    }

    /// Its disk is empty, since a linked clone reads none of it.
    pub async fn make_template(&self) -> Result<()> {
        let vmid = self.work.template;
        let create = call("qm", &[&"create", &vmid])
            .option("name", self.template_name())
            .option("scsi0", self.disk("1"))
            .option("ide2", self.cloud_init_drive());
        let create = HARDWARE.iter().fold(create, |call, (key, value)| call.option(key, value));
        self.preloaded.run(&create).await?;
        self.preloaded.run(&call("qm", &[&"template", &vmid])).await?;
        Ok(())
    }

    pub fn make_image(&self) -> Result<Image> {
        let folder = import_folder(&self.node, &self.args)?;
        std::fs::create_dir_all(&folder)?;
        let workshop = TempDir::new_in(&folder)?;
        let name = format!("drover-{}.qcow2", self.run);
        let file = tempfile::TempPath::try_from_path(folder.join(&name))?;
        std::fs::rename(make_image(workshop.path(), self.args.image_mib)?, &file)?;
        Ok(Image { file, volume: format!("{}:import/{name}", self.args.import_storage) })
    }
}

fn storage(node: &Node, flag: &str, id: &str, content: &str) -> Result<Storage> {
    let mut fit = node.storages()?;
    fit.retain(|storage| storage.holds(content));
    fit.iter().find(|storage| storage.id == id).cloned().with_context(|| {
        let ids = Vec::from_iter(fit.iter().map(|storage| storage.id.as_str()));
        let others = if ids.is_empty() { "none".to_owned() } else { ids.join(", ") };
        format!(
            "{flag} {id} is not a storage with the content `{content}`; this node has: {others}"
        )
    })
}

fn import_folder(node: &Node, args: &Args) -> Result<PathBuf> {
    let storage = storage(node, "--import-storage", &args.import_storage, "import")?;
    storage
        .folder("import")
        .with_context(|| format!("{} has no folder; choose another", storage.id))
}
