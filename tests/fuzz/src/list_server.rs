//! The coordinator reads a checksum list only from a URL, so each input is served on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc;

use drover::fleet::ChecksumSpec;
use drover::images::{Checksum, Http, Settings, resolve_checksum};
use tokio::runtime::{Builder, Runtime};

pub struct ListServer {
    url: ChecksumSpec,
    lists: mpsc::Sender<Vec<u8>>,
    http: Http,
    runtime: Runtime,
}

impl ListServer {
    pub fn start() -> Result<Self, Box<dyn std::error::Error>> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let url = ChecksumSpec::List(format!("http://{}/SUMS", listener.local_addr()?));
        let (lists, queue) = mpsc::channel::<Vec<u8>>();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                // An empty line ends each request.
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                for (_, list) in lines.filter(String::is_empty).zip(&queue) {
                    let head = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", list.len());
                    _ = (&stream).write_all(&[head.as_bytes(), &list].concat());
                }
            }
        });
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        Ok(Self { url, lists, http: Http::new(&Settings::default())?, runtime })
    }

    /// The checksum that this list gives for an image.
    pub fn resolve(&self, list: &[u8], image: &str) -> Option<Checksum> {
        self.lists.send(list.to_vec()).expect("the server runs");
        self.runtime.block_on(resolve_checksum(&self.http, &self.url, image)).ok()
    }
}
