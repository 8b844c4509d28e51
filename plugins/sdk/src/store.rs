//! A key-value store shared by all instances of this plugin, for state that must persist between traces.
//!
//! It is in memory, survives a reload, and holds as many bytes as the plugin's `max_memory`. Keys are limited
//! to 1 KiB and values to 64 KiB. Writes are kept only if the hook succeeds.
//!
//! ```
//! use std::time::Duration;
//! use spanloom_plugin::store;
//!
//! let day = Duration::from_secs(86_400);
//! assert!(store::insert("batch-7", "counted", day));
//! assert!(!store::insert("batch-7", "counted again", day));
//! assert_eq!(store::get("batch-7"), Some("counted".into()));
//! ```

use std::time::Duration;

#[cfg(target_arch = "wasm32")]
use crate::bindings::spanloom::plugin::store as raw;
#[cfg(not(target_arch = "wasm32"))]
use crate::testing::store as raw;

/// The key's value, unless it has expired.
pub fn get(key: impl AsRef<[u8]>) -> Option<Vec<u8>> {
    raw::get(key.as_ref())
}

/// Adds or replaces an entry.
pub fn set(key: impl AsRef<[u8]>, value: impl AsRef<[u8]>, lifetime: Duration) {
    raw::set(key.as_ref(), value.as_ref(), seconds(lifetime));
}

/// Adds an entry if the key is absent, and returns whether it did. If several instances race, only one
/// succeeds.
pub fn insert(key: impl AsRef<[u8]>, value: impl AsRef<[u8]>, lifetime: Duration) -> bool {
    raw::insert(key.as_ref(), value.as_ref(), seconds(lifetime))
}

/// Removes an entry.
pub fn remove(key: impl AsRef<[u8]>) {
    raw::remove(key.as_ref());
}

fn seconds(lifetime: Duration) -> u32 {
    lifetime.as_secs().try_into().unwrap_or(u32::MAX)
}
