//! The two TCP ports of a guest with a loopback address.
//!
//! A migrating guest shares its listening sockets with its successor, so that a connection made
//! during the switch waits and is not refused.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use crate::sys;

const SSH: (u16, &str) = (2222, "SSH-2.0-sandbox\r\n");
const HTTP: (u16, &str) =
    (8080, "HTTP/1.1 200 OK\r\nContent-Length: 3\r\nConnection: close\r\n\r\nok\n");

#[derive(Clone, Default)]
pub struct Ports(Arc<Mutex<Vec<Arc<TcpListener>>>>);

impl Ports {
    /// The sockets of the guest that shares them at `path`; none if it does not.
    pub fn shared_at(path: &Path) -> Self {
        let mut listeners = Vec::new();
        if let Ok(peer) = UnixStream::connect(path) {
            let _ = peer.set_read_timeout(Some(Duration::from_secs(5)));
            while let Some(socket) = sys::receive_descriptor(&peer) {
                listeners.push(Arc::new(socket.into()));
            }
        }
        Self(Arc::new(Mutex::new(listeners)))
    }

    fn bound(&self) -> Vec<Arc<TcpListener>> {
        self.0.lock().map(|bound| bound.clone()).unwrap_or_default()
    }

    pub fn share(&self, socket: UnixListener) {
        let ports = self.clone();
        thread::spawn(move || {
            for peer in socket.incoming().flatten() {
                ports.bound().iter().for_each(|it| sys::send_descriptor(&peer, it.as_fd()));
            }
        });
    }

    pub fn open(&self, address: IpAddr) {
        for (port, greeting) in [SSH, HTTP] {
            let ports = self.clone();
            thread::spawn(move || ports.serve((address, port).into(), greeting));
        }
    }

    fn listen(&self, address: SocketAddr) -> Arc<TcpListener> {
        let is_it = |it: &Arc<TcpListener>| it.local_addr().is_ok_and(|own| own == address);
        if let Some(inherited) = self.bound().into_iter().find(is_it) {
            return inherited;
        }
        // Another guest may hold the address for now.
        loop {
            if let Ok(listener) = TcpListener::bind(address).map(Arc::new) {
                let _ = self.0.lock().map(|mut bound| bound.push(Arc::clone(&listener)));
                return listener;
            }
            thread::sleep(Duration::from_millis(200));
        }
    }

    fn serve(&self, address: SocketAddr, greeting: &str) {
        for mut client in self.listen(address).incoming().flatten() {
            if address.port() == HTTP.0 {
                let _ = client.set_read_timeout(Some(Duration::from_secs(2)));
                let _ = client.read(&mut [0; 8192]);
            }
            let _ = client.write_all(greeting.as_bytes());
        }
    }
}
