//! Finds the certificates that are about to expire.

use drover_proto::is_near_its_end;
use drover_proto::pb::finding::Level;
use time::Duration;

use crate::server::prelude::*;

/// `remedies` are the commands for before and after its expiry.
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

/// Of nodes, operators and the CA. The coordinator's own renews itself at a handshake.
pub fn findings(coordinator: &Coordinator, records: &Records) -> Vec<pb::Finding> {
    const REJOIN: &str = "drover token, and paste its line on the node";
    let lifetimes = coordinator.settings.certificates;
    let ms = |life: Duration| life.whole_seconds() * 1000;
    let nodes = records.nodes.values().map(|node| {
        let remedies = ["apt upgrade drover-agent; journalctl -u drover-agent", REJOIN];
        let mut found = finding("its", node.certificate_expires_ms, ms(lifetimes.node), remedies);
        if node.is_revoked() {
            found.set_level(Level::Error);
            (found.message, found.command) = ("its certificate is revoked".into(), REJOIN.into());
        }
        (found.cluster, found.node) = (node.id.cluster.to_string(), node.id.name.to_string());
        found
    });
    let operators = records.operators.values().filter(|it| it.revoked_by.is_none()).map(|it| {
        let name = &it.name;
        let renew = format!("drover operator renew, with the config of {name}");
        let retire = format!("drover operator revoke {name}, then add it again if it is needed");
        let whose = format!("operator {name}'s");
        let found = finding(&whose, it.expires_ms, ms(lifetimes.operator), [&renew, &retire]);
        // An operator who no longer calls is not a fault of the clusters.
        pb::Finding { level: found.level.min(Level::Warning.into()), ..found }
    });
    let ca = coordinator.authority.certificate().ok();
    let ca = ca.map(|ca| finding("the CA's", ca.expires_ms, ca.life_ms(), ["", ""]));
    nodes.chain(operators).chain(ca).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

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
