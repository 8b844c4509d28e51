//! Ids, and W3C Trace Context.

use std::fmt;
use std::num::{NonZeroU64, NonZeroU128};
use std::sync::Arc;

/// The id that all spans of a request share, across processes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct TraceId(pub(crate) NonZeroU128);

/// The id of one span.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct SpanId(pub(crate) NonZeroU64);

/// What a span passes to its children in other processes: W3C `traceparent` and `tracestate`.
#[derive(Clone, Debug, Eq)]
pub struct SpanContext {
    pub(crate) trace_id: TraceId,
    pub(crate) span_id: SpanId,
    pub(crate) flags: u8,
    pub(crate) state: Option<Arc<str>>,
    /// Its span is not known to be in this process.
    pub(crate) remote: bool,
}

/// Contexts are equal if they give the same headers.
impl PartialEq for SpanContext {
    fn eq(&self, other: &Self) -> bool {
        (self.trace_id, self.span_id, self.flags, &self.state)
            == (other.trace_id, other.span_id, other.flags, &other.state)
    }
}

macro_rules! id {
    ($id:ident, $integer:ty, $bytes:literal, $format:literal) => {
        impl $id {
            /// The id with these big-endian bytes. All zeros is no id.
            pub fn from_bytes(bytes: [u8; $bytes]) -> Option<Self> {
                Self::new(<$integer>::from_be_bytes(bytes))
            }

            /// Its big-endian bytes.
            pub fn to_bytes(self) -> [u8; $bytes] {
                self.0.get().to_be_bytes()
            }

            #[inline]
            pub(crate) fn new(number: $integer) -> Option<Self> {
                number.try_into().ok().map(Self)
            }

            /// Maps zero to one. For random and derived ids, where any nonzero value will do.
            #[inline]
            pub(crate) fn nonzero(number: $integer) -> Self {
                Self::new(number).unwrap_or(Self(std::num::NonZero::<$integer>::MIN))
            }
        }

        /// Lower-case hexadecimal.
        impl fmt::Display for $id {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $format, self.0)
            }
        }

        impl fmt::Debug for $id {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

id!(TraceId, u128, 16, "{:032x}");
id!(SpanId, u64, 8, "{:016x}");

impl SpanId {
    /// An id that depends on `parts` alone, and is the same in every release.
    pub(crate) fn derived(parts: &[u64]) -> Self {
        // SplitMix64's step and finaliser.
        Self::nonzero(parts.iter().fold(0, |hash: u64, part| {
            let hash = (hash ^ part).wrapping_add(0x9e37_79b9_7f4a_7c15);
            let hash = (hash ^ hash >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let hash = (hash ^ hash >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
            hash ^ hash >> 31
        }))
    }
}

impl SpanContext {
    pub(crate) const SAMPLED: u8 = 0x01;
    /// Trace Context level 2: the trace id is random. Other flags are not passed on.
    pub(crate) const RANDOM: u8 = 0x02;

    /// A context with no `tracestate`.
    #[inline]
    pub fn new(trace_id: TraceId, span_id: SpanId, sampled: bool) -> Self {
        Self {
            trace_id,
            span_id,
            flags: sampled.into(),
            state: None,
            remote: true,
        }
    }

    /// Reads the values of the two headers. As the standard asks, a malformed `traceparent` is no
    /// context, and a malformed `tracestate` is left out.
    pub fn parse(traceparent: &str, tracestate: Option<&str>) -> Option<Self> {
        let mut fields = traceparent.trim_matches([' ', '\t']).split('-');
        let mut hex = |digits: usize| {
            let lower = |byte: u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
            let field = fields
                .next()
                .filter(|f| f.len() == digits && f.bytes().all(lower))?;
            u128::from_str_radix(field, 16).ok()
        };
        let version = hex(2)?;
        let context = Self {
            trace_id: TraceId::new(hex(32)?)?,
            span_id: SpanId::new(hex(16)? as u64)?,
            flags: hex(2)? as u8 & (Self::SAMPLED | Self::RANDOM),
            state: tracestate.and_then(parse_state),
            remote: true,
        };
        // A later version may add fields.
        (version != 0xff && (version != 0 || fields.next().is_none())).then_some(context)
    }

    /// The value of the `traceparent` header.
    pub fn traceparent(&self) -> String {
        let mut text = String::with_capacity(55) + "00";
        for field in [
            &self.trace_id.to_bytes()[..],
            &self.span_id.to_bytes(),
            &[self.flags],
        ] {
            text.push('-');
            let digits = field.iter().flat_map(|byte| [byte >> 4, byte & 0xf]);
            text.extend(digits.map(|digit| char::from(b"0123456789abcdef"[usize::from(digit)])));
        }
        text
    }

    /// The value of the `tracestate` header, if there is one.
    pub fn tracestate(&self) -> Option<&str> {
        self.state.as_deref()
    }

    /// The trace's id.
    pub fn trace_id(&self) -> TraceId {
        self.trace_id
    }

    /// The span's id.
    pub fn span_id(&self) -> SpanId {
        self.span_id
    }

    /// Whether the trace was chosen for export.
    pub fn is_sampled(&self) -> bool {
        self.flags & Self::SAMPLED != 0
    }
}

/// One line of text for a message to another process: `traceparent`, and then a space and
/// `tracestate` if there is one. [`FromStr`](std::str::FromStr) reads it.
impl fmt::Display for SpanContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.traceparent())?;
        self.tracestate()
            .map_or(Ok(()), |state| write!(f, " {state}"))
    }
}

