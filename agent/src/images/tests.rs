use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::Command;

use drover_proto::pb::agents_server::{Agents, AgentsServer};
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use tokio_stream::wrappers::TcpListenerStream;
use tonic::transport::{Channel, Server};
use tonic::{Request, Response, Status, Streaming};

use super::*;

const LENGTH: u64 = 9 << 20;

#[derive(Clone, Copy, Default)]
enum Next {
    #[default]
    Works,
    Stalls,
    /// Ends after half of the data, which is this image's or another's.
    Arrives {
        same: bool,
    },
    Fails(tonic::Code),
}

/// Serves one image, and remembers what it was asked.
struct Coordinator {
    image: File,
    next: Mutex<Next>,
    offsets: Mutex<Vec<u64>>,
    pushed: Mutex<Vec<pb::UploadChunk>>,
}

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Agents for Coordinator {
    type AttachStream = BoxStream<'static, Result<pb::CoordinatorMessage, Status>>;
    type PullImageStream = BoxStream<'static, Result<pb::Chunk, Status>>;

    async fn attach(&self, _: Request<Streaming<pb::AgentMessage>>) -> Reply<Self::AttachStream> {
        Err(Status::unimplemented("only images are served"))
    }

    async fn pull_image(
        &self,
        request: Request<pb::PullImageRequest>,
    ) -> Reply<Self::PullImageStream> {
        let offset = request.into_inner().offset;
        self.offsets.lock().push(offset);
        let chunks = stream::iter(sparse::Chunks::new(self.image.try_clone()?, offset)?).err_into();
        Ok(Response::new(match std::mem::take(&mut *self.next.lock()) {
            Next::Works => chunks.boxed(),
            Next::Stalls => chunks.take(2).chain(stream::pending()).boxed(),
            Next::Arrives { same } => chunks
                .take(2)
                .map_ok(move |chunk| {
                    if same {
                        chunk
                    } else {
                        pb::Chunk { data: vec![9; chunk.data.len()], ..chunk }
                    }
                })
                .boxed(),
            Next::Fails(code) => return Err(Status::new(code, "as told")),
        }))
    }

    async fn push_image(
        &self,
        request: Request<Streaming<pb::UploadChunk>>,
    ) -> Reply<pb::UploadReply> {
        let chunks = request.into_inner().try_collect().await?;
        *self.pushed.lock() = chunks;
        Ok(Response::new(pb::UploadReply {}))
    }
}

struct Bench {
    dir: tempfile::TempDir,
    cache: ImageCache,
    coordinator: Arc<Coordinator>,
    channel: Channel,
    blob: pb::Blob,
}

fn key() -> ImageKey {
    [7; 32].into()
}

impl Bench {
    /// The image, also in the file `disk`, has four stretches of data between holes.
    async fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let image = File::create_new(dir.path().join("disk")).unwrap();
        let mut writer = sparse::Writer::resume(image.try_clone().unwrap()).unwrap();
        for n in 0..4 {
            writer.write_at(u64::from(n) << 21, &[n + 1; 8192]).unwrap();
        }
        let sparse::Summary { digest, bytes, data_bytes } = writer.finish(LENGTH).unwrap();
        let blob = pb::Blob { key: key().to_string(), digest, bytes, data_bytes };

