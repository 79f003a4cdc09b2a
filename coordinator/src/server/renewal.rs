//! Renews certificates, and tells `doctor` of those near their end.
//!
//! A renewal takes nothing away, and who is welcome is decided by lineage, not by certificate. So neither
//! a lost reply, nor a crash, nor a store from an earlier backup can lock anybody out.

use drover_proto::pb::finding::Level;
use drover_proto::pb::renewal_server::Renewal;
use drover_proto::{Certificate, Identity, is_near_its_end, now_ms, pb};
use time::Duration;
use tonic::{Request, Response, Status};

use super::hub::Hub;
use super::{Service, auth};
use crate::store::{Change, NodeRecord, OperatorRecord, Records};

#[tonic::async_trait]
impl Renewal for Service {
    async fn renew(
        &self,
        request: Request<pb::RenewRequest>,
    ) -> Result<Response<pb::RenewReply>, Status> {
        let hub = &self.0;
        let ((identity, lineage), request) = (auth::holder(hub, &request)?, request.into_inner());
        let held = (Certificate::from_pem(&request.held_pem).ok())
            .filter(|held| held.identity.as_ref() == Some(&identity))
            .ok_or_else(|| {
                Status::invalid_argument("`held_pem` is no certificate of the caller")
            })?;
        if expiry_change(&hub.state().records, &held).is_some() {
            hub.change(|state| state.commit(Vec::from_iter(expiry_change(&state.records, &held))))?;
        }

        let lifetimes = hub.settings.certificates;
        let life =
            if let Identity::Agent(_) = identity { lifetimes.node } else { lifetimes.operator };
        let due_in_ms = due_in_ms(&held, life, now_ms());
        let mut reply = pb::RenewReply { certificate_pem: String::new(), due_in_ms };
        if !request.csr_pem.is_empty() && (request.now || due_in_ms == 0) {
            let issued =
                hub.authority.sign(&identity, lineage.as_deref(), life, &request.csr_pem)?;
            tracing::info!("renewed the certificate of {identity}: {}", issued.certificate.serial);
            reply.certificate_pem = issued.pem;
        }
        Ok(Response::new(reply))
    }
}

/// One that would outlast a new one is due at once, so that a shorter setting takes hold.
fn due_in_ms(held: &Certificate, life: Duration, now_ms: i64) -> u64 {
    let outlasts = held.life_ms() > life.whole_seconds() * 1000;
    if outlasts { 0 } else { (held.renewal_due_ms() - now_ms).try_into().unwrap_or(0) }
}

/// The records tell of what is held, not of what was issued, so that `doctor` sees a holder that cannot store it.
fn expiry_change(records: &Records, held: &Certificate) -> Option<Change> {
    let expires_ms = held.expires_ms;
    match held.identity.as_ref()? {
        Identity::Agent(node) => (records.nodes.get(node).cloned())
            .filter(|node| node.certificate_expires_ms != expires_ms)
            .map(|node| Change::PutNode(NodeRecord { certificate_expires_ms: expires_ms, ..node })),
        Identity::Operator(name) | Identity::Viewer(name) => (records.operators.get(name).cloned())
            .filter(|operator| operator.expires_ms != expires_ms)
            .map(|operator| Change::PutOperator(OperatorRecord { expires_ms, ..operator })),
        Identity::Joiner(_) | Identity::Owner => None,
    }
}

/// `remedies` are for before and after its end.
fn finding(whose: &str, expires_ms: i64, life_ms: i64, remedies: [&str; 2]) -> pb::Finding {
    let left_ms = expires_ms - now_ms();
    let left = match Duration::milliseconds(left_ms) {
        left if left.whole_days() > 1 => format!("{} days", left.whole_days()),
        left => Duration::seconds(left.whole_seconds()).to_string(),
    };
    let (level, state, command) = match left_ms {
        ..0 => (Level::Error, "has expired".to_owned(), remedies[1]),
        _ if is_near_its_end(left_ms, life_ms) => {
            (Level::Warning, format!("ends in {left}"), remedies[0])
        }
        _ => (Level::Ok, format!("is good for {left}"), ""),
    };
    pb::Finding {
        level: level.into(),
        check: "certificate".into(),
        message: format!("{whose} certificate {state}"),
        command: command.to_owned(),
        ..Default::default()
    }
}

/// Of nodes, operators and the CA. The coordinator's own is renewed whenever it is to be shown.
pub fn findings(hub: &Hub, records: &Records) -> Vec<pb::Finding> {
    const REJOIN: &str = "drover token, and paste its line on the node";
    let lifetimes = hub.settings.certificates;
    let ms = |life: Duration| life.whole_seconds() * 1000;
    let nodes = records.nodes.values().map(|node| {
        let remedies = ["apt upgrade drover-agent; journalctl -u drover-agent", REJOIN];
        let mut found = finding("its", node.certificate_expires_ms, ms(lifetimes.node), remedies);
        if node.is_revoked() {
            found.set_level(Level::Error);
            (found.message, found.command) = ("its certificate is revoked".into(), REJOIN.into());
        }
        pb::Finding {
            cluster: node.id.cluster.to_string(),
            node: node.id.name.to_string(),
            ..found
        }
    });
    let operators = records.operators.values().filter(|it| it.revoked_by.is_none()).map(|it| {
        let name = &it.name;
        let renew = format!("drover operator renew, with the config of {name}");
        let retire = format!("drover operator revoke {name}, then add it again if it is needed");
        let whose = format!("operator {name}'s");
        let found = finding(&whose, it.expires_ms, ms(lifetimes.operator), [&renew, &retire]);
        // Somebody who no longer calls is no fault of the clusters.
        pb::Finding { level: found.level.min(Level::Warning.into()), ..found }
    });
    let ca = hub.authority.certificate().ok();
    let ca = ca.map(|ca| finding("the CA's", ca.expires_ms, ca.life_ms(), ["", ""]));
    nodes.chain(operators).chain(ca).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_certificate_is_due_after_a_third_of_its_life_or_when_the_setting_is_shorter() {
        let (identity, lineage, fingerprint, serial) = Default::default();
        let held = Certificate {
            identity,
            lineage,
            fingerprint,
            serial,
            issued_ms: 0,
            expires_ms: 90_000,
        };
        let due = |life, now_ms| due_in_ms(&held, Duration::seconds(life), now_ms);
        assert_eq!([due(90, 1000), due(90, 30_000), due(90, 99_000)], [29_000, 0, 0]);
        assert_eq!([due(89, 1000), due(900, 1000)], [0, 29_000]);
    }

    #[test]
    fn doctor_warns_in_the_last_third_and_at_most_sixty_days_ahead() {
        const DAY_MS: i64 = 86_400_000;
        let level = |left: i64, life: i64| {
            finding("its", now_ms() + left * DAY_MS, life * DAY_MS, ["", ""]).level()
        };
        assert_eq!([level(31, 90), level(61, 365)], [Level::Ok; 2]);
        assert_eq!([level(29, 90), level(59, 365)], [Level::Warning; 2]);
        assert_eq!(level(-1, 90), Level::Error);
    }
}
