//! Made-up inputs, new on every run.

use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use base64::Engine;

fn random(length: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    std::fs::File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(bytes)
}

pub fn random_hex(length: usize) -> Result<String> {
    Ok(random(length)?.iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Nobody holds its private half.
pub fn ssh_key() -> Result<String> {
    let blob = [b"\0\0\0\x0bssh-ed25519\0\0\0\x20".as_slice(), &random(32)?].concat();
    Ok(format!("ssh-ed25519 {}", base64::engine::general_purpose::STANDARD.encode(blob)))
}

/// A disk that halts when booted, 63M larger than its data. That is random, so no base of it exists yet.
pub fn make_image(folder: &Path, data_mib: u16) -> Result<PathBuf> {
    let (raw, qcow2) = (folder.join("disk.raw"), folder.join("disk.qcow2"));
    let file = std::fs::File::create(&raw)?;
    file.set_len((u64::from(data_mib) + 63) << 20)?;
    // cli; hlt; jump back to hlt.
    file.write_all_at(&[0xfa, 0xf4, 0xeb, 0xfd], 0)?;
    // One bootable Linux partition, from 1M to the end.
    file.write_all_at(&[0x80, 0, 0, 0, 0x83, 0, 0, 0, 0, 8, 0, 0], 446)?;
    file.write_all_at(&((u32::from(data_mib) + 62) * 2048).to_le_bytes(), 458)?;
    file.write_all_at(&[0x55, 0xaa], 510)?;
    for mib in 1..=u64::from(data_mib) {
        file.write_all_at(&random(1 << 20)?, mib << 20)?;
    }
    let mut convert = Command::new("qemu-img");
    match convert.args(["convert", "-f", "raw", "-O", "qcow2"]).args([&raw, &qcow2]).output() {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(raw),
        output => {
            let output = output.context("cannot run qemu-img")?;
            ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            std::fs::remove_file(raw)?;
            Ok(qcow2)
        }
    }
}
