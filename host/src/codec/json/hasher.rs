//! Hashes a JSON value from its tokens, so that white space and chunk boundaries make no difference.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use xxhash_rust::xxh3::Xxh3;

use super::Measure;
use super::scanner::Kind;

/// A plugin that may not see content must not be able to test guesses against a hash.
static KEY: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(()));

pub(super) struct ValueHasher {
    field: u32,
    /// The names of the members that are left out, at any depth.
    without: Arc<[String]>,
    state: Xxh3,
    depth: usize,
    /// The depth of the object whose current member is left out.
    skips_at: Option<usize>,
}

impl ValueHasher {
    pub(super) fn new(field: u32, without: &Arc<[String]>) -> Self {
        Self {
            field,
            without: without.clone(),
            state: Xxh3::with_seed(*KEY),
            depth: 0,
            skips_at: None,
        }
    }

    pub(super) fn name(&mut self, name: &[u8]) {
        if self.skips_at.is_none() && self.without.iter().any(|own| own.as_bytes() == name) {
            self.skips_at = Some(self.depth);
        }
        self.write(name);
        self.write(b"\":");
    }

    pub(super) fn open(&mut self, kind: Kind) {
        self.depth += 1;
        self.write(match kind {
            Kind::Object => b"{",
            Kind::Array => b"[",
            Kind::String => b"\"",
        });
    }

    pub(super) fn write(&mut self, bytes: &[u8]) {
        if self.skips_at.is_none() {
            self.state.update(bytes);
        }
    }

    pub(super) fn close(&mut self) {
        self.depth -= 1;
        self.end_value();
    }

    /// Ends a value with a line feed, which is unambiguous because no token contains one.
    pub(super) fn end_value(&mut self) {
        self.write(b"\n");
        self.skips_at.take_if(|depth| *depth == self.depth);
    }

    /// The hash, once the value has ended.
    pub(super) fn measure(&self) -> Option<Measure> {
        (self.depth == 0).then(|| Measure {
            field: self.field,
            value: self.state.digest(),
        })
    }
}
