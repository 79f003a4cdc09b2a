//! Finds the checksum that an image should have, and verifies it.

use std::str::FromStr;
use std::time::Duration;

use drover_proto::{Size, pb};
use ring::digest::{Context, SHA256, SHA512};
use serde::{Deserialize, Serialize};

use super::Result;
use super::checksum_list;
pub use super::checksum_list::Checksum;
use super::error::{FileKind, invalid};
use super::http::{Http, ImageUrl};
use super::sniff::text_kind;
use crate::fleet::ChecksumSpec;

const MAX_LIST: Size = Size::from_mib(4);
const TIMEOUT: Duration = Duration::from_secs(20);

impl FromStr for Checksum {
    type Err = pb::Failure;

    fn from_str(text: &str) -> Result<Self> {
        Self::from_tagged(text).ok_or_else(|| {
            let hint = "write `sha256:` and 64 hex digits, or `sha512:` and 128";
            invalid(format!("`{}` is not a checksum", text.escape_debug()), hint)
        })
    }
}

/// Computes SHA-256 always, and SHA-512 when that is what must be checked.
pub struct Hasher {
    sha256: Context,
    sha512: Option<Context>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sums {
    pub sha256: String,
    pub sha512: Option<String>,
}

impl Hasher {
    pub fn new(with_sha512: bool) -> Self {
        Self { sha256: Context::new(&SHA256), sha512: with_sha512.then(|| Context::new(&SHA512)) }
    }

    pub fn update(&mut self, data: &[u8]) {
        self.sha256.update(data);
        if let Some(sha512) = &mut self.sha512 {
            sha512.update(data);
        }
    }

