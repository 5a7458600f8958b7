//! The shared dashboard's cookies. No script can read them, and by their names' prefix no other host can set them.

use std::time::Duration;

use http::header;
use http::request::Parts;

use crate::commands::ui::reply::Reply;

/// Of the start of a state, so that two tabs can sign in at once.
const STATE_CHARACTERS: usize = 12;

pub enum Cookie<'a> {
    /// Names a session.
    Session,
    /// Holds the secret of the attempt to sign in that has this state.
    Attempt(&'a str),
    /// Says why the last attempt failed. In the address, anybody could have written that.
    Refusal,
}

impl Cookie<'_> {
    pub fn find<'h>(&self, head: &'h Parts) -> Option<&'h str> {
        let (own, lines) =
            (self.name(), head.headers.get_all(header::COOKIE).iter().filter_map(|line| line.to_str().ok()));
        let mut pairs = lines.flat_map(|line| line.split(';')).filter_map(|pair| pair.trim().split_once('='));
        pairs.find(|(name, _)| *name == own).map(|(_, value)| value)
    }

    pub fn set(&self, reply: Reply, value: &str, lifetime: Duration) -> Reply {
        // An attempt's must come along when the provider, which is another site, sends the browser back.
        let same_site = if matches!(self, Cookie::Attempt(_)) { "Lax" } else { "Strict" };
        let (name, seconds) = (self.name(), lifetime.as_secs());
        reply.with(
            header::SET_COOKIE,
            &format!("{name}={value}; Path=/; Max-Age={seconds}; Secure; HttpOnly; SameSite={same_site}"),
        )
    }

    pub fn clear(&self, reply: Reply) -> Reply {
        self.set(reply, "", Duration::ZERO)
    }

    fn name(&self) -> String {
        match self {
            Cookie::Session => "__Host-leasehand-session".to_owned(),
            Cookie::Attempt(state) => {
                let start = state.chars().filter(char::is_ascii_alphanumeric).take(STATE_CHARACTERS);
                format!("__Host-leasehand-login-{}", String::from_iter(start))
            }
            Cookie::Refusal => "__Host-leasehand-refusal".to_owned(),
        }
    }
}
