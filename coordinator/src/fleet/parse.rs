//! The top level of a fleet file.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use drover_proto::vm_settings::Shape;
use drover_proto::{FleetName, GroupName, pb};

use super::cloud_init::Scope;
use super::compose::expand::{self, Secrets};
use super::compose::{documents, merge, params};
use super::read::resolver::{PRIVATE_KEY, Resolver, USE_PUBLIC_KEY};
use super::read::{Field, Fields, Layered, Reader, references, values};
use super::sections::group::{self, FleetContext, GroupDraft};
use super::sections::layers::{Definitions, GroupLayer};
use super::sections::operating::Count;
use super::sections::{bakes, cross_checks, images, networks};
use super::text::{has_private_key, quoted, suggest};
use super::yaml::tree::{Node, Position};
use super::{Bounds, Fleet, Input, Redactions, Secret, Span, Spanned, known_keys, limits};

#[derive(Debug, Default)]
pub struct Parsed {
    /// Present despite errors when enough could be read for the planner to check the rest.
    pub fleet: Option<Fleet>,
    pub errors: Vec<pb::Problem>,
    pub warnings: Vec<pb::Problem>,
    /// The params whose values must not be shown or saved.
    pub secret_params: BTreeSet<String>,
    /// For the problems that later checks find.
    pub redactions: Redactions,
}

pub fn parse(source: &pb::FleetSource) -> Parsed {
    parse_reaching(source, &|_, _| 0)
}

/// For a fleet and a group: one more than the highest index that a VM of it has.
pub(crate) type Reach<'a> = &'a dyn Fn(&str, &str) -> u32;

/// A group with bounds also gets the spare VMs within `reach`, which a lowered `max` would leave out.
pub(crate) fn parse_reaching(source: &pb::FleetSource, reach: Reach) -> Parsed {
    parse_with(source, &mut &*source, reach).parsed
}

pub(super) struct Outcome {
    pub parsed: Parsed,
    /// Set when the text holds a private key by mistake, and so must not leave this machine.
    pub private_key: Option<pb::Problem>,
}

pub(super) fn parse_with(
    source: &pb::FleetSource,
    resolver: &mut dyn Resolver,
    reach: Reach,
) -> Outcome {
    // With no fleet, nothing tells a private key in `ssh_keys` from one that user data needs.
    let unread = |errors: Vec<pb::Problem>, warnings| {
        let holds_key = Input::all(source).any(|input| has_private_key(input.text()));
        let private_key = errors.first().filter(|_| holds_key).cloned();
        Outcome { parsed: Parsed { errors, warnings, ..Default::default() }, private_key }
    };
    let (roots, sources) = match documents::read(source) {
        Ok(read) => read,
        Err(errors) => return unread(errors, Vec::new()),
    };
    let mut r = Reader::new(resolver, sources);
    let Some((root, secrets)) = compose(&mut r, &roots, source) else {
        return unread(r.errors.in_file_order(), r.warnings.in_file_order());
    };
    let start = Position { line: root.position.line, ..Position::default() };
    let key = root.entries().first().map_or(start, |(key, _)| key.position);
    let fleet = fleet(
        &mut r,
        &Field { node: &root, key, path: String::new(), shape: Shape::Text },
        source,
        reach,
    );
    let (mut errors, mut warnings) = (r.errors.in_file_order(), r.warnings.in_file_order());
    let Secrets { params: secret_params, redactions } = secrets;
    redactions.apply(errors.iter_mut().chain(&mut warnings));
    let parsed = Parsed { fleet, errors, warnings, secret_params, redactions };
    Outcome { parsed, private_key: r.private_key }
}

/// One tree of all inputs, and the secret params. Files merge once their params are filled in, so
/// that a map from a param merges like any other.
fn compose(
    r: &mut Reader,
    roots: &[Rc<Node>],
    source: &pb::FleetSource,
) -> Option<(Rc<Node>, Secrets)> {
    let params = params::read(r, roots, source)?;
    let (roots, secrets) = expand::files(r, roots, &params)?;
    if roots.len() > 1 {
        roots.iter().for_each(|root| refuse_private_keys(r, root));
    }
    Some((merge::files(r, roots)?, secrets))
}

/// A file is sent whole, also the `ssh_keys` that a later one replaces.
fn refuse_private_keys(r: &mut Reader, root: &Node) {
    root.walk(&mut |node| {
        let Some(keys) = node.get("cloud_init").and_then(|init| init.get("ssh_keys")) else {
            return;
        };
        keys.walk(&mut |key| {
            if key.text().is_some_and(has_private_key) {
                let problem =
                    r.sources.span("", key.position).problem(format!("ssh_keys {PRIVATE_KEY}"));
                r.private_key.get_or_insert(problem.hint(USE_PUBLIC_KEY));
            }
        });
    });
}

