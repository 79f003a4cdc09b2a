//! Why a file cannot be used as a disk, and what to do about it.

use std::io;

use drover_proto::{Size, pb, sparse};

/// Each message completes a sentence that begins with the image's name.
#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    #[error("is {0}, not a disk image")]
    NotADisk(FileKind),
    #[error("is {0}, which drover cannot read")]
    Unsupported(&'static str),
    #[error("is truncated: {0}")]
    Truncated(String),
    #[error("is damaged: {0}")]
    Damaged(String),
    #[error("is an encrypted image")]
    Encrypted,
    #[error("depends on {0}")]
    Dependent(&'static str),
    #[error("is an archive with several disks, among them `{}` and `{}`", .0.escape_debug(), .1.escape_debug())]
    SeveralDisks(String, String),
    #[error("expands past the limit of {0}")]
    TooLarge(Size),
    #[error("was compressed with a window above the limit of {0}")]
    Window(Size),
    #[error("does not fit in the coordinator's image store: {0}")]
    NoSpace(String),
    #[error("could not be read or written: {0}")]
    Io(io::Error),
    /// The answer lies in a part of the file that was not read.
    #[error("was not read to its end")]
    Unread,
}

/// Files that are mistaken for disk images.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FileKind {
    #[error("an empty file")]
    Empty,
    #[error("a truncated file of less than one sector")]
    TooShort,
    #[error("a container template")]
    Container,
    #[error("an installer ISO")]
    Iso,
    #[error("an HTML page")]
    Html,
    #[error("an XML document")]
    Xml,
    #[error("a JSON document")]
    Json,
    #[error("a Git LFS pointer")]
    LfsPointer,
    #[error("a text file")]
    Text,
    #[error("a vmdk descriptor without its data")]
    VmdkDescriptor,
    #[error("a Proxmox backup")]
    Backup,
    #[error("a program")]
    Program,
    #[error("an archive with no disk in it")]
    NoDisk,
}

impl FileKind {
    fn hint(self) -> &'static str {
        match self {
            Self::Empty | Self::TooShort => "fetch or copy the image again",
            Self::Container => {
                "drover makes VMs; use the distribution's cloud image (qcow2 or raw)"
            }
            Self::Iso => "use the distribution's cloud image, or install once and use `template`",
            Self::Html | Self::Xml | Self::Json => {
                "a server sent this in the image's place, as it does for an error or a login; use the direct link to the file"
            }
            Self::LfsPointer => "run `git lfs pull`, or use the link to the file's real content",
            Self::VmdkDescriptor => {
                "convert it to one file: `qemu-img convert -O qcow2 IN.vmdk OUT.qcow2`"
            }
            Self::Backup => "restore it with `qmrestore`, make it a template and use `template`",
            Self::Text | Self::Program | Self::NoDisk => {
                "use a qcow2, raw, vmdk, vhd, vhdx or vdi image"
            }
        }
    }
}

impl ImageError {
    pub fn damaged(what: impl Into<String>) -> Self {
        Self::Damaged(what.into())
    }

    /// Whether a bad transfer could have caused it.
    pub fn is_corruption(&self) -> bool {
        matches!(self, Self::Truncated(_) | Self::Damaged(_))
    }

    pub fn failure(&self, name: &str) -> pb::Failure {
        let hint = match self {
            Self::NotADisk(kind) => kind.hint(),
            Self::Unsupported(_) => {
                "unpack or convert it to qcow2, raw, vmdk, vhd, vhdx or vdi; gz, xz, zst, bz2 and tar may wrap it"
            }
            Self::Truncated(_) | Self::Damaged(_) => "fetch or copy the image again",
            Self::Encrypted => "decrypt it with `qemu-img convert` and use the result",
            Self::Dependent(_) => {
                "convert it to one file: `qemu-img convert -O qcow2 IN OUT.qcow2`"
            }
            Self::SeveralDisks(..) => "unpack it with `tar -xf` and use the disk that boots",
            Self::TooLarge(_) => "raise `max_size` under [images] in the coordinator's settings",
            Self::Window(_) => {
                "raise `max_window` under [images] in the coordinator's settings, or unpack it first"
            }
            Self::NoSpace(_) => {
                "free space on the coordinator, for example with `drover image prune`"
            }
            Self::Io(_) | Self::Unread => "check the file and the disk it is on, then try again",
        };
        let is_temporary = matches!(self, Self::NoSpace(_) | Self::Io(_) | Self::Unread);
        (if is_temporary { unavailable } else { invalid })(format!("{name} {self}"), hint)
    }
}

/// The failure for an image, URL or checksum that is wrong.
pub fn invalid(message: String, hint: &str) -> pb::Failure {
    pb::Failure::new(pb::Reason::InvalidConfiguration, message, hint)
}

/// The failure for an image that cannot be fetched or stored now.
pub fn unavailable(message: String, hint: &str) -> pb::Failure {
    pb::Failure::new(pb::Reason::ImageUnavailable, message, hint)
}

/// Lets the error pass through readers that know only `io::Error`.
impl From<ImageError> for io::Error {
    fn from(error: ImageError) -> Self {
        Self::other(error)
    }
}

impl From<io::Error> for ImageError {
    fn from(error: io::Error) -> Self {
        match error.downcast::<Self>() {
            Ok(error) => error,
            Err(error) if sparse::is_full(&error) => {
                Self::NoSpace("no space is left on its disk".into())
            }
            Err(error) if error.raw_os_error().is_some() => Self::Io(error),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Self::Truncated("its packed data ends early".into())
            }
            // The tar reader quotes the bytes it could not read.
            Err(error) => Self::Damaged(error.to_string().escape_debug().take(200).collect()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_disk_is_named() {
        let failure = ImageError::from(io::Error::from(nix::errno::Errno::ENOSPC)).failure("x.img");
        assert_eq!(failure.reason(), pb::Reason::ImageUnavailable);
        assert!(failure.message.ends_with("no space is left on its disk"), "{failure}");
    }
}
