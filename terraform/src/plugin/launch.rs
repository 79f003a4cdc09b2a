//! The handshake with the Terraform that started this process, and the server that lives as long as it does.

use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::parent_id;
use std::time::Duration;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::sync::CancellationToken;
use tonic::transport::{Identity, Server, ServerTlsConfig};
use tonic::{Request, Response, Status};

use self::controller::Empty;
use self::controller::grpc_controller_server::{GrpcController, GrpcControllerServer};
use super::wire::provider_server::{Provider, ProviderServer};

mod controller {
    tonic::include_proto!("plugin");
}

/// As Terraform's own limit is large, a state of many VMs must fit.
const MAX_MESSAGE_BYTES: usize = 256 << 20;
const PARENT_CHECK: Duration = Duration::from_millis(500);

pub fn is_launched_by_terraform() -> bool {
    std::env::var_os("TF_PLUGIN_MAGIC_COOKIE").is_some()
}

pub fn serve(provider: impl Provider) -> Result<()> {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let outcome = runtime.block_on(listen(provider));
    // An image's checksum may still be being taken.
    runtime.shutdown_background();
    outcome
}

async fn listen(provider: impl Provider) -> Result<()> {
    let parent = parent_id();
    // Ctrl-C reaches the whole process group. Terraform then calls `StopProvider`, and waits for the state.
    let _interrupts = signal(SignalKind::interrupt())?;
    let mut terminations = signal(SignalKind::terminate())?;

    // Whoever reaches the socket acts as the operator, so only this user may.
    let private = Permissions::from_mode(0o700);
    let folder = tempfile::Builder::new().prefix("drover-").permissions(private).tempdir();
    let folder = folder.context("cannot make a temporary folder; set TMPDIR to a writable one")?;
    let socket = folder.path().join("socket");
    let listener = UnixListener::bind(&socket).with_context(|| {
        format!("cannot listen on {}; set TMPDIR to a short path", socket.display())
    })?;

    let (mut server, mut certificate) = (Server::builder(), String::new());
    // Terraform sets this when it is going to speak TLS.
    if std::env::var_os("PLUGIN_CLIENT_CERT").is_some() {
        let own = rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
        let identity = Identity::from_pem(own.cert.pem(), own.signing_key.serialize_pem());
        server = server.tls_config(ServerTlsConfig::new().identity(identity))?;
        certificate = BASE64_STANDARD_NO_PAD.encode(own.cert.der());
    }
    let shutdown = CancellationToken::new();
    let serving = server
        .add_service(ProviderServer::new(provider).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .add_service(GrpcControllerServer::new(Controller(shutdown.clone())))
        .serve_with_incoming(UnixListenerStream::new(listener));
    writeln!(std::io::stdout(), "1|6|unix|{}|grpc|{certificate}", socket.display())?;

    let orphaned = async {
        while parent_id() == parent {
            tokio::time::sleep(PARENT_CHECK).await;
        }
    };
    tokio::select! {
        served = serving => served?,
        () = shutdown.cancelled() => {}
        () = orphaned => {}
        _ = terminations.recv() => {}
    }
    Ok(())
}

struct Controller(CancellationToken);

#[tonic::async_trait]
impl GrpcController for Controller {
    async fn shutdown(&self, _: Request<Empty>) -> Result<Response<Empty>, Status> {
        self.0.cancel();
        Ok(Response::new(Empty {}))
    }
}
