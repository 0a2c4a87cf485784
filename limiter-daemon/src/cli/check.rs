//! `limiter check`.

use std::fmt;

use anyhow::Result;
use serde::Serialize;

use super::Common;

#[derive(Serialize)]
struct Report {
    valid: bool,
    file: String,
    routes: usize,
    plans: usize,
    tenants: usize,
    keys: usize,
    warnings: Vec<String>,
}

pub fn run(common: &Common) -> Result<()> {
    let config = crate::config::Config::load(&common.config).inspect_err(|problem| {
        if common.json {
            let (file, line, error, fix) =
                (problem.path.to_string_lossy(), problem.line, &problem.cause, &problem.fix);
            println!(
                "{:#}",
                serde_json::json!({ "valid": false, "file": file, "line": line, "error": error, "fix": fix })
            );
        }
    })?;
    // The process is about to end, and freeing a million tenants takes a while.
    let config = std::mem::ManuallyDrop::new(config);
    let policy = &config.policy;
    common.print(&Report {
        valid: true,
        file: common.config.display().to_string(),
        routes: policy.router.configured().len(),
        plans: policy.plans.len(),
        tenants: policy.tenants.len(),
        keys: policy.keys.len(),
        warnings: config.warnings(),
    })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { file, routes, plans, tenants, keys, .. } = self;
        self.warnings.iter().try_for_each(|warning| writeln!(f, "warning: {warning}"))?;
        writeln!(f, "{file} is valid (routes: {routes}, plans: {plans}, tenants: {tenants}, keys: {keys})")
    }
}
