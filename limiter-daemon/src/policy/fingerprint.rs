//! A digest of a policy, by which hosts can be compared.

use super::{Limits, Policy, digest};

impl Policy {
    /// It ignores the order of entries, comments, and which file holds what.
    pub fn fingerprint(&self) -> &str {
        self.fingerprint.get_or_init(|| self.digest_entries())
    }

    fn digest_entries(&self) -> String {
        let limits = |limits: &Limits| {
            limits
                .0
                .iter()
                .map(|(class, limit)| digest(&self.class(*class).name, format!("{limit:?}").as_bytes()))
                .fold(0, u128::wrapping_add)
        };
        let routes = self.router.configured().iter().map(|route| {
            format!(
                "{:?}",
                (
                    route.pattern.as_ref().map(|pattern| pattern.shape()),
                    &self.class(route.class).name,
                    route.charge
                )
            )
        });
        let plans = self.plans.values().map(|plan| {
            format!(
                "{:?}",
                (
                    &plan.name,
                    plan.default,
                    limits(&plan.limits),
                    plan.max_priority,
                    plan.max_in_flight,
                    plan.shadow
                )
            )
        });
        let tenants = self.tenants.all().map(|tenant| {
            let windows: Vec<_> = tenant
                .windows
                .iter()
                .flat_map(|windows| windows.iter())
                .map(|window| (window.to_string(), limits(&window.limits)))
                .collect();
            format!(
                "{:?}",
                (
                    &tenant.name,
                    &tenant.plan.name,
                    limits(&tenant.limits),
                    tenant.max_in_flight,
                    tenant.shadow,
                    windows
                )
            )
        });
        let entries =
            routes.chain(plans).chain(tenants).chain([format!("{} {}", self.shadow, self.default_plan.name)]);
        let keys = self.tenants.keys().map(|(key, tenant)| digest(&tenant.name, key));
        format!(
            "{:012x}",
            entries.map(|entry| digest("entry", entry.as_bytes())).chain(keys).fold(0, u128::wrapping_add)
                >> 80
        )
    }
}
