//! What each step of building a guest still needs.

use std::collections::BTreeSet;

use drover_proto::pb::disk::Kind;
use drover_proto::pb::image_supply::Source;
use drover_proto::pb::report::State;
use drover_proto::pb::{Failure, Reason};
use drover_proto::{ImageKey, Size, Vmid, pb};

use super::ownership::Presence;
use super::perform::{Action, Need, Obstacle};
use super::{Driver, Halt, Order, Step};
use crate::admission::Weight;
use crate::images::FetchError;
use crate::journal::{Footprint, Target};
use crate::marker::Marker;
use crate::pve::call::{Call, CloneOptions};
use crate::pve::config::Config;
use crate::pve::drive::{Drive, storage_of};
use crate::pve::facts::clone_obstacles;
use crate::pve::storage::Storage;
use crate::pve::swap;

/// LVM rounds a disk up to its extents, so a base can be this much larger than its image.
const ROUNDING_MIB: u64 = 4;

const BASE_NOTES: &str = "A base template that drover clones VMs from. `drover image prune` removes it once nothing needs it.";

/// What has become of a template that is to be cloned.
enum Origin {
    Awaited,
    Ready(Vmid, Config),
    Failed,
    Gone(u32),
}

impl Driver {
    pub(super) async fn fetch(&mut self) -> Result<(), Halt> {
        if !matches!(self.presence()?, Presence::Absent | Presence::NoQuorum) {
            return Ok(());
        }
        let context = self.context.clone();
        let key: Option<ImageKey> =
            self.order.recipe.from_image().and_then(|origin| origin.image.parse().ok());
        let (Some(key), Some(source)) =
            (key, self.order.image.clone().and_then(|supply| supply.source))
        else {
            return Err(Halt::failed(
                Reason::ImageUnavailable,
                "the coordinator did not say where the image is",
                "apply again",
            ));
        };
        let gone = match &source {
            Source::Volume(file) => {
                Some(format!("{} has changed or gone since the plan", file.volume))
            }
            Source::Blob(_) => None,
        };
        let path = match source {
            Source::Blob(blob) => self.pull(&blob).await?,
            Source::Volume(file) => {
                let (path, volume) = (context.node.image_file(&file.volume)?, file.volume.clone());
                let storage = volume.split(':').next().unwrap_or_default().to_owned();
                let look = {
                    let path = path.clone();
                    move || Ok(crate::images::peek(&path, &volume).ok())
                };
                let seen = context
                    .census
                    .visit(&storage, context.settings.storage_timeout, look)
                    .await
                    .map_err(Halt::storage_away)?;
                if seen.and_then(|peek| peek.file).as_ref() != Some(&file) {
                    return Err(Halt::invalid(gone.unwrap_or_default()));
                }
                path
            }
        };
        self.entry.report.progress = None;
        self.say("checking the image");
        let checked = self.unless_superseded(context.images.importable(&key, &path)).await?;
        self.image = Some(checked.map_err(|failure| match &gone {
            Some(gone) if !path.exists() => Halt::invalid(gone),
            _ => Halt::Failed(failure),
        })?);
        Ok(())
    }

    async fn pull(&mut self, blob: &pb::Blob) -> Result<std::path::PathBuf, Halt> {
        let context = self.context.clone();
        if let Some(path) = context.images.cached(blob) {
            return Ok(path);
        }
        self.say("waiting for the coordinator, which has the image");
        let mut channels = context.channel.subscribe();
        let connected = async {
            channels.wait_for(Option::is_some).await.ok().and_then(|channel| channel.clone())
        };
        let channel = self.unless_superseded(connected).await?.ok_or(Halt::Superseded)?;
        self.say("receiving the image");
        let (vmid, report) = (self.order.vmid.get(), self.entry.report.clone());
        let show = |progress| {
            context.board.post(vmid, &pb::Report { progress: Some(progress), ..report.clone() })
        };
        self.unless_superseded(context.images.fetch(channel, blob, &show)).await?.map_err(|error| {
            match error {
                FetchError::Failed(failure) => Halt::Failed(failure),
                FetchError::Link(status) => {
                    let message =
                        format!("cannot get the image from the coordinator: {}", status.message());
                    Halt::Setback(Failure::new(Reason::ImageUnavailable, message, "apply again"))
                }
            }
        })
    }

