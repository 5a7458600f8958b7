//! Which versions of the protocol a build speaks, and how two builds settle on one.

use std::fmt;

/// The newest version of the protocol that this build speaks, with agents and between controllers.
///
/// It rises when a peer that ignores something new would do harm. An addition that is safe to ignore needs no rise.
pub const PROTOCOL: u32 = 1;

/// The oldest version that this build still speaks. A release keeps the one before it, so upgrades can roll.
const OLDEST_PROTOCOL: u32 = 1;

/// A peer's text is cut to this in a message.
const MAX_RELEASE_CHARS: usize = 40;

/// What one end of a link says of itself.
#[derive(Clone, Copy, Debug)]
pub struct Build<'a> {
    /// Its release, for people.
    pub release: &'a str,
    /// The oldest version of the protocol that it speaks.
    pub oldest: u32,
    /// The newest.
    pub newest: u32,
}

impl Build<'_> {
    /// This build.
    pub const OURS: Build<'static> =
        Build { release: env!("CARGO_PKG_VERSION"), oldest: OLDEST_PROTOCOL, newest: PROTOCOL };

    /// The newest version that both speak. If there is none, the error explains it, calling the two by these names.
    pub fn agree(self, name: &str, other: Build<'_>, other_name: &str) -> Result<u32, String> {
        let common = self.newest.min(other.newest);
        if common >= self.oldest.max(other.oldest) {
            return Ok(common);
        }
        let (older, needed) = if self.newest < other.newest { (name, other.oldest) } else { (other_name, self.oldest) };
        Err(format!(
            "{name} speaks {self}, but {other_name} speaks {other}; upgrade {older} to a release that speaks protocol \
             {needed}"
        ))
    }
}

impl fmt::Display for Build<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Build { oldest, newest, .. } if oldest < newest => write!(f, "protocols {oldest} to {newest}")?,
            Build { newest, .. } => write!(f, "protocol {newest}")?,
        }
        let release: String = self.release.chars().filter(char::is_ascii_graphic).take(MAX_RELEASE_CHARS).collect();
        if release.is_empty() { Ok(()) } else { write!(f, " (release {release})") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn agree(ours: (u32, u32), theirs: (u32, u32)) -> Result<u32, String> {
        let build = |release, (oldest, newest)| Build { release, oldest, newest };
        build("1.0", ours).agree("A", build("2.0\n", theirs), "B")
    }

    #[test]
    fn two_builds_settle_on_the_newest_version_that_both_speak() {
        for (one, other, common) in [((1, 1), (1, 1), 1), ((1, 3), (2, 5), 3), ((1, 2), (2, 3), 2), ((1, 9), (4, 4), 4)]
        {
            assert_eq!((agree(one, other), agree(other, one)), (Ok(common), Ok(common)));
        }
    }

    #[test]
    fn a_mismatch_says_which_end_to_upgrade() {
        assert_eq!(
            agree((1, 1), (2, 3)).unwrap_err(),
            "A speaks protocol 1 (release 1.0), but B speaks protocols 2 to 3 (release 2.0); upgrade A to a release \
             that speaks protocol 2"
        );
        assert!(agree((4, 5), (2, 3)).unwrap_err().ends_with("upgrade B to a release that speaks protocol 4"));
    }
}
