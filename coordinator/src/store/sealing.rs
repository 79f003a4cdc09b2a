//! Keeps an encrypted copy of each secret that a record names, in the same commit as that record.
//! Whoever has the store and the secret key can then finish any work: a standby, or a restored backup.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, anyhow};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use drover_proto::{FleetName, SecretFiles, Uid, pb};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce};
use ring::hkdf::{HKDF_SHA256, Salt};
use ring::rand::{SystemRandom, generate};

use super::{Change, Dump, FleetRecord, GuestRecord, Records, Row, SealedSecret, Store};

/// `load` must come before the first commit.
pub struct SealingStore {
    store: Box<dyn Store>,
    files: SecretFiles,
    key: LessSafeKey,
    /// The digests of the secrets that each record names, if it names any.
    named: HashMap<Holder, BTreeSet<String>>,
    /// The digests of the secrets in the store.
    stored: BTreeSet<String>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Holder {
    Guest(Uid),
    Fleet(FleetName),
}

fn of_guest(record: &GuestRecord) -> (Holder, BTreeSet<String>) {
    let digests = record.recipes().flat_map(pb::Recipe::secrets);
    (Holder::Guest(record.uid.clone()), digests.map(str::to_owned).collect())
}

fn of_fleet(record: &FleetRecord) -> (Holder, BTreeSet<String>) {
    (Holder::Fleet(record.name.clone()), record.secrets().map(str::to_owned).collect())
}

impl SealingStore {
    pub fn new(store: Box<dyn Store>, files: SecretFiles, secret_key: &[u8]) -> Result<Self> {
        let source = Salt::new(HKDF_SHA256, b"drover").extract(secret_key);
        let derived = source.expand(&[b"sealed secrets"], &CHACHA20_POLY1305);
        let key = LessSafeKey::new(derived.map_err(|_| anyhow!("cannot derive a key"))?.into());
        Ok(Self { store, files, key, named: HashMap::new(), stored: BTreeSet::new() })
    }

    fn seal(&self, digest: &str, mut value: Vec<u8>) -> Option<SealedSecret> {
        let nonce: [u8; NONCE_LEN] = generate(&SystemRandom::new()).ok()?.expose();
        let once = Nonce::assume_unique_for_key(nonce);
        self.key.seal_in_place_append_tag(once, Aad::from(digest), &mut value).ok()?;
        let sealed = STANDARD.encode([&nonce[..], &value].concat());
        Some(SealedSecret { digest: digest.to_owned(), sealed })
    }

    fn unseal(&self, secret: &SealedSecret) -> Option<Vec<u8>> {
        let mut bytes = STANDARD.decode(&secret.sealed).ok()?;
        let (nonce, sealed) = bytes.split_at_mut_checked(NONCE_LEN)?;
        let nonce = Nonce::try_assume_unique_for_key(nonce).ok()?;
        Some(self.key.open_in_place(nonce, Aad::from(&secret.digest), sealed).ok()?.to_vec())
    }

    /// Commits `changes` along with whatever makes the stored secrets those that are named.
    fn commit_with_secrets(&mut self, changes: &[Change]) -> Result<()> {
        let named: BTreeSet<&String> = self.named.values().flatten().collect();
        let unnamed = self.stored.iter().filter(|digest| !named.contains(digest));
        let mut more: Vec<Change> = unnamed.cloned().map(Change::DropSecret).collect();
        for digest in named.into_iter().filter(|digest| !self.stored.contains(*digest)) {
            // A secret whose file is lost fails the VMs that need it, not the commit.
            if let Ok(value) = self.files.get(digest) {
                let sealed = self.seal(digest, value);
                more.push(Change::PutSecret(sealed.ok_or(anyhow!("cannot encrypt a secret"))?));
            }
        }
        if more.is_empty() {
            return if changes.is_empty() { Ok(()) } else { self.store.commit(changes) };
        }
        self.store.commit(&[changes, &more].concat())?;
        for change in more {
            match change {
                Change::PutSecret(secret) => _ = self.stored.insert(secret.digest),
                Change::DropSecret(digest) => _ = self.stored.remove(&digest),
                _ => {}
            }
        }
        Ok(())
    }

    /// Gives what the record named before, if that differs.
    fn set_named(
        &mut self,
        holder: &Holder,
        digests: BTreeSet<String>,
    ) -> Option<BTreeSet<String>> {
        if self.named.get(holder).map_or(digests.is_empty(), |named| *named == digests) {
            None
        } else if digests.is_empty() {
            self.named.remove(holder)
        } else {
            Some(self.named.insert(holder.clone(), digests).unwrap_or_default())
        }
    }
}

impl Store for SealingStore {
    fn rows(&mut self) -> Result<Vec<Row>> {
        self.store.rows()
    }

    fn has_records(&mut self) -> Result<bool> {
        self.store.has_records()
    }

    /// Also writes the secret files that this machine lacks, and seals the secrets that the store lacks.
    fn load(&mut self) -> Result<Records> {
        let (mut records, mut values) = (Records::default(), HashMap::new());
        for row in self.store.rows()? {
            match row.decode()? {
                Change::PutSecret(secret) => match self.unseal(&secret) {
                    Some(value) => _ = values.insert(secret.digest, value),
                    None => tracing::error!("the secret key does not open secret {}", row.key),
                },
                change => records.apply(change),
            }
        }
        self.files.put_all(&values)?;
        self.stored.extend(values.into_keys());
        let guests = records.guests.values().map(of_guest);
        for (holder, digests) in guests.chain(records.fleets.values().map(of_fleet)) {
            self.set_named(&holder, digests);
        }
        self.commit_with_secrets(&[])?;
        Ok(records)
    }

    fn commit(&mut self, changes: &[Change]) -> Result<()> {
        let mut earlier = Vec::new();
        for change in changes {
            let (holder, digests) = match change {
                Change::PutGuest(record) => of_guest(record),
                Change::PutFleet(record) => of_fleet(record),
                Change::DropGuest(uid) => (Holder::Guest(uid.clone()), BTreeSet::new()),
                Change::DropFleet(name) => (Holder::Fleet(name.clone()), BTreeSet::new()),
                _ => continue,
            };
            earlier.extend(self.set_named(&holder, digests).map(|digests| (holder, digests)));
        }
        if earlier.is_empty() {
            return self.store.commit(changes);
        }
        self.commit_with_secrets(changes).inspect_err(|_| {
            for (holder, digests) in earlier.into_iter().rev() {
                self.set_named(&holder, digests);
            }
        })
    }

    fn events(&mut self, guest: &Uid) -> Result<Vec<pb::Event>> {
        self.store.events(guest)
    }

    fn history(&mut self, fleet: Option<&str>, limit: u32) -> Result<Vec<pb::HistoryEntry>> {
        self.store.history(fleet, limit)
    }

    fn history_fleets(&mut self) -> Result<Vec<String>> {
        self.store.history_fleets()
    }

    fn open_commands(&mut self) -> Result<Vec<pb::HistoryEntry>> {
        self.store.open_commands()
    }

    fn export(&mut self) -> Result<Dump> {
        self.store.export()
    }

    fn import(&mut self, dump: &Dump) -> Result<()> {
        self.store.import(dump)
    }
}
