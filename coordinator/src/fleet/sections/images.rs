//! The `images` section, and a group's `image` or `template`.

use std::collections::BTreeMap;
use std::sync::Arc;

use drover_proto::{StorageId, VmName};

use super::bakes::{BakeDraft, BakeLayer};
use super::networks::Networks;
use crate::fleet::read::values::{self, Checked, invalid, is_digits};
use crate::fleet::read::{Field, Fields, Reader, references};
use crate::fleet::text::{excerpt, has_credentials, has_login, nearest, suggest};
use crate::fleet::{Baked, ChecksumSpec, Image, ImageOrigin, Source, Spanned, TemplateRef};
use crate::fleet::{known_keys, limits};

/// By key; `None` for one whose error has been reported.
pub type Images = BTreeMap<String, Option<Arc<Image>>>;

/// The drafts have each baked image after the one that it is baked from.
pub fn section(
    r: &mut Reader,
    field: &Field,
    networks: Option<&Networks>,
    drafts: &mut Vec<BakeDraft>,
) -> Option<Images> {
    let (mut images, mut pending) = (Images::new(), Vec::new());
    for (name, entry) in r.entries(field)? {
        let image = match read_entry(r, &entry, networks) {
            Some(Entry::Plain(origin, checksum)) => {
                Some(Arc::new(Image { name: excerpt(name), origin, checksum }))
            }
            Some(Entry::Baked(from, layer)) => {
                pending.push((name, entry, from, layer));
                None
            }
            None => None,
        };
        images.insert(name.to_owned(), image);
    }
    if pending.len() > limits::BAKES {
        let message = format!("{} bakes {} images", field.path, pending.len());
        return r.refuse(field, message, format!("a fleet bakes at most {}", limits::BAKES));
    }
    let names_one_of = |from: &Field, names: &[&str]| {
        from.node.text().is_some_and(|text| names.contains(&text.trim()))
    };
    loop {
        let names = Vec::from_iter(pending.iter().map(|(name, ..)| *name));
        let next = pending.iter().position(|(_, _, from, _)| !names_one_of(from, &names));
        let Some((name, entry, from, layer)) = next.map(|at| pending.remove(at)) else { break };
        let Some(from) = used(r, &from, Some(&images)) else { continue };
        let has_guest_agent = layer.recipe.installs_guest_agent() || from.has_guest_agent();
        let baked = ImageOrigin::Baked(Baked { name: name.to_owned(), has_guest_agent });
        let origin = Spanned { value: baked, place: r.key_span(&entry) };
        let image = Arc::new(Image { name: excerpt(name), origin, checksum: None });
        images.insert(name.to_owned(), Some(image.clone()));
        drafts.push(BakeDraft { image, from, layer: *layer });
    }
    for (_, _, from, _) in pending {
        let message = format!("{} leads in a circle", from.path);
        r.error(&r.span(&from), message, "bake from a `url`, `file` or `volume` in the end");
    }
    Some(images)
}

enum Entry<'a> {
    Plain(Spanned<ImageOrigin>, Option<Spanned<ChecksumSpec>>),
    /// Its `from`, which may name a later entry.
    Baked(Field<'a>, Box<BakeLayer>),
}

fn read_entry<'a>(
    r: &mut Reader,
    field: &Field<'a>,
    networks: Option<&Networks>,
) -> Option<Entry<'a>> {
    if field.node.text().is_some() {
        return Some(Entry::Plain(read_origin(r, field, origin)?, None));
    }
    let fields = r.map(field, known_keys::IMAGE)?;
    let checksum = fields.read("checksum", |it| r.value(it, checksum)).into_option();
    let kinds = ["url", "file", "volume", "from"];
    let origin = match fields.any_of(&kinds).as_slice() {
        [("from", from)] => return read_baked(r, field, &fields, from, networks),
        [(kind, _)] if let [(_, bake)] = fields.any_of(&["bake"])[..] => {
            let hint = format!(
                "write `from` for `{kind}`; a source with a `checksum` needs an entry of its own"
            );
            r.error(&r.key_span(bake), format!("{} needs `from`", bake.path), hint);
            None
        }
        [("url", it)] => references::url(r, it, url),
        [("file", it)] => read_origin(r, it, file),
        [(_, it)] => r.value(it, volume),
        [] if kinds.iter().any(|kind| fields.is_misspelt(kind)) => None,
        found => {
            let message = format!("{} has {} sources", field.path, found.len());
            r.refuse(field, message, "give it exactly one of `url`, `file`, `volume` and `from`")
        }
    }?;
    Some(Entry::Plain(origin, checksum))
}

fn read_baked<'a>(
    r: &mut Reader,
    field: &Field<'a>,
    fields: &Fields<'a>,
    from: &Field<'a>,
    networks: Option<&Networks>,
) -> Option<Entry<'a>> {
    if let [(_, checksum)] = fields.any_of(&["checksum"])[..] {
        let message = format!("{} cannot be known before the image is baked", checksum.path);
        r.error(&r.key_span(checksum), message, "give it to the entry that `from` names");
    }
    let bake = r.required(field, fields, "bake", "{packages: [nginx]}")?;
    Some(Entry::Baked(from.clone(), Box::new(BakeLayer::read(r, bake, networks)?)))
}

