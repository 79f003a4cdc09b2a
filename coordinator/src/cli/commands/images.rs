//! `image list`, `bake`, `prune` and `update`.

use serde_json::json;

use crate::cli::args::ImageCommand;
use crate::cli::{Exit, Reply, Result, Session, consent, json, render};

pub async fn run(session: &Session, command: ImageCommand) -> Result<Reply> {
    match command {
        ImageCommand::Bake(args) => super::bake::run(session, args).await,
        ImageCommand::List => {
            let client = session.connect().await?;
            let entries = client.images().await?;
            Ok(Reply::new(render::cluster::images(&entries), json::images(&entries)))
        }
        ImageCommand::Prune { names, yes, dry_run } => {
            let client = session.connect().await?;
            let unused = client.unused_images(names).await?;
            if unused.is_empty() {
                return Ok(Reply::new("Nothing to prune.", json::images(&[])));
            }
            let table = render::cluster::images(&unused);
            if dry_run {
                return Ok(Reply::new(table, json::images(&unused)).note("Nothing was changed."));
            }
            session.preview(&(table + "\n"));
            consent::confirm(yes).await?;
            let pruned = client.prune_images(unused).await?;
            let exit = Exit::failed_if(pruned.iter().any(|entry| entry.failure.is_some()));
            Ok(Reply::new(render::cluster::pruned(&pruned), json::images(&pruned)).exit(exit))
        }
        ImageCommand::Update { names } => {
            let urls = session.connect().await?.update_images(names).await?;
            let again = "The next apply downloads these again.";
            let note = if urls.is_empty() { "No URL was pinned." } else { again };
            Ok(Reply::new(urls.join("\n"), json!({"urls": urls})).note(note))
        }
    }
}
