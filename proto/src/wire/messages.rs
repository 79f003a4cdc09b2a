//! Constructors and accessors for the generated messages.

use std::fmt;

use crate::pb;

impl pb::Failure {
    pub fn new(reason: pb::Reason, message: impl Into<String>, hint: impl Into<String>) -> Self {
        // A message often ends in the words of a library or of Proxmox.
        let mut message = message.into();
        crate::web_url::hide_credentials(&mut message);
        Self { reason: reason.into(), message, hint: hint.into(), output: Vec::new() }
    }
}

impl fmt::Display for pb::Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for pb::Failure {}

impl pb::Problem {
    #[must_use]
    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.hint = hint.into();
        self
    }

    #[must_use]
    pub fn because(mut self, reason: pb::Reason) -> Self {
        self.set_reason(reason);
        self
    }
}

impl pb::Storage {
    pub fn holds(&self, content: &str) -> bool {
        self.content.iter().any(|held| held == content)
    }

    pub fn free_bytes(&self) -> u64 {
        let unused = self.total_bytes.saturating_sub(self.used_bytes);
        self.available_bytes.map_or(unused, |available| available.min(unused))
    }
}

impl pb::Guest {
    /// Each key of `config`, with its value.
    pub fn settings(&self) -> impl Iterator<Item = (&str, &str)> {
        self.config.lines().filter_map(|line| line.split_once(": "))
    }

    pub fn setting(&self, key: &str) -> Option<&str> {
        self.settings().find(|(held, _)| *held == key).map(|(_, value)| value)
    }

    /// The values of `<stem>0`, `<stem>1` and so on, with their numbers, in that order.
    pub fn numbered(&self, stem: &str) -> Vec<(u32, &str)> {
        let numbered =
            |(key, value): (&str, _)| Some((key.strip_prefix(stem)?.parse().ok()?, value));
        let mut found = Vec::from_iter(self.settings().filter_map(numbered));
        found.sort_unstable();
        found
    }
}

impl pb::Recipe {
    pub fn from_image(&self) -> Option<&pb::FromImage> {
        match self.origin.as_ref()? {
            pb::recipe::Origin::FromImage(origin) => Some(origin),
            pb::recipe::Origin::FromTemplate(_) => None,
        }
    }

    pub fn from_template(&self) -> Option<&pb::FromTemplate> {
        match self.origin.as_ref()? {
            pb::recipe::Origin::FromTemplate(origin) => Some(origin),
            pb::recipe::Origin::FromImage(_) => None,
        }
    }

    pub fn cloud_init(&self) -> Option<&pb::CloudInit> {
        self.settings.as_ref()?.cloud_init.as_ref()
    }

    pub fn nics(&self) -> &[pb::Nic] {
        let nics = self.settings.as_ref().and_then(|settings| settings.nics.as_ref());
        nics.map_or(&[], |nics| &nics.list)
    }

    pub fn snippets(&self) -> impl Iterator<Item = &pb::Snippet> {
        self.cloud_init()
            .into_iter()
            .flat_map(|init| init.vendor_data.iter().chain(&init.user_data))
    }

    /// The digests of every secret it needs.
    pub fn secrets(&self) -> impl Iterator<Item = &str> {
        let password = self.cloud_init().and_then(|init| init.password.as_deref());
        password.into_iter().chain(self.snippets().map(|snippet| snippet.content.as_str()))
    }

    /// The static addresses it gives the guest, without prefix length.
    pub fn addresses(&self) -> impl Iterator<Item = &str> {
        let with_prefix = self.nics().iter().flat_map(|nic| nic.ipv4.iter().chain(&nic.ipv6));
        with_prefix.filter_map(|address| address.split('/').next())
    }
}

impl pb::Errand {
    /// Where the operation moves its VM, if it does.
    pub fn moving(&self) -> Option<&pb::Destination> {
        self.destination.as_ref().filter(|_| self.kind() != pb::errand::Kind::Power)
    }

    /// The same, if the VM is recovered from a lost node.
    pub fn recovering(&self) -> Option<&pb::Destination> {
        self.moving().filter(|destination| destination.lost)
    }
}

impl pb::Stage {
    pub const ALL: [Self; 8] = [
        Self::Waiting,
        Self::Image,
        Self::Clone,
        Self::Configure,
        Self::Stop,
        Self::Start,
        Self::Ready,
        Self::Hook,
    ];

    #[doc(hidden)] // Released before `name`.
    pub fn word(self) -> String {
        self.to_string()
    }
}

impl pb::Stint {
    /// Each leg, with how many milliseconds it lasted.
    pub fn spans(&self) -> impl Iterator<Item = (&pb::Leg, u32)> {
        let ends = self.legs.iter().skip(1).map(|leg| leg.from_ms).chain([self.took_ms]);
        self.legs.iter().zip(ends).map(|(leg, end)| (leg, end.saturating_sub(leg.from_ms)))
    }

    pub fn spent_ms(&self, stage: pb::Stage) -> u32 {
        let spans = self.spans().filter(|(leg, _)| leg.stage() == stage);
        spans.fold(0, |sum, (_, ms)| sum.saturating_add(ms))
    }
}

/// Messages that carry secrets print only their name.
macro_rules! opaque_debug {
    ($($message:ident),*) => {$(
        impl fmt::Debug for pb::$message {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($message)).finish_non_exhaustive()
            }
        }
    )*};
}

opaque_debug!(Assignment, JoinToken, LocalValue);
