//! A web server on loopback whose files a test can change.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

#[derive(Default)]
struct Site {
    files: BTreeMap<String, Vec<u8>>,
    downloads: BTreeMap<String, usize>,
}

pub struct Web {
    address: SocketAddr,
    site: Arc<Mutex<Site>>,
}

impl Web {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let web = Self { address: listener.local_addr().unwrap(), site: Arc::default() };
        let site = web.site.clone();
        std::thread::spawn(move || listener.incoming().flatten().for_each(|it| answer(&site, it)));
        web
    }

    pub fn url(&self, name: &str) -> String {
        format!("http://{}/{name}", self.address)
    }

    pub fn put(&self, name: &str, file: impl AsRef<std::path::Path>) -> String {
        self.site.lock().unwrap().files.insert(name.into(), std::fs::read(file).unwrap());
        self.url(name)
    }

    pub fn remove(&self, name: &str) {
        self.site.lock().unwrap().files.remove(name);
    }

    /// Requests for the whole file; a plan asks only for its head.
    pub fn downloads(&self, name: &str) -> usize {
        self.site.lock().unwrap().downloads.get(name).copied().unwrap_or(0)
    }
}

fn answer(site: &Mutex<Site>, mut client: TcpStream) {
    let lines = BufReader::new(&client).lines().map_while(Result::ok);
    let request: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let Some(name) = request.first().and_then(|line| line.split(' ').nth(1)?.strip_prefix('/'))
    else {
        return;
    };
    let mut site = site.lock().unwrap();
    if !request.iter().any(|line| line.starts_with("range:")) {
        *site.downloads.entry(name.into()).or_default() += 1;
    }
    let (status, body) =
        site.files.get(name).map_or(("404 Not Found", &[][..]), |it| ("200 OK", it));
    let head =
        format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", body.len());
    _ = client.write_all(&[head.as_bytes(), body].concat());
}
