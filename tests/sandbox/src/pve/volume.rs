//! Volume ids, and the sparse file behind each.
//!
//! Block volumes are raw files, except linked clones: so that cloning costs nothing, those are
//! qcow2 overlays on a hidden hard link to their origin, which outlives the origin as a thin
//! snapshot does.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use super::image;
use super::storage::{Family, Storage};
use crate::node::{Node, Vmid};

/// Each kind of content, and its usual folder on a file storage.
pub const CONTENT_FOLDERS: [(&str, &str); 6] = [
    ("images", "images"),
    ("iso", "template/iso"),
    ("vztmpl", "template/cache"),
    ("backup", "dump"),
    ("snippets", "snippets"),
    ("import", "import"),
];

/// Starts the name of a block clone's link to its origin: `.origin.RANDOM.BASE`.
pub const ORIGIN_PREFIX: &str = ".origin.";

#[derive(Clone)]
pub struct Volume<'a> {
    pub storage: Storage<'a>,
    pub content: &'static str,
    /// The file or block device's own name.
    pub name: String,
    pub owner: Option<Vmid>,
    /// The volume name of the base that the id starts with, for a linked clone.
    pub base: Option<String>,
    pub format: String,
}

/// The VMID in a name such as `vm-100-disk-0`.
fn owner_in(name: &str) -> Option<Vmid> {
    let (vmid, rest) = name.strip_prefix("vm-").or(name.strip_prefix("base-"))?.split_once('-')?;
    vmid.parse().ok().filter(|_| !rest.is_empty() && !rest.contains(['/', ' ']))
}

impl<'a> Storage<'a> {
    /// Parses the part of a volume id after the colon.
    pub fn volume(&self, volname: &str) -> Result<Volume<'a>> {
        let volume = |content, name: &str, owner, base: Option<String>, format: &str| Volume {
            storage: self.clone(),
            content,
            name: name.to_owned(),
            owner,
            base,
            format: format.to_owned(),
        };
        let parts: Vec<&str> = volname.split('/').collect();
        if self.family != Family::Files {
            let (base, name) = match parts[..] {
                [base, name] if self.family == Family::Zfs && base.starts_with("base-") => {
                    (Some(base), name)
                }
                _ => (None, volname),
            };
            let allowed = self.family != Family::Lvm || name.starts_with("vm-");
            let kind = if self.family == Family::Zfs { "zfs" } else { "lvm" };
            let own_form = name.strip_prefix("pm-").filter(|_| self.is_linstor());
            let owner = own_form.and_then(|rest| rest.split_once('_')?.1.parse().ok());
            let owner = owner.or(owner_in(name).filter(|_| allowed));
            owner.with_context(|| format!("unable to parse {kind} volume name '{volname}'"))?;
            return Ok(volume("images", name, owner, base.map(str::to_owned), "raw"));
        }
        let extension = volname.rsplit_once('.').map_or("", |(_, extension)| extension);
        let is_image = matches!(extension, "raw" | "qcow2" | "vmdk");
        let disk = |vmid: &str, name: &str, base| {
            if !is_image || name.contains(' ') {
                bail!("unable to parse volume filename '{name}'");
            }
            Ok(volume("images", name, vmid.parse().ok(), base, extension))
        };
        let is_vmid = |text: &str| text.parse::<Vmid>().is_ok();
        match parts[..] {
            [vmid, name] if is_vmid(vmid) => disk(vmid, name, None),
            [of, base, vmid, name] if is_vmid(of) && is_vmid(vmid) => {
                disk(vmid, name, Some(format!("{of}/{base}")))
            }
            ["iso", name] if matches!(extension.to_lowercase().as_str(), "iso" | "img") => {
                Ok(volume("iso", name, None, None, "iso"))
            }
            ["vztmpl", name] if name.contains(".tar") => {
                Ok(volume("vztmpl", name, None, None, &format!("t{extension}")))
            }
            ["import", name] if is_image || matches!(extension, "ova" | "ovf") => {
                Ok(volume("import", name, None, None, extension))
            }
            ["snippets", name] if !name.is_empty() => {
                Ok(volume("snippets", name, None, None, "snippet"))
            }
            _ => bail!("unable to parse directory volume name '{volname}'"),
        }
    }

    /// The disk image `name` of a VM.
    pub fn image(&self, vmid: Vmid, name: &str) -> Result<Volume<'a>> {
        match self.family {
            Family::Files => self.volume(&format!("{vmid}/{name}")),
            _ => self.volume(name),
        }
    }
}

