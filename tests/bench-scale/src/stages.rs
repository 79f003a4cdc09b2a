//! Each stage of an image's way onto a node, done alone with none of drover's code.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, anyhow};
use sha2::{Digest, Sha256};

use crate::programs::run;

pub const BLOCK: usize = 1 << 20;

/// A web server on loopback that answers every request with the whole of one file.
pub fn serve(path: PathBuf) -> Result<SocketAddr> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let address = listener.local_addr()?;
    let answer = |mut socket: TcpStream, path: &Path| {
        let lines = BufReader::new(&socket).lines().map_while(io::Result::ok);
        lines.take_while(|line| !line.is_empty()).for_each(drop);
        let mut file = File::open(path)?;
        let length = file.metadata()?.len();
        write!(socket, "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n")?;
        io::copy(&mut file, &mut socket)
    };
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let path = path.clone();
            // A client may hang up on a file that it has seen enough of.
            std::thread::spawn(move || answer(socket, &path));
        }
    });
    Ok(address)
}

fn drain(mut source: impl Read, mut take: impl FnMut(&[u8])) -> Result<()> {
    let mut block = vec![0; BLOCK];
    loop {
        match source.read(&mut block)? {
            0 => return Ok(()),
            length => take(&block[..length]),
        }
    }
}

pub fn download(server: SocketAddr) -> Result<()> {
    let mut socket = TcpStream::connect(server)?;
    socket.write_all(b"GET / HTTP/1.1\r\n\r\n")?;
    drain(socket, |_| ())
}

pub fn hash(packed: &Path) -> Result<String> {
    let mut hash = Sha256::new();
    drain(File::open(packed)?, |block| hash.update(block))?;
    Ok(hex::encode(hash.finalize()))
}

pub fn unpack(packed: &Path) -> Result<()> {
    drain(zstd::Decoder::new(File::open(packed)?)?, |_| ())
}

/// Sends the blocks at these offsets over plain TCP, into a file that is then synced.
pub fn transfer(raw: &Path, offsets: &[u64], to: &Path) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let mut sending = TcpStream::connect(listener.local_addr()?)?;
    let (mut receiving, _) = listener.accept()?;
    let (source, target) = (File::open(raw)?, File::create(to)?);
    std::thread::scope(|scope| {
        let sender = scope.spawn(move || {
            let mut block = vec![0; BLOCK];
            offsets.iter().try_for_each(|offset| {
                source.read_exact_at(&mut block, *offset)?;
                sending.write_all(&block)
            })
        });
        let mut block = vec![0; BLOCK];
        let received = offsets.iter().try_for_each(|offset| {
            receiving.read_exact(&mut block)?;
            target.write_all_at(&block, *offset)
        });
        drop(receiving);
        let sent = sender.join().map_err(|_| anyhow!("the sender broke off"))?;
        Ok(received.and(sent).and_then(|()| target.sync_all())?)
    })
}

pub fn import(raw: &Path, to: &Path) -> Result<()> {
    run(Command::new("qemu-img").args(["convert", "-f", "raw", "-O", "raw"]).args([raw, to]))
        .map(drop)
}
