//! From the text in `definition` to drover's plan of it.

use drover::cli::describe::printable;
use drover::fleet::{self, Fleet};
use drover::images;
use drover_client::{Allow, Client, Consent, Consents, Error as ClientError, Plan};
use drover_proto::{FleetName, pb};

use crate::plugin::{Diagnostics, Result};

/// A definition, with the files, variables and images that it refers to.
pub struct Definition {
    pub fleet: FleetName,
    source: pb::FleetSource,
    /// Found without a coordinator.
    errors: Vec<pb::Problem>,
}

impl Definition {
    pub async fn load(text: String, allow: &Consents) -> Result<Self> {
        let loading = tokio::task::spawn_blocking(|| Self::read(text));
        let mut definition = loading
            .await
            .map_err(|error| Diagnostics::error("Reading `definition` was aborted", error))??;
        definition.source.delete_snapshots =
            allow.contains(&Consent::Known(Allow::DeleteSnapshots));
        Ok(definition)
    }

    fn read(text: String) -> Result<Self> {
        refuse_secrets(&text)?;
        let mut source =
            fleet::load_text("definition", text).map_err(|problem| refusal(&[problem]))?;
        let fleet::Parsed { fleet, errors, .. } = fleet::parse(&source);
        let fleet = fleet.ok_or_else(|| refusal(&errors))?;
        source.images =
            fleet.local_images().into_keys().map(|it| (it.to_owned(), probe(&fleet, it))).collect();
        Ok(Self { fleet: fleet.name.value, source, errors })
    }

    /// A definition with errors is still sent, so that those only the clusters can show come with them.
    pub async fn plan(&self, client: Result<Client>) -> Result<Plan> {
        let client =
            client.map_err(|it| if self.errors.is_empty() { it } else { refusal(&self.errors) })?;
        Plan::new(&client, self.source.clone()).await.map_err(explain)
    }
}

/// Paths begin in Terraform's working folder, as those of its own functions do.
pub fn local_path(written: &str) -> std::path::PathBuf {
    fleet::local_path("".as_ref(), written)
}

fn probe(fleet: &Fleet, written: &str) -> pb::LocalImage {
    images::probe_file_with_sha512(&local_path(written), fleet.needs_sha512(written))
}

pub fn refuse_secrets(text: &str) -> Result<()> {
    let mut secrets =
        fleet::written_secrets(&pb::FleetSource { text: text.into(), ..Default::default() });
    for secret in &mut secrets {
        secret.notes.push("Terraform would keep it in every plan and in the state".into());
    }
    if secrets.is_empty() { Ok(()) } else { Err(refusal(&secrets)) }
}

/// For the error of a call that sent the definition.
pub fn explain(error: ClientError) -> Diagnostics {
    if let ClientError::FleetRefused { errors, .. } = &error {
        refusal(errors)
    } else {
        error.into()
    }
}

pub fn warn(notes: &mut Diagnostics, warnings: &[pb::Problem]) {
    warnings.iter().for_each(|it| notes.warn(printable(&it.message), detail(it)));
}

fn refusal(errors: &[pb::Problem]) -> Diagnostics {
    errors.iter().map(|it| Diagnostics::error(printable(&it.message), detail(it))).collect()
}

fn detail(problem: &pb::Problem) -> String {
    let place = match (problem.path.as_str(), problem.line) {
        ("", 0) => None,
        ("", line) => Some(format!("at: line {line} of `definition`")),
        (path, _) => Some(format!("at: {path}")),
    };
    let notes = problem.notes.iter().map(|note| format!("note: {note}"));
    let hint = (!problem.hint.is_empty()).then(|| format!("hint: {}", problem.hint));
    Vec::from_iter(place.into_iter().chain(notes).chain(hint).map(|line| printable(&line)))
        .join("\n")
}