/// A local file's path is relative to the input that wrote it.
fn read_origin(
    r: &mut Reader,
    field: &Field,
    check: fn(&str) -> Checked<ImageOrigin>,
) -> Option<Spanned<ImageOrigin>> {
    let mut origin = r.value(field, check)?;
    if let ImageOrigin::File(path) = &mut origin.value {
        *path = r.sources.rebase(field.node.position, path);
    }
    Some(origin)
}

fn url(text: &str) -> Checked<ImageOrigin> {
    values::url(text).map(|_| ImageOrigin::Url(text.into()))
}

/// A URL whose `http://` is missing or mistyped counts too, or its password would be shown as a name.
fn is_meant_as_url(text: &str) -> bool {
    let lower = text.to_ascii_lowercase();
    let is_mistyped = ["http:", "https:", "http/", "https/"].iter().any(|it| lower.starts_with(it));
    text.contains("://") || has_login(text) || (is_mistyped && has_credentials(text))
}

fn file(text: &str) -> Checked<ImageOrigin> {
    if is_meant_as_url(text) {
        Err(invalid("is a URL", "write it as `url`"))
    } else if text.is_empty() || text.len() > 4096 || text.contains(char::is_control) {
        let hint = "give one that is absolute, relative to the fleet file, or under `~`";
        Err(invalid("is not a path", hint))
    } else {
        Ok(ImageOrigin::File(text.to_owned()))
    }
}

/// What follows the storage's name. One letter before a colon is a Windows drive.
fn volume_name(text: &str) -> Option<&str> {
    let (storage, name) = text.split_once(':')?;
    (storage.len() > 1 && storage.parse::<StorageId>().is_ok()).then_some(name)
}

fn volume(text: &str) -> Checked<ImageOrigin> {
    let is_valid = |name: &str| {
        name.split('/').all(|part| !matches!(part, "" | "." | ".."))
            && !name.contains(|c: char| c == ',' || c.is_control())
    };
    if volume_name(text).is_some_and(is_valid) && !is_meant_as_url(text) {
        return Ok(ImageOrigin::Volume(text.to_owned()));
    }
    let hint = "write it as `pvesm list` does, as in local:iso/x.img, with no comma";
    Err(invalid("is not a volume", hint))
}

fn origin(text: &str) -> Checked<ImageOrigin> {
    if is_meant_as_url(text) {
        url(text)
    } else if volume_name(text).is_some() {
        volume(text)
    } else {
        file(text)
    }
}

fn checksum(text: &str) -> Checked<ChecksumSpec> {
    if text.contains("://") {
        return values::url(text).map(|_| ChecksumSpec::List(text.to_owned()));
    }
    let lower = text.to_ascii_lowercase();
    let (kind, digits) = lower.split_once(':').unwrap_or(("", &lower));
    let digits = digits.trim();
    let is_hex = digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    match (kind, digits.len()) {
        ("sha256" | "", 64) if is_hex => Ok(ChecksumSpec::Sha256(digits.to_owned())),
        ("sha512" | "", 128) if is_hex => Ok(ChecksumSpec::Sha512(digits.to_owned())),
        _ => Err(invalid(
            "is not a checksum that drover can verify",
            "write sha256: and 64 hex digits, sha512: and 128, or the URL of a checksum list",
        )),
    }
}

/// A group's `image`. `images` is `None` when that whole section was refused.
pub fn used(r: &mut Reader, field: &Field, images: Option<&Images>) -> Option<Spanned<Source>> {
    let text = r.text(field)?.trim();
    if let Some(known) = images.and_then(|images| images.get(text)) {
        return Some(r.spanned(field, Source::Image(known.clone()?)));
    }
    let names = images.into_iter().flat_map(|images| images.keys().map(String::as_str));
    let extension = text.rsplit_once('.').map_or("", |(_, extension)| extension);
    let in_place = text.contains(['/', ':'])
        || extension.starts_with(char::is_alphabetic) && nearest(text, names.clone()).is_none();
    if !in_place {
        images?;
        let hint = suggest(text, "images", names) + " (write a file as ./NAME)";
        return r
            .value(field, |_| Err(invalid("is no key of `images`, URL, volume or path", hint)));
    }
    let origin = read_origin(r, field, origin)?;
    let path = origin.to_string();
    let name =
        path.rsplit(['/', ':', '@']).find(|part| !part.is_empty()).unwrap_or(&path).to_owned();
    Some(r.spanned(field, Source::Image(Arc::new(Image { name, origin, checksum: None }))))
}

pub fn template(text: &str) -> Checked<Source> {
    if is_digits(text) {
        return values::vmid(text).map(|vmid| Source::Template(TemplateRef::Vmid(vmid)));
    }
    let hint = "give the name or VMID that Proxmox shows; for a disk image use `image`";
    text.parse::<VmName>().map_err(|_| invalid("is not a template's name or VMID", hint))?;
    Ok(Source::Template(TemplateRef::Name(text.to_owned())))
}
