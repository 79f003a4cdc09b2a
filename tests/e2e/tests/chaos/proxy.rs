//! A loopback relay between one agent and the coordinator, which can be cut.

use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

#[derive(Default)]
struct State {
    cut: bool,
    closed: bool,
    sockets: Vec<TcpStream>,
}

pub struct Proxy {
    pub address: String,
    state: Arc<Mutex<State>>,
}

impl Proxy {
    pub fn to(coordinator: String) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let proxy = Self { address, state: Arc::default() };
        let state = proxy.state.clone();
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let mut state = state.lock().unwrap();
                if state.closed {
                    return;
                }
                if !state.cut
                    && let Ok(far) = TcpStream::connect(&coordinator)
                {
                    relay(&near, &far);
                    relay(&far, &near);
                    state.sockets.extend([near, far]);
                }
            }
        });
        proxy
    }

    /// While it is cut, connections are dropped: those there are, and new ones.
    pub fn set_cut(&self, cut: bool) {
        let mut state = self.state.lock().unwrap();
        state.cut = cut;
        if cut {
            state.sockets.drain(..).for_each(|socket| _ = socket.shutdown(Shutdown::Both));
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.set_cut(true);
        self.state.lock().unwrap().closed = true;
        // Wakes the listener, so that it ends.
        _ = TcpStream::connect(&self.address);
    }
}

fn relay(from: &TcpStream, to: &TcpStream) {
    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    _ = to.set_nodelay(true);
    thread::spawn(move || {
        _ = std::io::copy(&mut from, &mut to);
        _ = to.shutdown(Shutdown::Both);
    });
}
