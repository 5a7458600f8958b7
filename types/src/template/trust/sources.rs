//! Where the untrusted text of a value may come from, and whether it has been quoted.

use std::ops::{BitOr, BitOrAssign};

/// A set of the places that text can come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sources(pub(super) u8);

/// The untrusted text that a value may hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Taint {
    pub(super) raw: Sources,
    /// Text that has been through `quote`, of which the author is not warned.
    pub(super) quoted: Sources,
}

impl Sources {
    pub(super) const EVENT: Sources = Sources(1);
    pub(super) const HOST: Sources = Sources(2);
    /// The step's loop item, which is untrusted if the loop is over a part of an event.
    pub(super) const ITEM: Sources = Sources(4);
    pub(super) const CALLER: Sources = Sources(8);
    /// A number that was worked out from a caller's value. It holds no text of theirs, but its sign can make an option.
    const CALLERS_NUMBER: Sources = Sources(16);
    /// The same for a host's value, which may repeat a caller's.
    const HOSTS_NUMBER: Sources = Sources(32);

    pub fn untrusted(item_is_from_event: bool) -> Sources {
        Sources(Self::EVENT.0 | Self::HOST.0 | Self::CALLER.0 | if item_is_from_event { Self::ITEM.0 } else { 0 })
    }

    pub fn has_event(self) -> bool {
        self.0 & (Self::EVENT.0 | Self::ITEM.0) != 0
    }

    pub fn has_host(self) -> bool {
        self.0 & (Self::HOST.0 | Self::HOSTS_NUMBER.0) != 0
    }

    /// Whether the sign of a number from these sources may be a caller's choice.
    pub fn may_choose_sign(self) -> bool {
        self.has_caller() || self.0 & Self::HOSTS_NUMBER.0 != 0
    }

    pub fn has_caller(self) -> bool {
        self.0 & (Self::CALLER.0 | Self::CALLERS_NUMBER.0) != 0
    }

    pub fn describe(self) -> &'static str {
        match self {
            _ if self.has_caller() => "the runbook's caller",
            _ if self.has_event() => "an event",
            _ => "a host",
        }
    }
}

impl Taint {
    pub(super) const NONE: Taint = Taint::raw(Sources(0));

    pub(super) const fn raw(raw: Sources) -> Taint {
        Taint { raw, quoted: Sources(0) }
    }

    pub fn all(self) -> Sources {
        Sources(self.raw.0 | self.quoted.0)
    }

    pub fn only(self, sources: Sources) -> Taint {
        Taint { raw: Sources(self.raw.0 & sources.0), quoted: Sources(self.quoted.0 & sources.0) }
    }

    pub fn is_trusted(self) -> bool {
        self == Taint::NONE
    }

    /// Whether all of its untrusted text is quoted.
    pub fn is_quoted(self) -> bool {
        self.raw.0 == 0
    }

    /// After an operation that gives a number.
    pub(super) fn numeric(self) -> Taint {
        match self.all() {
            all if all.has_caller() => Taint::raw(Sources::CALLERS_NUMBER),
            all if all.has_host() => Taint::raw(Sources::HOSTS_NUMBER),
            _ => Taint::NONE,
        }
    }

    /// After an operation that may cut or change the quotes.
    pub(super) fn unquoted(self) -> Taint {
        Taint::raw(self.all())
    }
}

impl BitOr for Taint {
    type Output = Taint;

    fn bitor(self, other: Taint) -> Taint {
        Taint { raw: Sources(self.raw.0 | other.raw.0), quoted: Sources(self.quoted.0 | other.quoted.0) }
    }
}

impl BitOrAssign for Taint {
    fn bitor_assign(&mut self, other: Taint) {
        *self = *self | other;
    }
}
