//! The `drover` binary against a coordinator whose answers are scripted, for the answers that a real
//! one gives only in a race.
#![allow(clippy::unwrap_used)]

use std::collections::VecDeque;
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use drover_proto::pb::apply_reply::Outcome;
use drover_proto::pb::operators_server::{Operators, OperatorsServer};
use drover_proto::pb::upkeep_server::{Upkeep, UpkeepServer};
use drover_proto::pb::{self, Phase};
use drover_proto::{Credentials, SERVER_NAME, Version};
use futures_util::stream::{self, BoxStream, StreamExt};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Identity, Server, ServerTlsConfig};
use tonic::{Request, Response, Status, Streaming};

type Answer<T> = Result<Response<T>, Status>;

#[derive(Default)]
struct Script {
    plan: pb::PlanReply,
    /// What `Apply` and a real `Act` answer in turn; after these, `Applied`.
    outcomes: VecDeque<Outcome>,
    /// What each `Watch` sends in turn; after these, the target is not found.
    watches: VecDeque<Vec<Result<pb::StatusReply, Status>>>,
    /// The consent and digest of each `Apply` and real `Act`.
    orders: Vec<(Vec<String>, String)>,
    uploaded: Vec<pb::UploadChunk>,
}

#[derive(Clone)]
struct Scripted(Arc<Mutex<Script>>);

impl Scripted {
    fn order(&self, allow: Vec<String>, digest: String) -> i32 {
        let mut script = self.0.lock().unwrap();
        script.orders.push((allow, digest));
        script.outcomes.pop_front().unwrap_or(Outcome::Applied).into()
    }

    fn planned(&self) -> pb::PlanReply {
        self.0.lock().unwrap().plan.clone()
    }
}

macro_rules! operators {
    ($($unused:ident($request:ident) -> $reply:ident;)*) => {
        #[tonic::async_trait]
        impl Operators for Scripted {
            type WatchStream = BoxStream<'static, Result<pb::StatusReply, Status>>;

            async fn plan(&self, _: Request<pb::FleetSource>) -> Answer<pb::PlanReply> {
                Ok(self.planned().into())
            }

            async fn apply(&self, request: Request<pb::ApplyRequest>) -> Answer<pb::ApplyReply> {
                let pb::ApplyRequest { allow, digest, .. } = request.into_inner();
                let outcome = self.order(allow, digest);
                Ok(pb::ApplyReply { outcome, plan: Some(self.planned()) }.into())
            }

            async fn act(&self, request: Request<pb::ActRequest>) -> Answer<pb::ActReply> {
                let pb::ActRequest { allow, digest, dry_run, .. } = request.into_inner();
                let outcome = if dry_run { Outcome::Applied.into() } else { self.order(allow, digest) };
                let pb::PlanReply { actions, digest, .. } = self.planned();
                Ok(pb::ActReply { outcome, actions, digest, refusals: vec![] }.into())
            }

            async fn upload(&self, request: Request<Streaming<pb::UploadChunk>>) -> Answer<pb::UploadReply> {
                let chunks = request.into_inner().map(Result::unwrap).collect().await;
                self.0.lock().unwrap().uploaded = chunks;
                Ok(pb::UploadReply {}.into())
            }

            async fn watch(&self, _: Request<pb::Target>) -> Answer<Self::WatchStream> {
                let updates = self.0.lock().unwrap().watches.pop_front();
                let updates = updates.ok_or(Status::not_found("there is no fleet lab"))?;
                // Yielding lets each update leave before the error that follows it.
                let updates = stream::iter(updates).then(|update| async {
                    tokio::task::yield_now().await;
                    update
                });
                Ok(Response::new(updates.chain(stream::pending()).boxed()))
            }

            async fn status(&self, _: Request<pb::Target>) -> Answer<pb::StatusReply> {
                Ok(update(Phase::Ready, true)?.into())
            }

            $(async fn $unused(&self, _: Request<pb::$request>) -> Answer<pb::$reply> {
                Err(Status::permission_denied("not in the script"))
            })*
        }
    };
}

operators! {
    logs(Target) -> LogsReply;
    explain(Target) -> ExplainReply;
    nodes(NodesRequest) -> NodesReply;
    change_node(ChangeNodeRequest) -> ChangeNodeReply;
    images(ImagesRequest) -> ImagesReply;
    prune_images(PruneRequest) -> ImagesReply;
    update_images(UpdateImagesRequest) -> UpdateImagesReply;
    doctor(DoctorRequest) -> DoctorReply;
    history(HistoryRequest) -> HistoryReply;
    token(TokenRequest) -> TokenReply;
}

