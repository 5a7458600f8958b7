//! A place in a trace, in the form of W3C Trace Context.

/// The longest `tracestate` that is kept. It is the least that the standard asks to be passed on.
const MAX_STATE_BYTES: usize = 512;
/// Later versions of `traceparent` may be longer than today's 55 bytes.
const MAX_PARENT_BYTES: usize = 256;

/// Names a span, so that another process can add its own below it.
#[derive(Clone, Debug, PartialEq)]
pub struct TraceContext {
    pub trace: u128,
    pub span: u64,
    pub sampled: bool,
    /// The `tracestate`: printable ASCII, or empty.
    pub state: String,
}

impl TraceContext {
    /// None unless `parent` is a valid `traceparent`. A `state` that is too long or is not text is left out.
    pub fn parse(parent: &str, state: &str) -> Option<TraceContext> {
        let mut fields = Some(parent.trim()).filter(|text| text.len() <= MAX_PARENT_BYTES)?.split('-');
        let mut hex = |digits: usize| {
            let field = fields.next().filter(|field| field.len() == digits)?;
            u128::from_str_radix(field, 16).ok().filter(|_| !field.starts_with('+'))
        };
        let (version, trace, span, flags) = (hex(2)?, hex(32)?, hex(16)? as u64, hex(2)?);
        if version == 0xff || (version == 0 && fields.next().is_some()) || trace == 0 || span == 0 {
            return None;
        }
        let state = state.trim();
        let usable = state.len() <= MAX_STATE_BYTES && state.bytes().all(|byte| (b' '..=b'~').contains(&byte));
        Some(TraceContext { trace, span, sampled: flags & 1 == 1, state: if usable { state } else { "" }.to_owned() })
    }

    pub fn traceparent(&self) -> String {
        format!("00-{:032x}-{:016x}-{:02x}", self.trace, self.span, u8::from(self.sampled))
    }

    /// A span below this one, whose id any leader can work out again from the same `salt`.
    pub fn derive(&self, salt: u64) -> TraceContext {
        // The finaliser of SplitMix64. It is a bijection, so different salts give different ids.
        let mut id = self.span.wrapping_add(salt.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        id = (id ^ (id >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        id = (id ^ (id >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        TraceContext { span: (id ^ (id >> 31)).max(1), ..self.clone() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-00ad6b7169203331-01";

    #[test]
    fn a_context_survives_stray_spaces_capitals_and_a_later_version() {
        for text in [PARENT.into(), format!(" {}\r\n", PARENT.to_uppercase()), format!("01{}-more", &PARENT[2..])] {
            let context = TraceContext::parse(&text, " a=b,c=d ").unwrap();
            assert_eq!((context.traceparent().as_str(), context.state.as_str()), (PARENT, "a=b,c=d"));
        }
    }

    #[test]
    fn a_malformed_parent_is_no_context_and_a_malformed_state_is_left_out() {
        for text in [
            String::new(),
            PARENT[..54].into(),
            format!("{PARENT}-more"),
            format!("ff{}", &PARENT[2..]),
            format!("01{}-{}", &PARENT[2..], "x".repeat(300)),
            PARENT.replace("0af7", "+af7"),
            PARENT.replace("0af7", "é$("),
            PARENT.replace("00ad6b7169203331", &"0".repeat(16)),
            format!("00-{}{}", "0".repeat(32), &PARENT[35..]),
        ] {
            assert_eq!(TraceContext::parse(&text, ""), None, "{text}");
        }
        for state in ["a=b\nc=d".into(), "a=\0".into(), format!("a={}", "b".repeat(MAX_STATE_BYTES))] {
            assert_eq!(TraceContext::parse(PARENT, &state).unwrap().state, "");
        }
    }
}
