//! A web server on loopback that misbehaves as a test tells it to.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

/// A request's head, in lower case.
#[derive(Clone, Debug)]
pub struct Request(pub String);

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }
}

pub fn reply(status: &str, headers: &str, body: &[u8]) -> Vec<u8> {
    let length = body.len();
    let head = format!(
        "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n"
    );
    [head.as_bytes(), body].concat()
}

/// Answers as a server that knows `Range` and `If-Range` does.
pub fn file(request: &Request, data: &[u8], tag: &str) -> Vec<u8> {
    let unchanged = request.header("if-range").is_none_or(|asked| asked == tag);
    let range = request.header("range").filter(|_| unchanged);
    let Some((first, last)) = range.and_then(|range| range.strip_prefix("bytes=")?.split_once('-'))
    else {
        return reply("200 OK", &format!("etag: {tag}\r\n"), data);
    };
    let (first, last): (usize, _) =
        (first.parse().unwrap(), last.parse().unwrap_or(usize::MAX).min(data.len() - 1));
    let headers = format!("etag: {tag}\r\ncontent-range: bytes {first}-{last}/{}\r\n", data.len());
    reply("206 Partial Content", &headers, &data[first..=last])
}

pub fn cut(mut reply: Vec<u8>, bytes: usize) -> Vec<u8> {
    reply.truncate(bytes);
    reply
}

pub struct Server {
    pub origin: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

trait Connection: Read + Write {}
impl<T: Read + Write> Connection for T {}

impl Server {
    /// `answer` is also told how many requests came before.
    pub fn start(answer: impl Fn(&Request, usize) -> Vec<u8> + Send + 'static) -> Self {
        Self::with_tls(None, answer)
    }

    pub fn with_tls(
        tls: Option<Arc<rustls::ServerConfig>>,
        answer: impl Fn(&Request, usize) -> Vec<u8> + Send + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let origin = format!("{scheme}://{}", listener.local_addr().unwrap());
        let requests = Arc::new(Mutex::new(Vec::new()));
        let seen = Arc::clone(&requests);
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let mut connection: Box<dyn Connection> = match tls.clone() {
                    Some(tls) => Box::new(rustls::StreamOwned::new(
                        rustls::ServerConnection::new(tls).unwrap(),
                        socket,
                    )),
                    None => Box::new(socket),
                };
                let lines = BufReader::new(&mut connection).lines().map_while(Result::ok);
                let lines: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
                let request = Request(lines.join("\n").to_lowercase());
                let earlier = seen.lock().unwrap().len();
                seen.lock().unwrap().push(request.clone());
                // A client may hang up on a reply that it has seen enough of.
                let _ = connection
                    .write_all(&answer(&request, earlier))
                    .and_then(|()| connection.flush());
            }
        });
        Self { origin, requests }
    }

    pub fn url(&self) -> String {
        format!("{}/disk.img", self.origin)
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}
