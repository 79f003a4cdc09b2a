//! Removes what the run made, and only that. It runs however the checks ended, and is a check itself.

use anyhow::{Result, ensure};

use crate::config::Config;
use crate::drover::Image;
use crate::site::Site;
use crate::tally::Tally;

#[derive(Default)]
pub struct Made {
    /// Those that have not been destroyed yet.
    pub fleets: Vec<String>,
    pub has_applied: bool,
    /// The fleet that adopts a VM, which it protects and so can only release.
    pub adopter: Option<String>,
    /// drover's VMs, by node and VMID.
    pub guests: Vec<(String, u32)>,
    pub by_hand: Vec<ByHand>,
}

/// A VM made with `qm`, which drover must leave alone.
pub struct ByHand {
    pub role: &'static str,
    pub node: String,
    pub vmid: u32,
    pub name: String,
    /// Unset when making it failed.
    pub config: Option<Config>,
}

/// A fleet that withstands this is tried again the next time.
pub fn fleets(site: &Site, tally: &mut Tally, made: &mut Made) {
    made.adopter.take_if(|fleet| {
        tally.check(&format!("fleet {fleet} lets go of its VM"), release(site, fleet)).is_some()
    });
    made.fleets.retain(|fleet| {
        tally.check(&format!("destroy removes fleet {fleet}"), destroy(site, fleet)).is_none()
    });
}

pub fn run(site: &Site, tally: &mut Tally, made: &mut Made) {
    fleets(site, tally, made);
    let mut guests = made.guests.clone();
    if made.has_applied {
        tally.check(
            "image prune removes this run's image, bases and replicas",
            prune(site, &mut guests),
        );
        tally.check(
            "no VM, volume or lock of drover's remains",
            nothing_remains(site, made, &guests),
        );
    }
    for vm in &made.by_hand {
        if let Some(before) = &vm.config {
            let now = site.proxmox.config(&vm.node, vm.vmid);
            let same = now.and_then(|now| now.expect_same(before));
            tally.check(&format!("the {}'s config is unchanged", vm.role), same);
        }
        tally.check(&format!("the {} is removed with qm", vm.role), remove(site, vm));
    }
    tally.check(&format!("VMIDs {} are unused again", site.args.vmids), vacant(site, &[]));
}

fn release(site: &Site, fleet: &str) -> Result<()> {
    if site.drover.has_fleet(fleet)? {
        site.drover.call(&["release", "--yes", fleet])?;
    }
    Ok(())
}

fn destroy(site: &Site, fleet: &str) -> Result<()> {
    // A fleet that can be scaled is known without a VM too.
    if site.drover.has_fleet(fleet)? || site.drover.vms(fleet).is_ok() {
        site.drover.call(&["destroy", "--yes", "--allow", "delete-data", fleet])?;
    }
    ensure!(!site.drover.has_fleet(fleet)?, "drover still lists it");
    Ok(())
}

fn own_images(site: &Site) -> Result<Vec<Image>> {
    let mut images = site.drover.images()?;
    images.retain(|image| {
        let ours = match image.vmid {
            Some(vmid) => {
                image.cluster.as_ref() == Some(&site.cluster) && site.vmids.bases.contains(&vmid)
            }
            None => image.name.starts_with(&site.run),
        };
        ours && !site.older_images.contains(&image.id)
    });
    Ok(images)
}

/// Adds the bases and replicas to `guests`.
pub fn prune(site: &Site, guests: &mut Vec<(String, u32)>) -> Result<()> {
    // A stored image may count as in use until its bases have gone.
    for _ in 0..2 {
        let images = own_images(site)?;
        // With no name, `prune` would take every unused image.
        if images.is_empty() {
            return Ok(());
        }
        guests.extend(images.iter().filter_map(|image| image.node.clone().zip(image.vmid)));
        let ids = images.iter().map(|image| image.id.as_str());
        site.drover
            .call(&["image", "prune", "--yes"].into_iter().chain(ids).collect::<Vec<_>>())?;
    }
    let left: Vec<String> = own_images(site)?.into_iter().map(|image| image.id).collect();
    ensure!(left.is_empty(), "{} remain", left.join(", "));
    Ok(())
}

fn nothing_remains(site: &Site, made: &Made, guests: &[(String, u32)]) -> Result<()> {
    for (node, vmid) in guests {
        ensure!(site.proxmox.config_if_any(node, *vmid)?.is_none(), "{node} still has VM {vmid}");
    }
    vacant(site, &Vec::from_iter(made.by_hand.iter().map(|vm| vm.vmid)))
}

fn vacant(site: &Site, except: &[u32]) -> Result<()> {
    let left = site.occupants(except)?;
    ensure!(left.is_empty(), "there is {}", left.join(", "));
    Ok(())
}

pub fn remove(site: &Site, vm: &ByHand) -> Result<()> {
    let Some(config) = site.proxmox.config_if_any(&vm.node, vm.vmid)? else { return Ok(()) };
    // Someone else may have taken the number since the range was found free.
    let ours = config.expect("name", &vm.name).is_ok();
    ensure!(ours, "VM {} is not the one this run made, and was left alone", vm.vmid);
    site.proxmox.run(&vm.node, &["qm", "destroy", &vm.vmid.to_string()]).map(drop)
}
