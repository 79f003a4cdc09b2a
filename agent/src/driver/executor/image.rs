//! `Fetch`: gets the image that a base is imported from, and checks it.

use std::path::PathBuf;

use drover_proto::pb::image_supply::Source;
use drover_proto::{ImageKey, pb};
use tracing::Level;

use super::Executor;
use crate::driver::{Halt, Presence, Reason, Result, fail, invalid, retry};
use crate::images::{FetchError, peek};

pub async fn fetch(exec: &mut Executor) -> Result {
    if !matches!(exec.presence()?, Presence::Absent | Presence::NoQuorum) {
        return Ok(());
    }
    let (context, order) = (exec.context.clone(), &exec.guest.order);
    let key = order.spec.from_image().and_then(|origin| origin.image.parse::<ImageKey>().ok());
    let Some((key, source)) = key.zip(order.image.clone().and_then(|image| image.source)) else {
        let message = "the coordinator did not say where the image is";
        return fail(Reason::ImageUnavailable, message, "apply again");
    };
    let changed = |file: &pb::VolumeFile| {
        invalid(&format!("{} has changed or gone since the plan", file.volume))
    };
    let path = match &source {
        Source::Blob(blob) => pull(exec, blob).await?,
        Source::Volume(file) => {
            let (path, volume) = (context.node.image_file(&file.volume)?, file.volume.clone());
            let (storage, peeked) = (file.volume.split(':').next().unwrap_or(""), path.clone());
            let read = move || Ok(peek(&peeked, &volume).ok().and_then(|it| it.file));
            let seen = context.storages.visit(storage, read).await;
            if seen.map_err(Halt::storage_unavailable)?.as_ref() != Some(file) {
                return changed(file);
            }
            path
        }
    };
    exec.guest.entry.report.progress = None;
    exec.show("checking the image");
    match (exec.unless_superseded(context.images.importable(&key, &path)).await?, &source) {
        (Ok(image), _) => exec.guest.image = Some(image),
        (Err(_), Source::Volume(file)) if !path.exists() => return changed(file),
        (Err(failure), _) => return Err(Halt::Failed(failure)),
    }
    Ok(())
}

async fn pull(exec: &mut Executor, blob: &pb::Blob) -> Result<PathBuf> {
    let context = exec.context.clone();
    if let Some(path) = context.images.cached(blob) {
        return Ok(path);
    }
    let stored =
        exec.guest.order.image.as_ref().map(|it| &it.stored_at).filter(|it| !it.is_empty());
    if let Some(stored) = stored.map(|path| context.node.path(path)) {
        exec.show("checking the image");
        match exec.unless_superseded(context.images.link(blob, &stored)).await? {
            Ok(path) => return Ok(path),
            Err(error) => {
                exec.log(Level::DEBUG, format_args!("cannot share {}: {error}", stored.display()))
            }
        }
    }
    let channel = exec.channel("which has the image").await?;
    exec.show("receiving the image");
    let (vmid, report) = (exec.guest.vmid().get(), &exec.guest.entry.report);
    let show = |progress| {
        context.reports.put(vmid, &pb::Report { progress: Some(progress), ..report.clone() });
    };
    match exec.unless_superseded(context.images.fetch(channel, blob, &show)).await? {
        Ok(path) => Ok(path),
        Err(FetchError::Failed(failure)) => Err(Halt::Failed(failure)),
        Err(FetchError::Link(status)) => {
            let message =
                format!("cannot get the image from the coordinator: {}", status.message());
            retry(Reason::ImageUnavailable, &message, "apply again")
        }
    }
}