        let coordinator = Arc::new(Coordinator {
            image,
            next: Mutex::default(),
            offsets: Mutex::default(),
            pushed: Mutex::default(),
        });
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        let service = AgentsServer::from_arc(Arc::clone(&coordinator));
        tokio::spawn(
            Server::builder().serve_with_incoming(service, TcpListenerStream::new(listener)),
        );
        let channel = Channel::from_shared(address).unwrap().connect_lazy();
        Self {
            cache: ImageCache::open(&dir.path().join("cache")).unwrap(),
            dir,
            coordinator,
            channel,
            blob,
        }
    }

    async fn fetch(&self) -> Result<PathBuf, FetchError> {
        self.cache.fetch(self.channel.clone(), &self.blob, &|_| {}).await
    }

    /// Drops a fetch once half of the image has arrived.
    async fn fetch_half(&self) {
        *self.coordinator.next.lock() = Next::Stalls;
        let half = tokio::sync::Notify::new();
        let watch = |progress: pb::Progress| {
            if progress.done_bytes * 2 == progress.total_bytes {
                half.notify_one();
            }
        };
        tokio::select! {
            ended = self.cache.fetch(self.channel.clone(), &self.blob, &watch) => panic!("{ended:?}"),
            () = half.notified() => {}
        }
        drop(self.cache.writer_lock(&key()).lock_owned().await);
    }

    fn offsets(&self) -> Vec<u64> {
        self.coordinator.offsets.lock().clone()
    }

    fn files(&self) -> Vec<PathBuf> {
        fs::read_dir(&self.cache.dir).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().canonicalize().unwrap().join(name)
    }

    fn sh(&self, script: &str) {
        let output =
            Command::new("sh").args(["-ec", script]).current_dir(&self.dir).output().unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
    }

    /// Reads `path` as an import would: by content, and to its full size.
    fn assert_is_the_disk(&self, path: &Path) {
        self.sh(&format!(
            "qemu-img convert -O raw '{}' imported; cmp disk imported",
            path.display()
        ));
    }
}

