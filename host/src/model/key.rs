//! Keys as small numbers.
//!
//! Keys are interned in one process-wide table. Clients choose keys, so the table is bounded, and a key
//! that does not fit is stored as text in each trace. Entries are never freed, so a given key is either
//! always numbered or never.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use once_cell::race::OnceBox;
use rustc_hash::FxBuildHasher;

use super::known_keys::{is_content, is_safe};

pub(crate) const MAX_KEYS: usize = 4096;
const MAX_NUMBERED_BYTES: usize = 128;
/// How many places are tried for one key. This bounds the cost of keys chosen to collide.
const MAX_PROBES: usize = 8;

static KEYS: [OnceBox<Numbered>; MAX_KEYS] = [const { OnceBox::new() }; MAX_KEYS];

struct Numbered {
    text: Box<str>,
    is_content: bool,
    is_safe: bool,
}

/// A place in the table, below [`MAX_KEYS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct KeyNumber(u16);

/// The key of an attribute or a fact, after it has been looked up.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Key<'a> {
    Numbered(KeyNumber),
    Text(&'a str),
}

/// Tests keys against some prefixes, and remembers the result for each numbered key.
pub(crate) struct PrefixFilter {
    prefixes: Vec<String>,
    /// Indexed by key number: 0 is untested, 1 is no match, and 2 is a match.
    results: Box<[AtomicU8; MAX_KEYS]>,
}

impl KeyNumber {
    #[inline]
    pub(crate) fn index(self) -> usize {
        usize::from(self.0) % MAX_KEYS
    }

    #[inline]
    fn entry(self) -> Option<&'static Numbered> {
        KEYS[self.index()].get()
    }
}

impl<'a> Key<'a> {
    pub(crate) fn new(text: &'a str) -> Self {
        if text.len() > MAX_NUMBERED_BYTES {
            return Self::Text(text);
        }
        let first = FxBuildHasher.hash_one(text) as usize % MAX_KEYS;
        let claim = || {
            Box::new(Numbered {
                text: text.into(),
                is_content: is_content(text),
                is_safe: is_safe(text),
            })
        };
        (first..first + MAX_PROBES)
            .map(|place| place % MAX_KEYS)
            .find(|&place| *KEYS[place].get_or_init(claim).text == *text)
            .map_or(Self::Text(text), |place| {
                Self::Numbered(KeyNumber(place as u16))
            })
    }

    #[inline]
    pub(crate) fn number(self) -> Option<KeyNumber> {
        match self {
            Self::Numbered(number) => Some(number),
            Self::Text(_) => None,
        }
    }

    #[inline]
    pub(crate) fn as_str(self) -> &'a str {
        match self {
            Self::Numbered(number) => number.entry().map_or("", |key| &key.text),
            Self::Text(text) => text,
        }
    }

    /// Whether the value of this key is content, whoever wrote it.
    #[inline]
    pub(super) fn is_content(self) -> bool {
        match self {
            Self::Numbered(number) => number.entry().is_some_and(|key| key.is_content),
            Self::Text(text) => is_content(text),
        }
    }

    /// Whether the value of this key is never content, whoever wrote it.
    #[inline]
    pub(super) fn is_safe(self) -> bool {
        match self {
            Self::Numbered(number) => number.entry().is_some_and(|key| key.is_safe),
            Self::Text(text) => is_safe(text),
        }
    }
}

impl PrefixFilter {
    pub(crate) fn new(prefixes: Vec<String>) -> Self {
        let results = Box::new([const { AtomicU8::new(0) }; MAX_KEYS]);
        Self { prefixes, results }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.prefixes.is_empty()
    }

    #[inline]
    pub(crate) fn matches(&self, key: Key<'_>) -> bool {
        let Key::Numbered(number) = key else {
            return self.test(key);
        };
        let result = &self.results[number.index()];
        if result.load(Relaxed) == 0 {
            result.store(1 + u8::from(self.test(key)), Relaxed);
        }
        result.load(Relaxed) == 2
    }

    fn test(&self, key: Key<'_>) -> bool {
        (self.prefixes.iter()).any(|prefix| key.as_str().starts_with(prefix))
    }
}