    pub fn finish(self) -> Sums {
        let hex = |context: Context| hex::encode(context.finish());
        Sums { sha256: hex(self.sha256), sha512: self.sha512.map(hex) }
    }
}

impl Sums {
    pub fn verify(&self, expected: Option<&Checksum>, name: &str) -> Result<()> {
        let Some(expected) = expected else { return Ok(()) };
        let found = match (expected, &self.sha512) {
            (Checksum::Sha512(_), Some(hex)) => Checksum::Sha512(hex.clone()),
            _ => Checksum::Sha256(self.sha256.clone()),
        };
        if found == *expected {
            return Ok(());
        }
        Err(invalid(
            format!("{name} fails its checksum: expected {expected}, found {found}"),
            "a checksum is of the file as published, before unpacking; if a new build has replaced it, update `checksum` or run `drover image update`",
        ))
    }
}

/// Checks a file that was hashed on the operator's machine.
pub fn verify_local(file: &pb::LocalImage, expected: &Checksum, name: &str) -> Result<()> {
    let sums = Sums { sha256: file.sha256.clone(), sha512: file.sha512.clone() };
    sums.verify(Some(expected), name)
        .map_err(|failure| invalid(failure.message, "get the file again, or correct `checksum`"))
}

/// The checksum that `spec` gives, or that its list gives for the file at `image_url`.
pub async fn resolve_checksum(
    http: &Http,
    spec: &ChecksumSpec,
    image_url: &str,
) -> Result<Checksum> {
    match spec {
        ChecksumSpec::Sha256(hex) => format!("sha256:{hex}").parse(),
        ChecksumSpec::Sha512(hex) => format!("sha512:{hex}").parse(),
        ChecksumSpec::List(url) => {
            let address = ImageUrl::parse(url)?;
            let fetched = tokio::time::timeout(TIMEOUT, fetch_list(http, &address)).await;
            let list = fetched.map_err(|_| address.timed_out(TIMEOUT))??;
            let hint = "use the list published beside the image, or write `sha256:HEX`";
            // Under an alias such as `-Current`, the list names the build that is behind it.
            let is_own = checksum_list::is_for_one_file(address.url.path());
            let build = is_own.then(|| checksum_list::only_path(&list)).flatten();
            find(&list, &build.unwrap_or_else(|| path_of(image_url)))
                .map_err(|why| invalid(format!("{} {why}", address.redacted), hint))
        }
    }
}

async fn fetch_list(http: &Http, address: &ImageUrl) -> Result<Vec<u8>> {
    let mut response = address.send(http.get(&address.url)).await.map_err(|error| error.failure)?;
    let (mut list, failure) = (Vec::new(), |error| address.request_error(error).failure);
    while let Some(chunk) = response.chunk().await.map_err(failure)? {
        list.extend_from_slice(&chunk);
        if list.len() as u64 > MAX_LIST.0 {
            let message =
                format!("{} is over {MAX_LIST}, too long for a checksum list", address.redacted);
            return Err(invalid(message, "give `checksum` the list's URL, not the image's"));
        }
    }
    Ok(list)
}

/// A URL's path as a list would spell it. A local path or a volume stands for itself.
fn path_of(image: &str) -> String {
    let Ok(address) = ImageUrl::parse(image) else { return image.to_owned() };
    percent_encoding::percent_decode_str(address.url.path()).decode_utf8_lossy().into_owned()
}

/// The error completes a sentence that begins with the list's URL.
fn find(list: &[u8], image_path: &str) -> Result<Checksum, String> {
    checksum_list::find(list, image_path).map_err(|why| match text_kind(list) {
        Some(page @ (FileKind::Html | FileKind::Xml | FileKind::Json)) => {
            format!("is {page}, not a checksum list")
        }
        _ => why,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn parts(sum: &Checksum) -> (&str, &str) {
        match sum {
            Checksum::Sha256(hex) => ("sha256", hex),
            Checksum::Sha512(hex) => ("sha512", hex),
        }
    }

    fn line(form: u8, sum: &Checksum, name: &str) -> String {
        let (algorithm, hex) = parts(sum);
        match form {
            0 => format!("{hex}  {name}"),
            1 => format!("{hex} *{name}"),
            2 => format!("{}\t./{name}", hex.to_uppercase()),
            3 => format!("{hex}  /build/out/{name}"),
            4 => format!("{} ({name}) = {hex}", algorithm.to_uppercase()),
            _ => format!("{}({name})= {hex}", algorithm.replace("sha", "SHA2-")),
        }
    }

    #[test]
    fn only_the_exact_name_matches() {
        let (a, b) = ("a".repeat(64), "b".repeat(64));
        let list = format!("{a}  disk.img.xz\n{a}  old-disk.img\n{a}  Disk.img\n");
        assert_eq!(
            find(list.as_bytes(), "/disk.img").unwrap_err(),
            "has no checksum for `disk.img`; the closest is `Disk.img`"
        );
        let list = format!("{a}  arm64/disk.img\n{b}  amd64/disk.img\n");
        assert_eq!(find(list.as_bytes(), "/v1/amd64/disk.img"), Ok(Checksum::Sha256(b)));
        assert!(find(list.as_bytes(), "/disk.img").unwrap_err().contains("several"));
    }

    #[test]
    fn a_bare_checksum_counts_only_when_it_is_alone() {
        let (a, b) = ("a".repeat(128), "b".repeat(128));
        for list in [a.clone(), format!("{a}\r\n"), format!("{a}  -\n")] {
            assert_eq!(find(list.as_bytes(), "/x.img"), Ok(Checksum::Sha512(a.clone())));
        }
        assert!(find(format!("{a}\n{b}\n").as_bytes(), "/x.img").unwrap_err().contains("several"));
        assert!(find(format!("{a}\n{b}  y.img\n").as_bytes(), "/x.img").is_err());
    }

    #[test]
    fn what_is_no_usable_list_is_named() {
        let refusal = |list: &str| find(list.as_bytes(), "/x.img").unwrap_err();
        assert_eq!(refusal("<html>Sign in</html>"), "is an HTML page, not a checksum list");
        assert_eq!(refusal(""), "holds no checksums");
        for list in
            [format!("{}  x.img", "a".repeat(32)), format!("SHA3-256 (x.img) = {}", "a".repeat(64))]
        {
            assert!(refusal(&list).contains("neither a SHA-256 nor a SHA-512"), "{list}");
        }
    }

    #[test]
    fn a_url_names_its_file_decoded_and_without_its_query() {
        assert_eq!(path_of("https://example.org/a%20b+c.img?x=/y#z"), "/a b+c.img");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn every_form_gives_each_file_its_own_checksum(
            files in prop::collection::btree_map("[a-z][a-z0-9 ()=._+-]{0,12}[a-z]", ("[0-9a-f]{64}|[0-9a-f]{128}", 0_u8..6), 1..6),
            (signed, ending, encoding) in (any::<bool>(), "\n|\r\n|\r", 0..3),
        ) {
            let sum = |hex: &str| Checksum::from_hex(hex).unwrap();
            let mut text: String = files.iter().map(|(name, (hex, form))| format!("# {name}: 5 bytes\n{}\n", line(*form, &sum(hex), name))).collect();
            if signed {
                text = format!("-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA256\n\n{text}-----BEGIN PGP SIGNATURE-----\n\niQIzBAEBCAAdFiEE\n=Ab3d\n-----END PGP SIGNATURE-----\n");
            }
            text = text.replace('\n', &ending);
            let bytes = match encoding {
                0 => text.into_bytes(),
                1 => format!("\u{feff}{text}").into_bytes(),
                _ => format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
            };
            for (name, (hex, _)) in &files {
                prop_assert_eq!(find(&bytes, &format!("/images/{name}")), Ok(sum(hex)));
                prop_assert_eq!(sum(hex).to_string().parse(), Ok(sum(hex)));
            }
        }

        #[test]
        fn any_text_gives_an_error_or_a_checksum_that_it_holds(
            text in "([0-9a-f]{64}|SHA256|x\\.img|[ ()=*\n/-]|\\PC){0,24}",
        ) {
            if let Ok(sum) = find(text.as_bytes(), "/x.img") {
                prop_assert!(text.to_ascii_lowercase().contains(parts(&sum).1));
            }
        }
    }
}