fn failure(fetched: Result<PathBuf, FetchError>) -> String {
    match fetched {
        Err(FetchError::Failed(failure)) => failure.message,
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn concurrent_fetches_share_one_sparse_copy() {
    let bench = Bench::new().await;
    assert_eq!(bench.cache.cached(&bench.blob), None);
    let (first, second) = tokio::join!(bench.fetch(), bench.fetch());
    let path = first.unwrap();
    assert_eq!((&path, path.extension(), bench.offsets()), (&second.unwrap(), None, vec![0]));
    bench.assert_is_the_disk(&path);
    assert!(path.metadata().unwrap().blocks() * 512 < 1 << 20);
    assert_eq!(bench.cache.cached(&bench.blob), Some(path));
    assert_eq!(bench.cache.cached(&pb::Blob { digest: "0".repeat(64), ..bench.blob }), None);
}

#[tokio::test]
async fn a_fetch_carries_on_from_a_prefetch_unless_that_was_of_other_bytes() {
    let half = (2 << 20) + 8192;
    for (same, offsets) in [(true, vec![0, half]), (false, vec![0, half, 0])] {
        let bench = Bench::new().await;
        *bench.coordinator.next.lock() = Next::Arrives { same };
        bench.cache.follow(bench.channel.clone(), &key()).await.unwrap();
        assert_eq!(bench.cache.cached(&bench.blob), None);
        let path = bench.fetch().await.unwrap();
        bench.assert_is_the_disk(&path);
        assert_eq!((bench.offsets(), bench.files()), (offsets, vec![path]));
    }
}

#[tokio::test]
async fn a_prefetch_that_was_begun_again_and_broke_is_not_taken_for_the_first() {
    let bench = Bench::new().await;
    bench.cache.follow(bench.channel.clone(), &key()).await.unwrap();
    *bench.coordinator.next.lock() = Next::Fails(tonic::Code::Unavailable);
    bench.cache.follow(bench.channel.clone(), &key()).await.unwrap_err();
    bench.assert_is_the_disk(&bench.fetch().await.unwrap());
}

#[tokio::test]
async fn a_prefetch_that_no_order_follows_is_removed() {
    let bench = Bench::new().await;
    bench.cache.follow(bench.channel.clone(), &key()).await.unwrap();
    bench.cache.keep_only(&BTreeSet::new()).unwrap();
    assert_eq!(bench.files().len(), 1);
    bench.cache.prefetches.lock().values_mut().for_each(|head| head.since -= ORDER_TIME);
    bench.cache.keep_only(&BTreeSet::new()).unwrap();
    assert_eq!((bench.files().len(), bench.cache.prefetches.lock().len()), (0, 0));
}

#[tokio::test]
async fn a_fetch_resumes_after_a_restart_and_a_broken_link() {
    let mut bench = Bench::new().await;
    bench.fetch_half().await;
    bench.cache = ImageCache::open(&bench.path("cache")).unwrap();
    assert_eq!(bench.cache.cached(&bench.blob), None);
    *bench.coordinator.next.lock() = Next::Fails(tonic::Code::Unavailable);
    assert!(matches!(bench.fetch().await, Err(FetchError::Link(_))));
    bench.assert_is_the_disk(&bench.fetch().await.unwrap());
    assert_eq!(bench.offsets(), [0, (2 << 20) + 8192, (2 << 20) + 8192]);
}

#[tokio::test]
async fn a_spoilt_part_is_fetched_again() {
    let bench = Bench::new().await;
    bench.fetch_half().await;
    File::options().write(true).open(&bench.files()[0]).unwrap().write_all_at(b"x", 5).unwrap();
    bench.assert_is_the_disk(&bench.fetch().await.unwrap());
}

#[tokio::test]
async fn a_fetch_that_fails_leaves_nothing() {
    let mut bench = Bench::new().await;
    *bench.coordinator.next.lock() = Next::Fails(tonic::Code::NotFound);
    assert!(failure(bench.fetch().await).contains("cannot send the image: as told"));
    bench.blob.digest = "0".repeat(64);
    assert!(failure(bench.fetch().await).contains("expected digest 0000"));
    bench.blob.bytes = 4096;
    assert!(failure(bench.fetch().await).contains("longer than it announced"));
    let asked = bench.offsets().len();
    bench.blob.data_bytes = 1 << 60;
    assert!(failure(bench.fetch().await).contains("no space"));
    bench.blob.key = "../x".into();
    assert!(failure(bench.fetch().await).contains("not a valid image key"));
    assert_eq!((bench.files(), bench.offsets().len()), (vec![], asked));
}

#[tokio::test]
async fn only_unwanted_images_are_removed() {
    let bench = Bench::new().await;
    let path = bench.fetch().await.unwrap();
    bench.sh("touch cache/my-notes");
    bench.cache.keep_only(&[key().to_string()].into()).unwrap();
    let busy = bench.cache.writer_lock(&key()).lock_owned().await;
    bench.cache.keep_only(&BTreeSet::new()).unwrap();
    assert!(path.exists());
    drop(busy);
    bench.cache.keep_only(&BTreeSet::new()).unwrap();
    assert_eq!(bench.files(), [bench.path("cache/my-notes")]);
}

#[tokio::test]
async fn a_file_is_imported_in_place_unless_proxmox_would_misread_it() {
    let bench = Bench::new().await;
    for (format, name, in_place) in [
        ("qcow2", "a.img", true),
        ("qcow2", "a.qcow2", true),
        ("vmdk -o subformat=streamOptimized", "b", true),
        ("vpc -o force_size=on", "c", true),
        ("vhdx", "d", true),
        ("vdi", "e", true),
        ("qcow2", "f.raw", false),
        ("raw", "g.qcow2", false),
        ("qcow2", "h,i.img", false),
        ("vpc -o subformat=fixed,force_size=on", "j,k.vhd", false),
    ] {
        bench.sh(&format!("qemu-img convert -f raw -O {format} disk made; mv made {name}"));
        let path = bench.cache.importable(&key(), &bench.path(name)).await.expect(name);
        assert_eq!(path == bench.path(name), in_place, "{name}");
        assert!(in_place || (fits_in_option(&path) && path.extension().is_none()), "{name}");
        bench.assert_is_the_disk(&path);
    }
    bench.cache.keep_only(&BTreeSet::new()).unwrap();
    assert!(bench.files().is_empty() && bench.path("h,i.img").exists());
}

#[tokio::test]
async fn an_image_that_reaches_other_files_is_refused() {
    let bench = Bench::new().await;
    for (options, words) in [
        ("qcow2 -b disk -F raw", "a backing file"),
        ("qcow2 -o data_file=$PWD/data", "an external data file"),
        ("vmdk -o subformat=monolithicFlat", "data is in other files"),
        (
            "qcow2 --object secret,id=s,data=x -o encrypt.format=aes,encrypt.key-secret=s",
            "encrypted",
        ),
        ("qed", "a qed image"),
    ] {
        bench.sh(&format!("qemu-img create -f {options} x 9M"));
        let failure = bench.cache.importable(&key(), &bench.path("x")).await.unwrap_err();
        assert!(failure.message.contains(words), "{failure}");
        assert_eq!(failure.reason(), pb::Reason::InvalidConfiguration);
    }
}

#[tokio::test]
async fn a_volume_is_shown_by_its_ends_and_pushed_whole() {
    let bench = Bench::new().await;
    bench.sh("printf end >>disk");
    let data = fs::read(bench.path("disk")).unwrap();
    let peeked = peek(&bench.path("disk"), "local:iso/x.img").unwrap();
    assert!(peeked.head == data[..4 << 20] && peeked.tail == data[data.len() - 4096..]);
    assert_eq!(peeked.file.unwrap().bytes, LENGTH + 3);

    push(bench.channel.clone(), "k", &bench.path("disk")).await.unwrap();
    let pushed = bench.coordinator.pushed.lock();
    assert_eq!((pushed[0].key.as_str(), pushed[0].total_bytes), ("k", LENGTH + 3));
    assert!(pushed.iter().map(|chunk| &chunk.data[..]).collect::<Vec<_>>().concat() == data);
}

impl Bench {
    /// Puts the image where a coordinator's store would have it.
    fn store(&self) -> PathBuf {
        let stored = self.path(key().as_str());
        self.sh(&format!("cp disk {0}; touch {0}.json", key()));
        stored
    }
}

#[tokio::test]
async fn a_file_on_this_machine_is_linked_and_no_longer_writable() {
    let bench = Bench::new().await;
    let (stored, arriving) = (bench.store(), bench.path("arriving"));
    fs::rename(&stored, &arriving).unwrap();
    let (key, arrive) = (key(), async {
        tokio::time::sleep(Duration::from_millis(50)).await;
        fs::rename(&arriving, &stored).unwrap();
    });
    assert!(tokio::join!(bench.cache.follow_here(&key, &arriving), arrive).0.unwrap());
    let path = bench.cache.link(&bench.blob, &stored).await.unwrap();
    let (linked, original) = (path.metadata().unwrap(), stored.metadata().unwrap());
    assert_eq!((linked.ino(), linked.mode() & 0o777), (original.ino(), 0o440));
    assert_eq!(
        (bench.cache.cached(&bench.blob), bench.files()),
        (Some(path.clone()), vec![path.clone()])
    );

    // For a base on another storage, later.
    fs::remove_file(&path).unwrap();
    bench.assert_is_the_disk(&bench.cache.link(&bench.blob, &stored).await.unwrap());
}

#[tokio::test]
async fn only_an_intact_file_of_a_store_that_nobody_writes_to_is_linked() {
    let name = key();
    for (spoil, why) in [
        (format!("rm {name}.json"), "No such file"),
        (format!("rm {name}; ln -s disk {name}"), "not a regular file"),
        (format!("ln {name} elsewhere"), "not that image's file"),
        (format!("echo more >>{name}"), "not that image's file"),
        (format!("echo x | dd of={name} conv=notrunc"), "fails its digest"),
        (String::new(), "temporarily unavailable"),
    ] {
        let bench = Bench::new().await;
        let stored = bench.store();
        bench.sh(&spoil);
        let _writer = spoil.is_empty().then(|| File::options().write(true).open(&stored).unwrap());
        let refusal = bench.cache.link(&bench.blob, &stored).await.unwrap_err().to_string();
        assert!(refusal.contains(why) && bench.files().is_empty(), "{spoil}: {refusal}");
        assert_ne!(bench.path("disk").metadata().unwrap().mode() & 0o200, 0);
    }
}
