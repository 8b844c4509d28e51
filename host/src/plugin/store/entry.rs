//! A stored value with its lifespan, in 24 bytes. `genai` stores an entry for every recent call, so the size of
//! an entry limits the request rate at which it can still detect duplicates.

use std::time::Duration;

/// What an entry takes in a hash map that is two thirds full, with its key.
const ENTRY_BYTES: usize = 48;
/// What a value that is not inline takes beside its bytes, in two allocations.
const BOX_BYTES: usize = 48;
const INLINE_BYTES: usize = 14;
const LIFETIME_BITS: u32 = 24;
/// About 194 days.
const MAX_LIFETIME_SECONDS: u64 = (1 << LIFETIME_BITS) - 1;

/// Milliseconds since the store was made.
pub(super) type Time = u64;

#[derive(Clone, PartialEq)]
pub(super) struct Entry {
    /// The time of the write, with the lifetime in seconds in the low bits.
    lifespan: u64,
    value: Value,
}

#[derive(Clone, PartialEq)]
enum Value {
    Inline(u8, [u8; INLINE_BYTES]),
    /// The outer box makes the pointer thin.
    Boxed(Box<Box<[u8]>>),
}

const _: () = assert!(size_of::<Entry>() <= 24);

impl Entry {
    pub(super) fn new(value: Vec<u8>, lifetime: Duration, now: Time) -> Self {
        let mut inline = [0; INLINE_BYTES];
        let value = match inline.get_mut(..value.len()) {
            Some(bytes) => {
                bytes.copy_from_slice(&value);
                Value::Inline(value.len() as u8, inline)
            }
            None => Value::Boxed(Box::new(value.into())),
        };
        Self {
            lifespan: now << LIFETIME_BITS | lifetime.as_secs().min(MAX_LIFETIME_SECONDS),
            value,
        }
    }

    pub(super) fn value(&self) -> &[u8] {
        match &self.value {
            Value::Inline(length, bytes) => &bytes[..usize::from(*length)],
            Value::Boxed(bytes) => bytes,
        }
    }

    /// The memory that counts towards the store's limit.
    pub(super) fn bytes(&self) -> usize {
        match &self.value {
            Value::Inline(..) => ENTRY_BYTES,
            Value::Boxed(bytes) => ENTRY_BYTES + BOX_BYTES + bytes.len(),
        }
    }

    pub(super) fn is_live(&self, now: Time) -> bool {
        self.age(now) < self.lifetime()
    }

    /// The fraction of its lifetime that a live entry has used.
    pub(super) fn share_used(&self, now: Time) -> f64 {
        self.age(now) as f64 / self.lifetime() as f64
    }

    fn age(&self, now: Time) -> Time {
        now.saturating_sub(self.lifespan >> LIFETIME_BITS)
    }

    fn lifetime(&self) -> Time {
        (self.lifespan & MAX_LIFETIME_SECONDS) * 1000
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_of_any_length_reads_back() {
        for length in 0..40 {
            let value = Vec::from_iter(1..=length);
            assert_eq!(Entry::new(value.clone(), Duration::ZERO, 0).value(), value);
        }
    }

    #[test]
    fn an_entry_lives_for_its_lifetime_even_after_years_of_uptime() {
        let written = 10 * 365 * 86_400_000;
        for (asked, given) in [(1, 1), (600, 600), (u32::MAX.into(), MAX_LIFETIME_SECONDS)] {
            let entry = Entry::new(Vec::new(), Duration::from_secs(asked), written);
            let end = written + given * 1000;
            assert!(entry.is_live(end - 1) && !entry.is_live(end));
        }
        assert!(!Entry::new(Vec::new(), Duration::ZERO, written).is_live(written));
    }
}
