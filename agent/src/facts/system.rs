//! The facts that every host has: its system, its hardware and its addresses.

use std::fs;
use std::net::IpAddr;
use std::path::PathBuf;

use super::FactMap;
use crate::error::Fatal;

/// Keeps a host with thousands of interfaces within the size that controllers take.
const MAX_ADDRESSES: usize = 64;

/// The facts that are read from files, once.
pub fn fixed(boot: &str) -> FactMap {
    let release = fs::read_to_string("/etc/os-release").or_else(|_| fs::read_to_string("/usr/lib/os-release"));
    let release = release.unwrap_or_default();
    let facts = [
        ("os", setting(&release, "ID").unwrap_or("linux")),
        ("os_version", setting(&release, "VERSION_ID").unwrap_or_default()),
        ("boot_id", boot),
        (leasehand_model::link::VERSION_FACT, env!("CARGO_PKG_VERSION")),
    ];
    facts.into_iter().map(|(key, value)| (key.into(), value.into())).collect()
}

/// The facts that come from the kernel, at each attach.
pub fn current() -> FactMap {
    let (names, system) = (rustix::system::uname(), rustix::system::sysinfo());
    let facts = [
        ("kernel", names.release().to_string_lossy().into_owned()),
        ("arch", names.machine().to_string_lossy().into_owned()),
        ("hostname", host_name()),
        ("addresses", Vec::from_iter(addresses().map(|ip| ip.to_string())).join(" ")),
        ("cpus", cpus().to_string()),
        ("memory", (u128::from(system.totalram) * u128::from(system.mem_unit)).to_string()),
    ];
    facts.into_iter().map(|(key, value)| (key.into(), value)).collect()
}

pub fn boot_id() -> Result<String, Fatal> {
    let given = std::env::var_os("LEASEHAND_BOOT_ID_FILE").filter(|path| !path.is_empty());
    let path = PathBuf::from(given.unwrap_or("/proc/sys/kernel/random/boot_id".into()));
    let text = fs::read_to_string(&path).map_err(Fatal::file("read the boot id from", &path))?;
    Ok(text.trim().chars().take(64).collect())
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub fn cpus() -> u32 {
    std::thread::available_parallelism().map_or(1, |count| count.get() as u32)
}

/// Those by which another machine could reach this one.
pub fn addresses() -> impl Iterator<Item = IpAddr> {
    let all = nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|interface| {
        let address = interface.address?;
        let v4 = address.as_sockaddr_in().map(|v4| IpAddr::V4(v4.ip()));
        v4.or(address.as_sockaddr_in6().map(|v6| v6.ip()).filter(|ip| !ip.is_unicast_link_local()).map(IpAddr::V6))
    });
    all.filter(|ip| !ip.is_loopback()).take(MAX_ADDRESSES)
}

fn setting<'a>(os_release: &'a str, key: &str) -> Option<&'a str> {
    let value = os_release.lines().find_map(|line| line.trim().strip_prefix(key)?.strip_prefix('='))?;
    Some(value.trim_matches(['"', '\'']))
}
