//! Finding the network interfaces on which requests arrive.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::libc;

pub struct Interface {
    pub name: String,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Loopback,
    Veth,
    Ethernet,
    /// A tunnel, whose packets have no Ethernet header.
    Other,
}

/// The `named` interfaces, or else those that carry `listener`.
pub fn choose(named: &[String], listener: IpAddr) -> Result<Vec<Interface>> {
    let entries: Vec<_> = getifaddrs().context("cannot list the network interfaces")?.collect();
    let link = |entry: &InterfaceAddress| {
        Some((entry.interface_name.clone(), entry.address?.as_link_addr()?.hatype()))
    };
    let links: BTreeMap<_, _> = entries.iter().filter_map(link).collect();
    let carries = |address: IpAddr| match listener {
        _ if listener.is_unspecified() => true,
        _ if listener.is_loopback() => address.is_loopback(),
        _ => address == listener,
    };
    // An alias such as `eth0:1` is an address of `eth0`.
    let carriers = entries
        .iter()
        .filter(|entry| ip(entry).is_some_and(carries))
        .filter_map(|entry| entry.interface_name.split(':').next());
    let mut names: Vec<&str> =
        if named.is_empty() { carriers.collect() } else { named.iter().map(String::as_str).collect() };
    names.sort_unstable();
    names.dedup();
    let describe = |name: &str| {
        let kind = match links.get(name) {
            Some(&libc::ARPHRD_LOOPBACK) => Kind::Loopback,
            Some(&libc::ARPHRD_ETHER) if driver(name).as_deref() == Some("veth") => Kind::Veth,
            Some(&libc::ARPHRD_ETHER) => Kind::Ethernet,
            _ => {
                let known = || links.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
                nix::net::if_::if_nametoindex(name).with_context(|| {
                    format!("kernel.interfaces names {name:?}, but this host has {}", known())
                })?;
                Kind::Other
            }
        };
        Ok(Interface { name: name.into(), kind })
    };
    names.into_iter().map(describe).collect()
}

/// Each interface with its driver, and the hook that `auto` would try.
pub fn describe(named: &[String], listener: IpAddr) -> Result<String> {
    let describe = |Interface { name, kind }: &Interface| {
        let hook = match kind {
            Kind::Loopback | Kind::Veth => "TC",
            Kind::Ethernet => "XDP if the driver takes it, else TC",
            Kind::Other => "none, as it is not Ethernet",
        };
        format!("{name} ({}): {hook}", driver(name).unwrap_or("no driver".into()))
    };
    let interfaces = choose(named, listener)?;
    anyhow::ensure!(
        interfaces.iter().any(|interface| interface.kind != Kind::Other),
        "no Ethernet interface carries {listener}"
    );
    Ok(interfaces.iter().map(describe).collect::<Vec<_>>().join("; "))
}

fn ip(entry: &InterfaceAddress) -> Option<IpAddr> {
    let address = entry.address?;
    address
        .as_sockaddr_in()
        .map(|v4| v4.ip().into())
        .or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))
}

/// Asks the driver for its name. sysfs would answer for the namespace that mounted it.
#[expect(unsafe_code, reason = "the ethtool ioctl has no safe wrapper")]
fn driver(name: &str) -> Option<String> {
    const ETHTOOL_GDRVINFO: u32 = 3;
    let socket = std::os::unix::net::UnixDatagram::unbound().ok()?;
    // `struct ethtool_drvinfo`: the command, then the driver's name.
    let mut info = [0u32; 49];
    info[0] = ETHTOOL_GDRVINFO;
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: info.as_mut_ptr().cast() },
    };
    for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
        *to = from as libc::c_char;
    }
    // SAFETY: the request names a buffer of the size that this command writes.
    let answered = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) } == 0;
    answered.then(|| {
        info[1..9]
            .iter()
            .flat_map(|word| word.to_ne_bytes())
            .take_while(|&byte| byte != 0)
            .map(char::from)
            .collect()
    })
}
