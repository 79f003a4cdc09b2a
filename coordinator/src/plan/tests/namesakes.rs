//! A typo in `fleet`, and environments that share their VMs' names.

use super::testbed::{Testbed, cloud, parse, says};
use crate::plan::{self, Snapshots};
use crate::store::Scope;

fn fleet(name: &str, count: u32) -> String {
    format!("fleet: {name}\n{}", cloud(&format!("count: {count}")))
}

#[test]
fn a_typo_in_the_fleets_name_is_warned_of() {
    let mut bed = Testbed::new(3);
    assert_eq!(bed.apply(&fleet("alpha", 2)).warnings, []);
    bed.apply(&fleet("prod", 2));
    let plan = bed.plan(&fleet("prdo", 3));
    let warning = plan.warning();
    says(&warning.message, "fleet `prod` has VMs of the same names: web-1, web-2");
    assert_eq!((warning.path.as_str(), warning.line), ("fleet", 2));
    says(&bed.plan(&fleet("PROD", 1).replace("web:", "WEB:")).warning().message, "web-1");
    assert_eq!(bed.plan(&fleet("prdo", 3).replace("web:", "db:")).warnings, []);
}

#[test]
fn environments_that_both_exist_get_no_warning_even_as_they_grow() {
    let mut bed = Testbed::new(3);
    bed.apply(&fleet("prod", 3));
    bed.apply(&fleet("staging", 1));
    for text in [fleet("prod", 3), fleet("staging", 1), fleet("staging", 3)] {
        assert_eq!(bed.plan(&text).warnings, [], "{text}");
    }
}

#[test]
fn a_limited_operator_hears_only_of_its_own_fleets() {
    let mut bed = Testbed::new(3);
    bed.apply(&fleet("prod", 2));
    let warnings = |bed: &Testbed| {
        let (fleet, scope) = (parse(&fleet("ci-2", 2)).fleet, Scope::new(vec!["ci-*".into()]));
        let plan = bed.with_input(&fleet.unwrap(), |input| {
            plan::plan_within(input, Snapshots::SkipVm, &scope.unwrap())
        });
        plan.unwrap().warnings
    };
    assert_eq!(warnings(&bed), []);
    bed.apply(&fleet("ci-1", 1));
    says(&warnings(&bed)[0].message, "fleet `ci-1` has VMs of the same names: web-1");
}
