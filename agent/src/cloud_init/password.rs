//! How a password reaches `qm`.

use std::io;

use drover_proto::Uid;
use sha_crypt::{PasswordHasher, ShaCrypt};

/// What `qm` gets for a Linux guest. Salted by the guest's id, so that it is the same after a restart.
pub fn hash_password(password: &str, guest: &Uid) -> io::Result<String> {
    // Proxmox keeps these as they are, too.
    if ["$1$", "$5$", "$6$", "$2a$", "$2y$"].iter().any(|hashed| password.starts_with(hashed)) {
        return Ok(password.to_owned());
    }
    // Twelve bytes make the sixteen characters that crypt reads.
    let salt: Vec<u8> =
        hex::decode(guest.as_str()).map_err(io::Error::other)?.into_iter().take(12).collect();
    let hash = ShaCrypt::SHA512.hash_password_with_salt(password.as_bytes(), &salt);
    Ok(hash.map_err(|error| io::Error::other(error.to_string()))?.as_str().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_system_s_crypt_accepts_the_hash() {
        let hash = hash_password("pass wörd", &Uid::from([7; 16])).unwrap();
        let script = "print crypt($ARGV[0], $ARGV[1])";
        let again = std::process::Command::new("perl")
            .args(["-e", script, "pass wörd", &hash])
            .output()
            .unwrap();
        assert!(hash.starts_with("$6$"));
        assert_eq!(String::from_utf8(again.stdout).unwrap(), hash);
        assert_eq!(hash_password(&hash, &Uid::from([8; 16])).unwrap(), hash);
    }
}
