//! Looks up names, and remembers the answers.
//!
//! With one silent name server, every look-up takes five seconds, which is longer than any dial may. So a look-up has a
//! time limit of its own, and a name that has had an answer before is hardly waited for.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

/// The C library's default is two tries of 5 s at each of three servers.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a new answer is waited for when there is an old one.
const REFRESH_TIMEOUT: Duration = Duration::from_millis(100);
const MAX_NAMES: usize = 256;
const MAX_ADDRESSES: usize = 16;

static NAMES: Mutex<BTreeMap<String, Name>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct Name {
    /// The last good answer, in the order in which to dial it.
    addresses: Vec<SocketAddr>,
    /// The one that last took a connection.
    preferred: Option<SocketAddr>,
    /// The look-up that is under way. Its thread drops the sender when it has ended.
    lookup: Option<watch::Receiver<()>>,
    failure: Option<String>,
}

/// The addresses of `host:port`, best first. There is at least one.
pub async fn resolve(address: &str) -> io::Result<Vec<SocketAddr>> {
    if let Ok(literal) = address.parse() {
        return Ok(vec![literal]);
    }
    let (mut lookup, limit) = {
        let mut names = names();
        if names.len() >= MAX_NAMES && !names.contains_key(address) {
            names.pop_first();
        }
        let name = names.entry(address.into()).or_default();
        let lookup = match &name.lookup {
            Some(lookup) => lookup.clone(),
            None => name.lookup.insert(start_lookup(address.into())?).clone(),
        };
        (lookup, if name.addresses.is_empty() { LOOKUP_TIMEOUT } else { REFRESH_TIMEOUT })
    };
    let is_late = timeout(limit, lookup.changed()).await.is_err();
    match names().get(address) {
        Some(Name { addresses, preferred, .. }) if !addresses.is_empty() => {
            let mut addresses = addresses.clone();
            addresses.sort_by_key(|address| Some(*address) != *preferred);
            Ok(addresses)
        }
        Some(Name { failure: Some(failure), .. }) if !is_late => Err(io::Error::other(failure.clone())),
        _ => Err(io::Error::other(format!("no name server answered within {limit:?}"))),
    }
}

/// Puts the address that worked first for the next dial.
pub fn prefer(address: &str, working: SocketAddr) {
    if let Some(name) = names().get_mut(address) {
        name.preferred = Some(working);
    }
}

/// A look-up cannot be cancelled. On a thread of the runtime's, it would delay the program's exit and the disk work that
/// shares those threads. So it gets its own, of which there is one for each name at most.
fn start_lookup(address: String) -> io::Result<watch::Receiver<()>> {
    let (running, lookup) = watch::channel(());
    std::thread::Builder::new().name("lookup".into()).spawn(move || {
        let answer = address.to_socket_addrs();
        if let Some(name) = names().get_mut(&address) {
            match answer {
                Ok(found) => name.addresses = alternate_families(found.collect()),
                Err(error) => name.failure = Some(error.to_string()),
            }
            name.lookup = None;
        }
        drop(running);
    })?;
    Ok(lookup)
}

/// Where IPv6 is broken, all its addresses are. Taking turns gets to an IPv4 one second, as in RFC 8305.
fn alternate_families(addresses: Vec<SocketAddr>) -> Vec<SocketAddr> {
    let mut seen = [0, 0];
    let mut ranked = Vec::new();
    for address in addresses {
        let rank = &mut seen[usize::from(address.is_ipv6())];
        *rank += 1;
        ranked.push((*rank, address));
    }
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().map(|(_, address)| address).take(MAX_ADDRESSES).collect()
}

fn names() -> MutexGuard<'static, BTreeMap<String, Name>> {
    NAMES.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_two_families_take_turns_from_the_first_answer_on() {
        let parse = |texts: [&str; 4]| texts.map(|text| text.parse::<SocketAddr>().unwrap()).to_vec();
        let found = parse(["[::1]:1", "[::2]:1", "[::3]:1", "127.0.0.1:1"]);
        assert_eq!(alternate_families(found), parse(["[::1]:1", "127.0.0.1:1", "[::2]:1", "[::3]:1"]));
    }
}
