//! Keys for snapshots and batches.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::raw;

/// The key of an attribute or a fact. Any `&str` converts to one, and [`key!`](crate::key) makes one that is
/// cheaper to look up and to send.
#[derive(Clone, Copy, Debug)]
pub struct Key<'a> {
    pub(crate) text: &'a str,
    /// The key's id, if it has been declared to the host.
    pub(crate) id: Option<u32>,
}

/// Makes a [`Key`] that is passed to and from the host as a numeric id. It is declared on first use.
///
/// ```
/// assert_eq!(spanloom_plugin::key!("llm.operation").as_str(), "llm.operation");
/// ```
#[macro_export]
macro_rules! key {
    ($text:literal) => {{
        static KEY: $crate::glue::StaticKey = $crate::glue::StaticKey::new($text);
        KEY.get()
    }};
}

/// What [`key!`](crate::key) expands to.
pub struct StaticKey {
    text: &'static str,
    id: AtomicU32,
}

const UNDECLARED: u32 = u32::MAX;

thread_local! {
    /// The text of each declared key, by its id.
    static DECLARED: std::cell::RefCell<Vec<&'static str>> = const { std::cell::RefCell::new(Vec::new()) };
}

impl<'a> Key<'a> {
    /// Its text.
    pub fn as_str(self) -> &'a str {
        self.text
    }

    pub(crate) fn of_id(id: u32) -> Key<'static> {
        let text = DECLARED.with_borrow(|keys| keys.get(id as usize).copied().unwrap_or_default());
        Key { text, id: Some(id) }
    }
}

impl<'a> From<&'a str> for Key<'a> {
    #[inline]
    fn from(text: &'a str) -> Self {
        Self { text, id: None }
    }
}

impl<'a> From<&'a String> for Key<'a> {
    fn from(text: &'a String) -> Self {
        text.as_str().into()
    }
}

/// Keys are equal if their text is equal. Two declared keys are compared by id.
impl PartialEq for Key<'_> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.text.len() == other.text.len()
            && match (self.id, other.id) {
                (Some(id), Some(other)) => id == other,
                _ => self.text == other.text,
            }
    }
}

impl StaticKey {
    /// Creates a key that is not declared yet.
    pub const fn new(text: &'static str) -> Self {
        let id = AtomicU32::new(UNDECLARED);
        Self { text, id }
    }

    /// Returns the key, and declares it to the host on first use.
    #[inline]
    pub fn get(&self) -> Key<'static> {
        let id = match self.id.load(Relaxed) {
            UNDECLARED => self.declare(),
            id => Some(id),
        };
        Key {
            text: self.text,
            id,
        }
    }

    #[cold]
    fn declare(&self) -> Option<u32> {
        let id = raw::declare_key(self.text)?;
        self.id.store(id, Relaxed);
        DECLARED.with_borrow_mut(|keys| {
            keys.resize(keys.len().max(id as usize + 1), "");
            keys[id as usize] = self.text;
        });
        Some(id)
    }
}