    /// The guest is absent: the call that makes it.
    pub(super) fn inspect_origin(&self) -> Result<Need, Halt> {
        let vmid = self.order.vmid;
        if let Some(obstacle) = self.obstacle(vmid, &Config::default(), true) {
            return Ok(obstacle);
        }
        match &self.order.recipe.origin {
            Some(pb::recipe::Origin::FromTemplate(origin)) => self.inspect_source(origin),
            Some(pb::recipe::Origin::FromImage(origin)) => {
                let storage = self.image_storage(&origin.storage)?;
                let image = self
                    .image
                    .as_ref()
                    .ok_or_else(|| std::io::Error::other("the image is yet to be fetched"))?;
                let call = Call::import(
                    vmid,
                    &self.order.name,
                    &self.marker().added_to(BASE_NOTES),
                    &storage,
                    image,
                );
                Ok(Need::from(Action {
                    weight: Weight::Copy,
                    footprint: Footprint {
                        storages: vec![storage.id.clone()],
                        ..Footprint::default()
                    },
                    total_bytes: self.order.image.as_ref().map_or(0, |image| image.virtual_bytes),
                    ..Action::new(call, format!("importing to {}", storage.id), Some(storage.id))
                }))
            }
            None => {
                Err(Halt::invalid("this agent does not know how to make such a guest; upgrade it"))
            }
        }
    }

    fn image_storage(&self, id: &str) -> Result<Storage, Halt> {
        let node = &self.context.node;
        let storage = node.storage(id)?.filter(|storage| storage.holds("images"));
        storage.ok_or_else(|| {
            Halt::invalid(format!("{} has no storage `{id}` that holds disk images", node.name))
        })
    }

    /// One of drover's own templates if `uid` is set, else the user's.
    fn template(&self, uid: &str, vmid: u32) -> Result<Origin, Halt> {
        let context = &self.context;
        let (vmid, state) = match context.board.get(uid) {
            _ if uid.is_empty() => (vmid, State::Ready),
            Some((vmid, report)) => (vmid, report.state()),
            None => (vmid, State::Working),
        };
        let is_it = |vmid, config: &Config| {
            let mark = Marker::find(&config.description, &context.ca, vmid);
            config.is_template() && (uid.is_empty() || mark.is_some_and(|mark| mark.uid == uid))
        };
        Ok(match (state, Vmid::try_from(vmid)) {
            (State::Working, _) => Origin::Awaited,
            (State::Ready, Ok(source)) => match context.node.config(source)? {
                Some(config) if is_it(source, &config) => Origin::Ready(source, config),
                _ => Origin::Gone(vmid),
            },
            (State::Ready, Err(_)) => Origin::Gone(vmid),
            _ => Origin::Failed,
        })
    }

    fn inspect_source(&self, origin: &pb::FromTemplate) -> Result<Need, Halt> {
        let context = &self.context;
        // A preset only saves time, so no VM fails for want of it.
        let found = match self.order.preset.as_ref().map(|uid| self.template(uid, 0)).transpose()? {
            Some(preset @ (Origin::Awaited | Origin::Ready(..))) => preset,
            _ => self.template(&origin.uid, origin.vmid)?,
        };
        let (source, config) = match found {
            Origin::Ready(source, config) => (source, config),
            Origin::Gone(source) => {
                let node = &context.node.name;
                return Err(Halt::invalid(format!(
                    "VM {source} is no longer that template on {node}"
                )));
            }
            // The coordinator ends the wait for one that has failed.
            Origin::Awaited | Origin::Failed => {
                let detail = "waiting for its template".into();
                return Ok(Need::Wait(Obstacle { detail, verdict: None }));
            }
        };
        if let Some(obstacle) = self.obstacle(source, &config, false) {
            return Ok(obstacle);
        }
        if let Some(obstacle) = clone_obstacles(&config).first() {
            return Err(Halt::invalid(format!("template {source} cannot be cloned: {obstacle}")));
        }
        let boot = config.boot_disk();
        if let (Some(wanted), Some(held)) =
            (self.order.settings.disk_bytes.map(Size), boot.as_ref().and_then(Drive::size))
            && wanted.mib() + ROUNDING_MIB < held.mib()
        {
            return Err(Halt::invalid(format!(
                "disk is {wanted}, but its source is {held}, and disks cannot shrink"
            )));
        }

        let mut disks = config.drives();
        disks.retain(|drive| drive.kind().is_some());
        let target = (!origin.storage.is_empty())
            .then(|| self.image_storage(&origin.storage))
            .transpose()?;
        let storages: BTreeSet<&str> = disks.iter().filter_map(Drive::storage).collect();
        let storages: Vec<String> = target.as_ref().map_or_else(
            || storages.into_iter().map(str::to_owned).collect(),
            |to| vec![to.id.clone()],
        );
        let home = target.map(|target| target.id).or_else(|| Some(boot?.storage()?.to_owned()));

        let of_base = config.description.starts_with(BASE_NOTES) && !self.order.recipe.template;
        let inherited = if of_base { "" } else { &config.description };
        let description =
            self.marker().added_to(self.order.settings.description.as_deref().unwrap_or(inherited));
        let elsewhere = self.order.recipe.node != *context.node.name;
        let mut onto = context.node.storages()?;
        onto.retain(|it| storages.contains(&it.id));
        // Migration never converts, and only raw can go to storage that has no files.
        let sends_qcow2 = origin.migrate_storage.is_empty()
            && onto.iter().all(|it| it.wants_qcow2() && !it.traps_qcow2());
        let options = CloneOptions {
            name: &self.order.name,
            description: &description,
            full: origin.full,
            storage: Some(origin.storage.as_str())
                .filter(|storage| origin.full && !storage.is_empty()),
            format: (origin.migrate && !sends_qcow2).then_some("raw"),
            target: (elsewhere && !origin.migrate).then_some(&self.order.recipe.node),
        };
        let copied = disks.iter().filter(|disk| origin.full && disk.kind() == Some(Kind::Data));
        Ok(Need::from(Action {
            weight: if origin.full { Weight::Copy } else { Weight::Light },
            footprint: Footprint { storages, ..Footprint::default() },
            total_bytes: copied
                .filter_map(Drive::size)
                .fold(0, |sum, size| sum.saturating_add(size.0)),
            ..Action::new(
                Call::clone_of(source, self.order.vmid, &options),
                if origin.full { "copying its disks" } else { "cloning" },
                home,
            )
        }))
    }