impl std::str::FromStr for SpanContext {
    type Err = crate::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (parent, state) = text.trim().split_once(' ').unwrap_or((text.trim(), ""));
        let problem = "a context must begin with a W3C `traceparent`, as `to_string` writes it";
        Self::parse(parent, Some(state)).ok_or_else(|| crate::Error::config(problem.into()))
    }
}

pub(crate) fn parse_state(header: &str) -> Option<Arc<str>> {
    let valid = |member: &&str| {
        let first_byte = |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit();
        let key_byte = |b: u8| first_byte(b) || b"_-*/@".contains(&b);
        let value_byte = |b: u8| matches!(b, b' '..=b'~') && b != b'=';
        member.split_once('=').is_some_and(|(key, value)| {
            (1..=256).contains(&key.len())
                && (1..=256).contains(&value.len())
                && key.bytes().take(1).all(first_byte)
                && key.bytes().all(key_byte)
                && value.bytes().all(value_byte)
        })
    };
    let members = header
        .split(',')
        .map(|member| member.trim_matches([' ', '\t']));
    let members: Vec<_> = members
        .filter(|member| !member.is_empty())
        .take(33)
        .collect();
    ((1..=32).contains(&members.len()) && members.iter().all(valid))
        .then(|| members.join(",").into())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const IDS: &str = "0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331";

    #[test]
    fn follows_the_standard_on_what_is_valid() {
        let read = |text: String| SpanContext::parse(&text, None).map(|c| c.traceparent());
        assert_eq!(
            read(format!(" 00-{IDS}-01\t")),
            Some(format!("00-{IDS}-01"))
        );
        assert_eq!(
            read(format!("cc-{IDS}-ff-more")),
            Some(format!("00-{IDS}-03"))
        );
        for invalid in [
            format!("00-{IDS}-01-more"),
            format!("ff-{IDS}-01"),
            format!("00-{}-01", IDS.to_uppercase()),
            format!("00-{IDS}-+1"),
            format!("00-{}-b7ad6b7169203331-01", "0".repeat(32)),
            format!("00-0af7651916cd43dd8448eb211c80319c-{}-01", "0".repeat(16)),
            String::new(),
        ] {
            assert_eq!(read(invalid.clone()), None, "{invalid}");
        }
    }

    #[test]
    fn a_malformed_state_is_left_out_whole() {
        assert_eq!(
            parse_state("a=1, ,b@c=x y\t").as_deref(),
            Some("a=1,b@c=x y")
        );
        let many = (0..33)
            .map(|n| format!("k{n}=v"))
            .collect::<Vec<_>>()
            .join(",");
        for invalid in ["", "a=1,B=2", "a", "a=1=2", "a=\n", &many] {
            assert_eq!(parse_state(invalid), None, "{invalid}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_is_read_reads_back_the_same(
            parent in "[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-fé]{16}-[0-9a-f]{2}(-.{0,4})?|\\PC{0,60}",
            state in "([a-c]{0,2}=[ -~]{0,4},? ?){0,4}",
        ) {
            if let Some(context) = SpanContext::parse(&parent, Some(&state)) {
                let again = SpanContext::parse(&context.traceparent(), context.tracestate());
                prop_assert_eq!(again, Some(context));
            }
        }
    }
}
