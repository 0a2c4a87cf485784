//! `limiter demo`: the real agent on loopback, between a toy client and a toy upstream.

mod toy;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use bytes::Bytes;
use clap::Args;
use http::Response;

use self::toy::Client;
use super::{key, run};
use crate::agent::Agent;
use crate::config::Config;
use crate::logging;
use crate::policy::KeyDigest;

/// `println!`, with an error in place of a panic when the reader has gone.
macro_rules! say {
    ($($text:tt)*) => { writeln!(std::io::stdout(), $($text)*)? };
}

#[derive(Args)]
pub struct Arguments {
    /// Keep running after the tour, so that you can try the curl lines
    #[arg(long)]
    serve: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    logging::start("error");
    crate::threads::runtime()?.block_on(async {
        let stop = run::stop_signal()?;
        let (bigcorp, scraper) = (key::generate()?, key::generate()?);
        let text = include_str!("demo/demo.toml")
            .replace("@UPSTREAM@", &toy::start_upstream().await?.to_string())
            .replace("@bigcorp@", &KeyDigest::of(bigcorp.as_bytes()).to_string())
            .replace("@scraper@", &KeyDigest::of(scraper.as_bytes()).to_string());
        let agent = Agent::start(Config::parse(Path::new("demo.toml"), &text)?).await?;
        let show = async {
            tour(&agent, &bigcorp, &scraper).await?;
            invite(&agent, &bigcorp, &scraper, arguments.serve)?;
            if arguments.serve {
                std::future::pending::<()>().await;
            }
            Ok(())
        };
        let result = tokio::select! {
            result = show => result,
            () = stop => Ok(()),
        };
        agent.stop().await;
        result
    })
}

async fn tour(agent: &Agent, bigcorp: &str, scraper: &str) -> Result<()> {
    let kernel = agent.status().kernel;
    say!("limiter is listening on {}, in front of a toy API.", agent.listen);
    match kernel.reason {
        None => say!("The kernel program is attached ({}).", kernel.mode.name()),
        Some(reason) => {
            say!("The kernel program is off ({reason}).\nThe proxy decides alone, with the same answers.")
        }
    }

    say!("\n1. An enterprise customer (100/s, burst 5000) sends 3000 reads at once.");
    scene(agent, bigcorp, 3000).await?;

    say!("\n2. A scraper on the free plan (60/min, burst 20) sends 500.");
    let last = scene(agent, scraper, 500).await?;
    say!("   {}", String::from_utf8_lossy(last.body()).trim_end());
    Ok(())
}

/// Sends `count` reads, and prints what came of them and the last one's headers.
async fn scene(agent: &Agent, key: &str, count: u32) -> Result<Response<Bytes>> {
    let decided = |by: &str| agent.status().decisions.values().map(|counts| counts[by]).sum::<u64>();
    let (kernel, proxy, started) = (decided("kernel"), decided("proxy"), Instant::now());
    let mut client = Client::connect(agent.listen, key).await?;
    let mut statuses = BTreeMap::<_, u32>::new();
    let mut last = Response::default();
    for order in 0..count {
        last = client.send("GET", &format!("/v1/orders/{order}")).await?;
        *statuses.entry(last.status()).or_default() += 1;
    }
    let statuses: Vec<_> = statuses.iter().map(|(status, count)| format!("{count} x {status}")).collect();
    say!("   {} in {:.2} s", statuses.join(", "), started.elapsed().as_secs_f64());
    say!(
        "   decided by the kernel: {}, by the proxy: {}",
        decided("kernel") - kernel,
        decided("proxy") - proxy
    );
    say!("   the last answer:");
    for (name, value) in last
        .headers()
        .iter()
        .filter(|(name, _)| name.as_str().contains("ratelimit") || *name == "retry-after")
    {
        say!("     {name}: {}", value.to_str()?);
    }
    Ok(last)
}

fn invite(agent: &Agent, bigcorp: &str, scraper: &str, serving: bool) -> Result<()> {
    let listen = agent.listen;
    match serving {
        true => say!("\nTry it; Ctrl-C stops the demo:"),
        false => say!("\nRun `limiter demo --serve` to keep it up, and try lines like these:"),
    }
    say!("  curl -i -H 'Authorization: Bearer {bigcorp}' -X POST http://{listen}/v1/payments");
    say!("  curl -i -H 'X-Api-Key: {scraper}' http://{listen}/v1/reports/sales    # twice");
    say!("  curl -i http://{listen}/v1/orders/7    # anonymous");
    if let Some(admin) = agent.admin {
        say!("  curl http://{admin}/status");
    }
    Ok(())
}
