//! Terraform's calls, decoded and passed to the resource or the data source.

use serde::Serialize;
use tonic::{Request, Response, Status};

use crate::fleet::state::{self, FleetState};
use crate::fleet::{apply, definition, destroy, plan};
use crate::plugin::wire::{self, Empty, Encoded};
use crate::plugin::{Diagnostics, Result};
use crate::provider::Provider;
use crate::{schema, vms};

type Reply<T> = std::result::Result<Response<T>, Status>;

fn state_reply(mut notes: Diagnostics, state: Result<impl Serialize>) -> Reply<wire::StateReply> {
    let state = notes.keep(state).as_ref().and_then(Encoded::of);
    Ok(Response::new(wire::StateReply { state, diagnostics: notes.0 }))
}

fn diagnostics_reply(outcome: Result<()>) -> Reply<wire::DiagnosticsReply> {
    Ok(Response::new(wire::DiagnosticsReply { diagnostics: outcome.err().unwrap_or_default().0 }))
}

#[tonic::async_trait]
impl wire::provider_server::Provider for Provider {
    async fn get_provider_schema(&self, _: Request<Empty>) -> Reply<wire::SchemaReply> {
        Ok(Response::new(schema::all()))
    }

    // For these two, the schema's types are all that can be checked without a coordinator.
    async fn validate_provider_config(&self, _: Request<Empty>) -> Reply<Empty> {
        Ok(Response::new(Empty {}))
    }

    async fn validate_data_resource_config(&self, _: Request<Empty>) -> Reply<Empty> {
        Ok(Response::new(Empty {}))
    }

    async fn validate_resource_config(
        &self,
        request: Request<wire::ConfigRequest>,
    ) -> Reply<wire::DiagnosticsReply> {
        diagnostics_reply(Encoded::decode(request.into_inner().config).and_then(
            |config: FleetState| {
                let secrets =
                    config.definition.known().map(|text| definition::refuse_secrets(text));
                secrets.transpose().and(config.consents()).map(drop)
            },
        ))
    }

    async fn configure_provider(
        &self,
        request: Request<wire::ConfigRequest>,
    ) -> Reply<wire::DiagnosticsReply> {
        diagnostics_reply(Encoded::decode(request.into_inner().config).map(|it| self.configure(it)))
    }

    async fn upgrade_resource_state(
        &self,
        request: Request<wire::UpgradeRequest>,
    ) -> Reply<wire::StateReply> {
        let json = request.into_inner().state.unwrap_or_default().json;
        state_reply(Diagnostics::default(), FleetState::from_stored(&json))
    }

    async fn read_resource(&self, request: Request<wire::ReadRequest>) -> Reply<wire::StateReply> {
        let mut notes = Diagnostics::default();
        let read = async {
            state::refresh(self, Encoded::decode(request.into_inner().state)?, &mut notes).await
        };
        let state = self.until_interrupted(read).await;
        state_reply(notes, state)
    }

    async fn plan_resource_change(
        &self,
        request: Request<wire::PlanRequest>,
    ) -> Reply<wire::PlanReply> {
        let (request, mut notes) = (request.into_inner(), Diagnostics::default());
        let planning = async {
            let prior: Option<FleetState> = Encoded::decode(request.prior)?;
            Ok(match (Encoded::decode(request.config)?, prior) {
                (Some(config), prior) => {
                    (Some(plan::plan(self, config, prior, &mut notes).await?), Vec::new())
                }
                (None, Some(prior)) => (None, destroy::plan(self, &prior, &mut notes).await?),
                (None, None) => (None, Vec::new()),
            })
        };
        let outcome = self.until_interrupted(planning).await;
        let (planned, private) = notes.keep(outcome).unwrap_or_default();
        Ok(Response::new(wire::PlanReply {
            planned: Encoded::of(&planned),
            private,
            diagnostics: notes.0,
        }))
    }

    async fn apply_resource_change(
        &self,
        request: Request<wire::ApplyRequest>,
    ) -> Reply<wire::ApplyReply> {
        let (request, mut notes) = (request.into_inner(), Diagnostics::default());
        let decoded = Encoded::decode::<Option<FleetState>>(request.prior.clone())
            .and_then(|prior| Ok((Encoded::decode(request.planned)?, prior)));
        let state = match notes.keep(decoded) {
            None => request.prior,
            Some((Some(planned), prior)) => {
                Encoded::of(&apply::apply(self, planned, prior, &mut notes).await)
            }
            Some((None, Some(prior))) => {
                Encoded::of(&destroy::apply(self, prior, &request.private, &mut notes).await)
            }
            Some((None, None)) => request.prior,
        };
        Ok(Response::new(wire::ApplyReply { state, diagnostics: notes.0 }))
    }

    async fn import_resource_state(
        &self,
        request: Request<wire::ImportRequest>,
    ) -> Reply<wire::ImportReply> {
        let (wire::ImportRequest { type_name, id }, mut notes) =
            (request.into_inner(), Diagnostics::default());
        let imported = self.until_interrupted(state::import(self, &id, &mut notes)).await;
        let imported =
            notes.keep(imported).map(|it| wire::Imported { type_name, state: Encoded::of(&it) });
        Ok(Response::new(wire::ImportReply {
            resources: Vec::from_iter(imported),
            diagnostics: notes.0,
        }))
    }

    async fn read_data_source(
        &self,
        request: Request<wire::ConfigRequest>,
    ) -> Reply<wire::StateReply> {
        let mut notes = Diagnostics::default();
        let read = async {
            vms::read(self, Encoded::decode(request.into_inner().config)?, &mut notes).await
        };
        let state = self.until_interrupted(read).await;
        state_reply(notes, state)
    }

    async fn stop_provider(&self, _: Request<Empty>) -> Reply<Empty> {
        self.interrupt();
        Ok(Response::new(Empty {}))
    }
}