fn fleet(r: &mut Reader, root: &Field, source: &pb::FleetSource, reach: Reach) -> Option<Fleet> {
    let f = r.map(root, known_keys::TOP)?;
    version(r, root, &f);
    let name =
        r.required(root, &f, "fleet", "prod").and_then(|it| r.value(it, values::name::<FleetName>));
    let cluster = f.read("cluster", |it| r.value(it, values::name)).into_option();
    let vmids = f.read("vmids", |it| r.value(it, values::vmid_range)).into_option();
    let base_vmids = f.read("base_vmids", |it| r.value(it, values::vmid_range)).into_option();
    let vars = section(f.read("vars", |it| vars(r, it))).unwrap_or_default();
    let (networks, mut baked) =
        (section(f.read("networks", |it| networks::section(r, it))), Vec::new());
    let images =
        section(f.read("images", |it| images::section(r, it, networks.as_ref(), &mut baked)));
    let request = source.bake.as_ref();
    // An entry with an error may be the one that was asked for.
    let is_broken = |name: &str| images.as_ref().is_none_or(|all| all.get(name) == Some(&None));
    if let Some(request) = request.filter(|it| !is_broken(&it.image)) {
        bakes::check_request(r, request, &baked);
    }
    let definitions = Definitions { images, networks };
    let defaults = section(f.read("defaults", |it| GroupLayer::read(r, it, &definitions)));
    let defaults = defaults.unwrap_or_else(GroupLayer::unreadable);

    let groups = r.required(root, &f, "groups", "{web: {image: ./disk.qcow2}}")?;
    let (mut drafts, mut broken_groups) = drafts(r, groups, &definitions, &defaults, source)?;
    for (draft, fleet) in
        drafts.iter_mut().filter(|it| it.bounds.is_some()).zip(name.iter().cycle())
    {
        draft.count.value = reach(fleet, &draft.name).max(*draft.count);
    }
    let counts = drafts.iter().map(|it| {
        (
            it.name.to_string(),
            Some(*it.count).filter(|_| !it.count_is_guessed && it.bounds.is_none()),
        )
    });
    let scope = Scope {
        vars: vars.keys().cloned().collect(),
        groups: broken_groups.iter().map(|name| (name.clone(), None)).chain(counts).collect(),
    };
    let context = FleetContext {
        fleet: name.as_ref().map_or("fleet", |name| name.as_str()),
        fleet_is_guessed: name.is_none(),
        cluster: cluster.as_ref(),
        defaults: &defaults,
        scope: &scope,
    };
    if let Some(overrides) = defaults.overrides.get().filter(|_| broken_groups.is_empty()) {
        let names: Option<Vec<_>> = drafts.iter().map(|draft| draft.names(&context)).collect();
        if let Some(names) = names {
            group::check_overrides(r, overrides, &names.into_iter().flatten().collect());
        }
    }
    let mut groups = Vec::new();
    for draft in &drafts {
        let group = draft.build(r, &context);
        if group.is_none() || draft.count_is_guessed {
            broken_groups.insert(draft.name.to_string());
        }
        groups.extend(group);
    }

    // The checks between groups are worth having even when the fleet's name is not.
    let named = name.is_some();
    let name = name.or_else(|| "fleet".parse().ok().map(Spanned::nowhere))?;
    let users =
        bakes::Users { groups: &groups, defaults: &defaults, cluster: cluster.as_ref(), request };
    let bakes = bakes::in_use(baked, &users);
    let mut fleet =
        Fleet { name, vmids, base_vmids, vars, groups, bakes, broken_groups, flawed: false };
    cross_checks::check(r, &mut fleet);
    for group in &mut fleet.groups {
        if let Some(Bounds { min, .. }) = group.bounds {
            let size = source.counts.get(group.name.as_str()).copied().unwrap_or(min);
            group.choose_vms(|vm| vm.index < size);
        }
    }
    mark_flawed_groups(&mut fleet, r.errors.paths());
    if let Some(request) = request {
        fleet.keep_only_bake(&request.image);
    }
    named.then_some(fleet)
}

/// An error inside a group concerns that group; any other may concern them all.
fn mark_flawed_groups<'a>(fleet: &mut Fleet, paths: impl Iterator<Item = &'a str>) {
    for path in paths {
        fleet.flawed = true;
        let inside = path.strip_prefix("groups.");
        for group in &mut fleet.groups {
            group.flawed |= inside.is_none_or(|inside| {
                let rest = inside.strip_prefix(group.name.as_str());
                rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
            });
        }
    }
}