impl<'a> Volume<'a> {
    pub fn parse(node: &'a Node, volid: &str) -> Result<Self> {
        let (storage, volname) = volid
            .split_once(':')
            .with_context(|| format!("unable to parse volume ID '{volid}'"))?;
        Storage::find(node, storage)?.volume(volname)
    }

    /// The volume name without any base.
    pub fn own_volname(&self) -> String {
        match (self.storage.family, self.owner) {
            (Family::Files, Some(vmid)) => format!("{vmid}/{}", self.name),
            (Family::Files, None) => format!("{}/{}", self.content, self.name),
            _ => self.name.clone(),
        }
    }

    pub fn id(&self) -> String {
        let base = self.base.as_ref().map_or(String::new(), |base| format!("{base}/"));
        format!("{}:{base}{}", self.storage.id(), self.own_volname())
    }

    pub fn path(&self) -> PathBuf {
        match (self.storage.family, self.owner) {
            (Family::Files, Some(_)) => self.storage.folder("images").join(self.own_volname()),
            (Family::Files, None) => self.storage.folder(self.content).join(&self.name),
            _ => self.storage.dir().join(&self.name),
        }
    }

    pub fn shown_path(&self) -> String {
        self.storage.node.shown(&self.path())
    }

    pub fn is_base(&self) -> bool {
        self.content == "images" && self.name.starts_with("base-")
    }

    fn backing(&self) -> Option<String> {
        image::qcow2_header(&self.path())?.1
    }

    /// The hidden link behind a linked clone on block storage.
    pub fn origin(&self) -> Option<String> {
        let is_origin = |name: &String| name.starts_with(ORIGIN_PREFIX) && !name.contains('/');
        (self.storage.family != Family::Files).then(|| self.backing()).flatten().filter(is_origin)
    }

    /// The format of the file, which for a block clone is not that of the volume.
    pub fn file_format(&self) -> &str {
        match self.format.as_str() {
            _ if self.origin().is_some() => "qcow2",
            "iso" | "snippet" => "raw",
            format => format,
        }
    }

    /// The virtual size; `None` if the volume does not exist or is unreadable.
    pub fn size(&self) -> Option<u64> {
        match self.file_format() {
            "qcow2" => Some(image::qcow2_header(&self.path())?.0),
            "vmdk" => Some(image::probe(&self.path(), Some("vmdk")).ok()?.virtual_size),
            _ => Some(self.path().metadata().ok()?.len()),
        }
    }

    pub fn existing_size(&self) -> Result<u64> {
        self.storage.activate()?;
        self.size().with_context(|| match self.storage.family {
            Family::Files => format!("volume '{}' does not exist", self.id()),
            Family::Zfs => format!(
                "zfs error: cannot open '{}/{}': dataset does not exist",
                self.storage.group(),
                self.name
            ),
            _ => format!("no such logical volume {}/{}", self.storage.group(), self.name),
        })
    }

    /// Fills in the base as the storage records it. LVM-thin records none.
    pub fn with_recorded_base(mut self) -> Self {
        self.base = match self.storage.family {
            Family::Files if self.format == "qcow2" => {
                self.backing().and_then(|file| Some(file.strip_prefix("../")?.to_owned()))
            }
            Family::Zfs => {
                self.origin().and_then(|link| Some(link.splitn(4, '.').nth(3)?.to_owned()))
            }
            _ => None,
        };
        self
    }

    pub fn has_linked_clones(&self) -> bool {
        let name = Some(self.own_volname());
        self.is_base() && self.storage.images(None).iter().any(|volume| volume.base == name)
    }
}
