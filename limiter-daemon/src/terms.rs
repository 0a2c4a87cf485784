//! The limit that is in force for a request, and where it comes from.

use limiter_core::units::Limit;

use crate::orders::Override;
use crate::policy::{Caller, Class, ClassId, Policy, Source, Window};

#[derive(Clone, Copy)]
pub struct Term<'a> {
    pub limit: Limit,
    pub origin: Origin<'a>,
    /// 0 for the ordinary bucket. Each override, and each opening of a window, has a bucket of its own
    /// that stands in for it. So it is granted once for the fleet, and leaves no debt behind.
    pub occurrence: u64,
}

#[derive(Clone, Copy)]
pub enum Origin<'a> {
    Override,
    /// With its end.
    Window(&'a Window, u64),
    Configured(Source),
}

impl Origin<'_> {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Override => "override",
            Self::Window(..) => "window",
            Self::Configured(Source::TenantClass | Source::TenantDefault) => "tenant",
            Self::Configured(Source::PlanClass | Source::PlanDefault) => "plan",
        }
    }
}

/// `overrides` are the caller's. `time` gives milliseconds since 1970, and is called only if they matter.
#[inline]
pub fn in_force<'a>(
    policy: &Policy,
    caller: &'a Caller<'_>,
    class: &Class,
    overrides: &[Override],
    time: impl FnOnce() -> u64,
) -> Term<'a> {
    let (limit, source) = caller.limit(policy, class.id);
    let ordinary = Term { limit, origin: Origin::Configured(source), occurrence: 0 };
    let windows = caller.tenant().and_then(|tenant| tenant.windows.as_deref()).unwrap_or_default();
    if windows.is_empty() && overrides.is_empty() {
        return ordinary;
    }
    let time = time();
    let standing = overrides
        .iter()
        .filter(|order| time < order.until && order.class.as_deref().is_none_or(|name| name == &*class.name));
    let overridden = standing.max_by_key(|order| order.class.is_some()).map(|order| Term {
        limit: order.limit,
        origin: Origin::Override,
        occurrence: order.issued,
    });
    let open = |window: &'a Window| {
        let has_own_entry = matches!(source, Source::TenantClass | Source::PlanClass);
        let limit = window
            .limits
            .entry(class.id)
            .or_else(|| window.limits.entry(ClassId::DEFAULT).filter(|_| !has_own_entry))?;
        let span = window.open_at(time)?;
        Some(Term { limit, origin: Origin::Window(window, span.end), occurrence: span.start ^ window.digest })
    };
    overridden.or_else(|| windows.iter().find_map(open)).unwrap_or(ordinary)
}
