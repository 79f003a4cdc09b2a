//! `doctor`: the coordinator's health checks, and one of this command's own version.

use drover_proto::pb::{self, finding::Level};

use crate::cli::{Exit, Reply, Result, Session, json, render};

pub async fn run(session: &Session, fix: bool) -> Result<Reply> {
    let client = session.connect().await?;
    let mut findings = client.doctor(fix).await?;
    if let Some(message) = client.versions(false).await?.warning() {
        let (level, check) = (Level::Warning.into(), "version".to_owned());
        findings.push(pb::Finding { level, check, message, ..Default::default() });
    }
    let open = || findings.iter().filter(|finding| !finding.fixed);
    let fixable = !fix && open().any(|finding| finding.ours);
    Ok(Reply::new(render::cluster::findings(&findings), json::findings(&findings))
        .note(if fixable { "Next: drover doctor --fix" } else { "" })
        .exit(Exit::failed_if(open().any(|finding| finding.level() == Level::Error))))
}
