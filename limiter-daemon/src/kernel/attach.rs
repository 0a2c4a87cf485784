//! Choosing a hook for each interface, and leaving everyone else's programs alone.

use anyhow::{Context, Result, anyhow, bail};
use aya::Ebpf;
use aya::maps::MapData;
use aya::programs::tc::{NlOptions, SchedClassifierLink, TcAttachOptions, TcHandle, qdisc_add_clsact};
use aya::programs::{Link, LinkOrder, SchedClassifier, TcAttachType, Xdp, XdpMode};
use limiter_core::settings::{HEARTBEAT_LIFE, Settings};
use serde::{Deserialize, Serialize};

use super::explain;
use super::interfaces::{Interface, Kind};
use crate::config::KernelMode;

/// The priorities tried for a classic filter. One that another kind of filter holds is refused.
const FILTER_PRIORITIES: std::ops::RangeInclusive<u16> = 1..=4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Hook {
    Off,
    Tc,
    Xdp,
}

impl Hook {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Tc => "tc",
            Self::Xdp => "xdp",
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Attachment {
    pub interface: String,
    pub mode: Hook,
    /// Why `auto` did not take XDP.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

pub fn attach_all(
    ebpf: &mut Ebpf,
    interfaces: &[Interface],
    mode: KernelMode,
    port: u16,
) -> Result<Vec<Attachment>> {
    let mut attachments = Vec::new();
    for interface in interfaces {
        let (hook, reason) = match attach(ebpf, interface, mode, port) {
            Err(error) if mode == KernelMode::Auto => (Hook::Off, Some(format!("{error:#}"))),
            attached => attached?,
        };
        attachments.push(Attachment { interface: interface.name.clone(), mode: hook, reason });
    }
    if attachments.iter().all(|attachment| attachment.mode == Hook::Off) {
        let reason = attachments.into_iter().find_map(|attachment| attachment.reason);
        bail!(
            reason.unwrap_or_else(|| "no interface carries the listen address; set kernel.interfaces".into())
        );
    }
    Ok(attachments)
}

fn attach(
    ebpf: &mut Ebpf,
    Interface { name, kind }: &Interface,
    mode: KernelMode,
    port: u16,
) -> Result<(Hook, Option<String>)> {
    let reason = match (mode, kind) {
        (_, Kind::Other) => return Ok((Hook::Off, Some(format!("{name} does not carry Ethernet frames")))),
        (KernelMode::Tc, _) => None,
        (KernelMode::Xdp, _) => {
            let fix = || {
                format!(
                    "cannot use XDP on {name} (set kernel.mode to \"auto\" or \"tc\", or list other kernel.interfaces)"
                )
            };
            return xdp(ebpf, name).map(|()| (Hook::Xdp, None)).with_context(fix);
        }
        (_, Kind::Loopback | Kind::Veth) => {
            Some("XDP would slow other traffic on a virtual interface".into())
        }
        (_, Kind::Ethernet) => match xdp(ebpf, name) {
            Ok(()) => return Ok((Hook::Xdp, None)),
            Err(error) => Some(format!("{error:#}")),
        },
    };
    tc(ebpf, name, port).map_err(|error| explain(&format!("cannot attach to {name}"), error))?;
    Ok((Hook::Tc, reason))
}

pub fn xdp_program(ebpf: &mut Ebpf) -> Result<&mut Xdp> {
    let program: &mut Xdp =
        ebpf.program_mut("limiter_xdp").context("the object has no XDP program")?.try_into()?;
    if program.fd().is_err() {
        program.load().map_err(|error| explain("cannot load the XDP program", error.into()))?;
    }
    Ok(program)
}

fn xdp(ebpf: &mut Ebpf, interface: &str) -> Result<()> {
    xdp_program(ebpf)?.attach(interface, XdpMode::Driver).map(drop).map_err(|error| {
        let error = anyhow::Error::from(error);
        match error.root_cause().downcast_ref::<std::io::Error>().and_then(std::io::Error::raw_os_error) {
            Some(nix::libc::EBUSY | nix::libc::EEXIST) => anyhow!("another XDP program is attached"),
            Some(nix::libc::EOPNOTSUPP) => anyhow!("the driver has no native XDP"),
            _ => explain("the driver refused native XDP", error),
        }
    })
}

pub fn tc_program(ebpf: &mut Ebpf) -> Result<&mut SchedClassifier> {
    let program: &mut SchedClassifier =
        ebpf.program_mut("limiter_tc").context("the object has no TC program")?.try_into()?;
    if program.fd().is_err() {
        program.load()?;
    }
    Ok(program)
}

/// Attaches first in the chain, since a program before ours could end it.
fn tc(ebpf: &mut Ebpf, interface: &str, port: u16) -> Result<()> {
    let program = tc_program(ebpf)?;
    let mut attach =
        |options| program.attach_with_options(interface, TcAttachType::Ingress, options).map(drop);
    if attach(TcAttachOptions::TcxOrder(LinkOrder::first())).is_ok() {
        return Ok(());
    }
    // Before Linux 6.6 there are only classic filters. Adding the qdisc fails if it is there already.
    let _ = qdisc_add_clsact(interface);
    remove_filter(interface, port);
    let mut filter = |priority| {
        attach(TcAttachOptions::Netlink(NlOptions { priority, handle: filter_handle(port), classid: None }))
    };
    Ok(FILTER_PRIORITIES.skip(1).fold(filter(1), |result, priority| result.or_else(|_| filter(priority)))?)
}

/// Removes the classic filter of an agent that listened on `port`. Such a filter outlives its process.
fn remove_filter(interface: &str, port: u16) {
    for priority in FILTER_PRIORITIES {
        if let Ok(link) = SchedClassifierLink::attached(
            interface,
            TcAttachType::Ingress,
            priority,
            filter_handle(port),
            None,
        ) {
            // Usually there is none.
            let _ = link.detach();
        }
    }
}

/// Finds dead agents by their maps, and not by the configuration, which may have changed since.
pub fn remove_dead_filters() -> Result<()> {
    anyhow::ensure!(nix::unistd::geteuid().is_root(), "only root can list the BPF maps");
    for info in aya::maps::loaded_maps() {
        let info = info.ok().filter(|info| info.name() == b"lim_settings");
        let Some(settings) =
            info.and_then(|info| super::rows::<Settings>(&MapData::from_id(info.id()).ok()?).ok())
        else {
            continue;
        };
        // A living agent beats several times in this span.
        let heartbeat = settings[0].heartbeat.load();
        std::thread::sleep(std::time::Duration::from(HEARTBEAT_LIFE) / 2);
        if settings[0].heartbeat.load() == heartbeat {
            for interface in &nix::net::if_::if_nameindex()? {
                remove_filter(&interface.name().to_string_lossy(), settings[0].port.load() as u16);
            }
        }
    }
    Ok(())
}

fn filter_handle(port: u16) -> TcHandle {
    TcHandle::new(u16::from_be_bytes(*b"lm"), port)
}