#[tonic::async_trait]
impl Upkeep for Scripted {
    async fn versions(&self, _: Request<pb::VersionsRequest>) -> Answer<pb::VersionsReply> {
        Ok(pb::VersionsReply { version: Version::own().to_string(), agents: vec![] }.into())
    }

    async fn recover(&self, _: Request<pb::RecoverRequest>) -> Answer<pb::RecoverReply> {
        Err(Status::permission_denied("not in the script"))
    }
}

struct Bed {
    folder: TempDir,
    coordinator: Scripted,
}

impl Bed {
    fn new(script: Script) -> Self {
        let made = rcgen::generate_simple_self_signed([SERVER_NAME.to_owned()]).unwrap();
        let (certificate, key) = (made.cert.pem(), made.signing_key.serialize_pem());
        let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let addresses = vec![incoming.local_addr().unwrap().to_string()];
        let coordinator = Scripted(Arc::new(Mutex::new(script)));
        let tls = ServerTlsConfig::new().identity(Identity::from_pem(&certificate, &key));
        let service = OperatorsServer::new(coordinator.clone());
        let router = Server::builder()
            .tls_config(tls)
            .unwrap()
            .add_service(service)
            .add_service(UpkeepServer::new(coordinator.clone()));
        tokio::spawn(router.serve_with_incoming(incoming));

        let folder = TempDir::new().unwrap();
        let credentials = Credentials { addresses, ca: certificate.clone(), certificate, key };
        credentials.save(&folder.path().join("config.toml")).unwrap();
        let fleet = "version: 1\nfleet: lab\ngroups:\n  web:\n    template: base\n";
        std::fs::write(folder.path().join("lab.yaml"), fleet).unwrap();
        Self { folder, coordinator }
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_drover"));
        command.args(line.split(' ')).args(["--json", "--config", "config.toml"]);
        command.current_dir(self.folder.path()).stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    /// The exit code, the one document on stdout, and stderr.
    async fn run(&self, line: &str) -> (i32, Value, String) {
        let output = self.command(line).output().await.unwrap();
        let document = serde_json::from_slice(&output.stdout).unwrap();
        (output.status.code().unwrap(), document, String::from_utf8(output.stderr).unwrap())
    }

    fn orders(&self) -> Vec<(Vec<String>, String)> {
        self.coordinator.0.lock().unwrap().orders.clone()
    }
}

fn plan(needs: &[&str]) -> pb::PlanReply {
    let needs = needs.iter().map(ToString::to_string).collect();
    let actions = vec![pb::Action { name: "web-1".into(), needs, ..Default::default() }];
    pb::PlanReply { fleet: "lab".into(), digest: "shown".into(), actions, ..Default::default() }
}

fn update(phase: Phase, settled: bool) -> Result<pb::StatusReply, Status> {
    let vm = pb::VmStatus { name: "web-1".into(), phase: phase.into(), ..Default::default() };
    Ok(pb::StatusReply { vms: vec![vm], settled, ..Default::default() })
}

#[tokio::test]
async fn apply_exits_by_how_the_vms_end() {
    for (phase, expected) in [
        (Phase::Ready, 0),
        (Phase::Stopped, 0),
        (Phase::Failed, 1),
        (Phase::Missing, 1),
        (Phase::Unknown, 1),
    ] {
        let watches = [vec![update(Phase::Pending, false), update(phase, true)]].into();
        let bed = Bed::new(Script { plan: plan(&[]), watches, ..Script::default() });
        let (code, document, _) = bed.run("apply lab.yaml --yes").await;
        assert_eq!((code, &document["vms"][0]["phase"]), (expected, &phase.to_string().into()));
        assert_eq!(bed.orders(), [(vec![], String::new())]);
    }
}

#[tokio::test]
async fn a_coordinator_that_skips_layers_and_set_is_given_no_order() {
    let bed = Bed::new(Script { plan: plan(&[]), ..Script::default() });
    std::fs::write(bed.folder.path().join("more.yaml"), "params: {n: 1}").unwrap();
    for line in ["apply lab.yaml more.yaml --yes", "apply lab.yaml --set n=2 --yes"] {
        let (code, document, _) = bed.run(line).await;
        assert_eq!((code, &document["errors"][0]["reason"]), (1, &"VersionMismatch".into()));
    }
    assert_eq!(bed.orders(), []);
}

#[tokio::test]
async fn nothing_is_ordered_without_consent() {
    for (needs, line) in [
        (&[][..], "apply lab.yaml"),
        (&["delete"], "apply lab.yaml --yes"),
        (&["delete"], "apply lab.yaml --allow delete"),
        (&["delete"], "destroy lab"),
        (&["delete", "delete-data"], "destroy lab --yes"),
    ] {
        let bed = Bed::new(Script { plan: plan(needs), ..Script::default() });
        let (code, document, _) = bed.run(line).await;
        assert_eq!(
            (code, &document["errors"][0]["reason"]),
            (5, &"ConsentMissing".into()),
            "{line}"
        );
        assert_eq!(bed.orders(), [], "{line}");
    }
}

#[tokio::test]
async fn destroy_orders_what_it_showed_and_succeeds_when_the_fleet_is_gone() {
    let bed = Bed::new(Script { plan: plan(&["delete"]), ..Script::default() });
    let (code, document, _) = bed.run("destroy lab --yes").await;
    assert_eq!((code, &document["vms"]), (0, &Value::Array(vec![])));
    assert_eq!(bed.orders(), [(vec!["delete".into()], "shown".into())]);
    assert_eq!(bed.run("watch lab").await.0, 2);
}

#[tokio::test]
async fn a_busy_fleet_names_its_holder_and_a_stale_plan_says_so() {
    let busy = Some(pb::Holder { operator: "pipeline".into(), ..Default::default() });
    let outcomes = [Outcome::Busy, Outcome::Stale].into();
    let bed = Bed::new(Script {
        plan: pb::PlanReply { busy, ..plan(&[]) },
        outcomes,
        ..Script::default()
    });
    for part in ["pipeline has held fleet lab", "out of date"] {
        let (code, document, _) = bed.run("apply lab.yaml --yes").await;
        assert_eq!(code, 5);
        assert!(document["errors"][0]["message"].as_str().unwrap().contains(part), "{document}");
    }
    assert_eq!(bed.run("plan lab.yaml --check").await.0, 3);
}

#[tokio::test]
async fn an_empty_plan_orders_nothing_but_waits_for_earlier_work() {
    let plan = pb::PlanReply { busy: Some(pb::Holder::default()), actions: vec![], ..plan(&[]) };
    let watches = [vec![update(Phase::Failed, true)]].into();
    let bed = Bed::new(Script { plan, watches, ..Script::default() });
    let (code, document, _) = bed.run("apply lab.yaml").await;
    assert_eq!((code, &document["changed"], bed.orders()), (1, &false.into(), vec![]));
}

#[tokio::test]
async fn an_image_is_uploaded_whole() {
    let uploads = [("disk.raw".to_owned(), "key".to_owned())].into();
    let bed =
        Bed::new(Script { plan: pb::PlanReply { uploads, ..plan(&[]) }, ..Script::default() });
    let image: Vec<u8> = (0..=250).cycle().take(3_000_001).collect();
    std::fs::write(bed.folder.path().join("disk.raw"), &image).unwrap();
    assert_eq!(bed.run("apply lab.yaml --yes --detach").await.0, 0);
    let chunks = bed.coordinator.0.lock().unwrap().uploaded.clone();
    assert!(chunks.iter().all(|chunk| chunk.key == "key" && chunk.total_bytes == 3_000_001));
    assert!(chunks.into_iter().flat_map(|chunk| chunk.data).eq(image));
}

#[tokio::test]
async fn a_watch_that_is_cut_off_reconnects() {
    let cut_off = vec![update(Phase::Pending, false), Err(Status::unavailable("stopping"))];
    let watches = [cut_off, vec![update(Phase::Ready, true)]].into();
    let bed = Bed::new(Script { plan: plan(&[]), watches, ..Script::default() });
    let (code, document, stderr) = bed.run("apply lab.yaml --yes").await;
    assert_eq!((code, &document["vms"][0]["phase"]), (0, &"Ready".into()));
    assert!(stderr.contains("lost the coordinator"), "{stderr}");
}

#[tokio::test]
async fn ctrl_c_detaches_from_a_stream_of_json_lines() {
    let watches = [vec![update(Phase::Pending, false)]].into();
    let bed = Bed::new(Script { watches, ..Script::default() });
    let mut watch = bed.command("watch lab");
    let mut watch = watch.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut next =
        async || serde_json::from_str::<Value>(&lines.next_line().await.unwrap().unwrap()).unwrap();
    assert_eq!(next().await["vms"][0]["phase"], "Pending");
    kill(Pid::from_raw(watch.id().unwrap().try_into().unwrap()), Signal::SIGINT).unwrap();
    assert_eq!(next().await["errors"][0]["message"], "Detached");
    assert_eq!(watch.wait().await.unwrap().code(), Some(130));
}