    /// The guest is there and ours.
    pub(super) fn inspect_build(&mut self, step: Step, config: &Config) -> Result<Need, Halt> {
        let (node, vmid) = (&self.context.node, self.order.vmid);
        let Order { recipe, settings, .. } = &self.order;
        Ok(match step {
            Step::Migrate if recipe.node != *node.name => {
                let storage = recipe
                    .from_template()
                    .map(|origin| origin.migrate_storage.as_str())
                    .filter(|id| !id.is_empty());
                let action = Action::on(
                    config,
                    Call::migrate(vmid, &recipe.node, storage),
                    format!("sending it to {}", recipe.node),
                );
                let total_bytes = config
                    .drives()
                    .iter()
                    .filter(|drive| drive.kind().is_some())
                    .filter_map(Drive::size)
                    .map(|size| size.0)
                    .fold(0, u64::saturating_add);
                let mut erases = config.volumes();
                let shared: Vec<Storage> =
                    node.storages()?.into_iter().filter(Storage::is_shared).collect();
                erases.retain(|volume| {
                    config.owner_of(volume) == Some(vmid)
                        && !shared.iter().any(|storage| storage_of(volume) == Some(&storage.id))
                });
                let own = erases.iter().filter_map(|volume| storage_of(volume));
                let storages = BTreeSet::from_iter(own.map(|own| storage.unwrap_or(own)));
                let target = Some(Target {
                    node: recipe.node.clone(),
                    storages: storages.into_iter().map(str::to_owned).collect(),
                    volumes_before: Vec::new(),
                });
                let footprint = Footprint { erases, target, ..Footprint::default() };
                Action { weight: Weight::Copy, total_bytes, footprint, ..action }.into()
            }
            Step::Template if !self.is_whole_template(config)? => {
                // A disk that was renamed but not yet written to the config would be left behind.
                let storages = config
                    .drives()
                    .iter()
                    .filter_map(|drive| Some(drive.storage()?.to_owned()))
                    .collect();
                let footprint = Footprint { storages, ..Footprint::default() };
                Action {
                    footprint,
                    ..Action::on(config, Call::template(vmid), "making it a template")
                }
                .into()
            }
            Step::Clone if self.entry.report.system_disks.is_empty() => {
                self.entry.report.system_disks =
                    swap::disks(config).map(|drive| drive.key).collect();
                Need::Nothing
            }
            Step::Pool => match &settings.pool {
                Some(pool)
                    if !node.pools()?.get(pool).is_some_and(|members| members.contains(&vmid)) =>
                {
                    let mut call = match self.context.pve_version.get() {
                        Some(version) if version.starts_with("8.0") => {
                            Call::join_flat_pool(vmid, pool)
                        }
                        _ => Call::join_pool(vmid, pool),
                    };
                    if node.pools()?.values().any(|members| members.contains(&vmid)) {
                        call = call.option("allow-move", 1);
                    }
                    Action::new(call, format!("joining pool {pool}"), None).into()
                }
                _ => Need::Nothing,
            },
            Step::Ha if !node.is_ha_resource(vmid)? => {
                Action::new(Call::join_ha(vmid, node.is_running(vmid)), "enrolling it in HA", None)
                    .into()
            }
            _ => Need::Nothing,
        })
    }

    /// `qm template` sets the flag first, and exits 0 even if it then fails to rename a disk.
    pub(super) fn is_whole_template(&self, config: &Config) -> std::io::Result<bool> {
        let storages = self.context.node.storages()?;
        let renames = |id| {
            storages
                .iter()
                .any(|storage| Some(storage.id.as_str()) == id && storage.has_linked_clones())
        };
        let drives = config.drives();
        let mut disks =
            drives.iter().filter(|drive| matches!(drive.kind(), Some(Kind::Data | Kind::Efi)));
        Ok(config.is_template() && disks.all(|disk| disk.is_base() || !renames(disk.storage())))
    }
}