/// Empty when absent, `None` when refused.
fn section<T: Default>(setting: Layered<T>) -> Option<T> {
    (!setting.is_invalid()).then(|| setting.into_option().unwrap_or_default())
}

fn version(r: &mut Reader, root: &Field, f: &Fields) {
    let Some(field) = r.required(root, f, "version", "1") else { return };
    if let Some(other) = r.text(field).filter(|text| values::number(text, field.shape).is_err()) {
        let message = format!("version is {}, but this drover reads version 1", quoted(other));
        let problem = r.span(field).problem(message).hint("write `version: 1`, or upgrade drover");
        r.errors.add(problem.because(pb::Reason::NotSupported));
    }
}

/// A variable that cannot be read is kept empty, so that its uses are not reported too.
fn vars(r: &mut Reader, field: &Field) -> Option<BTreeMap<String, Secret>> {
    let mut vars = BTreeMap::new();
    for (name, entry) in r.entries(field)? {
        if !values::made_of(name, "_-") {
            let message = format!("{} is not a valid name for a variable", quoted(name));
            r.error(&r.key_span(&entry), message, "use letters, digits, `_` and `-`");
        }
        let value = references::secret(r, &entry).unwrap_or_default();
        vars.insert(name.to_owned(), Secret::new(value));
    }
    Some(vars)
}

/// The groups that can be built, and the names of those that cannot.
fn drafts(
    r: &mut Reader,
    field: &Field,
    definitions: &Definitions,
    defaults: &GroupLayer,
    source: &pb::FleetSource,
) -> Option<(Vec<GroupDraft>, BTreeSet<String>)> {
    // A file cut short must not read as an order to delete every VM.
    if field.node.is_blank() {
        let hint = "add a group; for a fleet of none, write `groups: {}`";
        return r.refuse(field, "groups has no value", hint);
    }
    let entries = r.entries(field)?;
    if entries.len() > limits::GROUPS {
        let hint = format!("a fleet has at most {}; split it", limits::GROUPS);
        return r.refuse(field, format!("the fleet has {} groups", entries.len()), hint);
    }
    let known = entries.iter().map(|(name, _)| *name);
    for name in source.counts.keys().filter(|name| !known.clone().any(|it| it == *name)) {
        let place = Span { path: "--count".into(), ..Span::default() };
        let message = format!("--count names {}, which is no group", quoted(name));
        r.error(&place, message, suggest(name, "groups", known.clone()));
    }

    let (mut drafts, mut broken, mut total) = (Vec::new(), BTreeSet::new(), 0_u64);
    for (key, entry) in &entries {
        let count_flag = source.counts.get(*key).copied();
        let draft = draft(r, key, entry, definitions, defaults, count_flag).filter(|draft| {
            let most = u64::from(draft.written_count.max(*draft.count));
            let fits = total + most <= u64::from(limits::VMS);
            if fits {
                total += most;
            } else {
                let message = format!("with {}, the fleet has {} VMs", entry.path, total + most);
                let hint = format!("a fleet has at most {}; split it", limits::VMS);
                r.error(&draft.count.place, message, hint);
            }
            fits
        });
        match draft {
            Some(draft) => drafts.push(draft),
            None => broken.extend([(*key).to_owned()]),
        }
    }
    Some((drafts, broken))
}

fn draft(
    r: &mut Reader,
    key: &str,
    field: &Field,
    definitions: &Definitions,
    defaults: &GroupLayer,
    count_flag: Option<u32>,
) -> Option<GroupDraft> {
    let place = r.key_span(field);
    let layer = GroupLayer::read(r, field, definitions);
    let name = values::name::<GroupName>(key)
        .map_err(|error| r.error(&place, format!("{} {}", quoted(key), error.why), error.hint))
        .ok()?;
    let (name, layer) = (Spanned { value: name, place }, layer?);
    let written = layer.count.over(&defaults.count);
    let count_is_guessed = written.is_invalid();
    let written = written.into_option().unwrap_or_else(|| name.with(Count::Fixed(1)));
    let (written_count, count, bounds) = match written.value {
        Count::Fixed(count) => (count, count_flag.unwrap_or(count), None),
        Count::Within(bounds @ Bounds { min, max }) => {
            if let Some(size) = count_flag.filter(|size| !(min..=max).contains(size)) {
                let message = format!("--count gives {key} {size} VMs, outside its bounds");
                r.error(
                    &written.place,
                    message,
                    format!("choose from {min} to {max}, or change `count`"),
                );
            }
            (max, max, Some(bounds))
        }
    };
    let count = written.with(count);
    Some(GroupDraft { name, layer, count, bounds, written_count, count_is_guessed })
}
