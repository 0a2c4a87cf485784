//! The advice as one self-contained page.

use jiff::Timestamp;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{Advice, Finding};

const MOST_CHARTS: usize = 50;
const STYLE: &str = "body{font:15px/1.5 system-ui,sans-serif;max-width:70rem;margin:2rem auto;padding:0 1rem;color:#1c2430;background:#fff}\
    table{border-collapse:collapse;width:100%}th,td{text-align:left;padding:.3rem .6rem;border-bottom:1px solid #dde2e8}\
    pre{background:#f3f5f8;padding:1rem;overflow:auto}svg{width:100%}text{font-size:12px;fill:#5a6575}h3{margin-bottom:0}\
    .traffic{stroke:#2b6cb0;color:#2b6cb0}.limit{stroke:#c05621;color:#c05621}polyline{fill:none;stroke-width:1.5}";

pub fn render(advice: &Advice) -> String {
    let page = html! {
        (DOCTYPE) html lang="en" {
            head { meta charset="utf-8"; meta name="viewport" content="width=device-width"; title { "Rate limit advice" } style { (PreEscaped(STYLE)) } }
            body {
                h1 { "Rate limit advice" }
                p { (advice.lines) " lines read; " (advice.skipped) "." }
                table {
                    tr { @for column in Finding::COLUMNS { th { (column) } } }
                    @for finding in &advice.tenants { tr { @for cell in finding.cells() { td { (cell) } } } }
                }
                h2 { "Traffic against the limit" }
                p { span.traffic { "The busiest second" } " of each step, and " span.limit { "today's rate" } ", in units a second. The burst lets traffic exceed the rate for a while." }
                @for finding in advice.tenants.iter().take(MOST_CHARTS) { h3 { (finding.tenant) " · " (finding.class) } (chart(finding)) }
                @if !advice.toml.is_empty() { h2 { "To paste" } pre { (advice.toml) } }
            }
        }
    };
    page.into_string()
}

fn chart(finding: &Finding) -> Markup {
    let chart = &finding.proposal.chart;
    let top = chart.points.iter().map(|point| point.0.max(point.1)).fold(1.0, f64::max).ceil();
    let line = |value: fn(&(f64, f64)) -> f64| -> String {
        let x = |step: usize| 60.0 + 930.0 * step as f64 / chart.points.len() as f64;
        let level = |(step, point)| {
            [step, step + 1].map(|edge| format!("{:.1},{:.1} ", x(edge), 170.0 - 160.0 * value(point) / top))
        };
        chart.points.iter().enumerate().flat_map(level).collect()
    };
    let [from, to] = chart.span.map(|time| {
        Timestamp::from_second(time.into()).unwrap_or_default().strftime("%F %R UTC").to_string()
    });
    html! {
        svg viewBox="0 0 1000 195" role="img" aria-label="Traffic and limit over time" {
            path d="M60 10V170H990" fill="none" stroke="#c5ccd6" {}
            text x="54" y="16" text-anchor="end" { (top) }
            text x="54" y="172" text-anchor="end" { "0" }
            text x="60" y="188" { (from) }
            text x="990" y="188" text-anchor="end" { (to) }
            polyline.traffic points=(line(|point| point.0)) {}
            polyline.limit points=(line(|point| point.1)) {}
        }
    }
}
