//! Stands in for the host's store. Each test's thread has its own, and nothing expires.

use std::cell::RefCell;
use std::collections::HashMap;

thread_local! {
    static ENTRIES: RefCell<HashMap<Vec<u8>, Vec<u8>>> = RefCell::default();
}

pub(crate) fn get(key: &[u8]) -> Option<Vec<u8>> {
    ENTRIES.with_borrow(|entries| entries.get(key).cloned())
}

pub(crate) fn set(key: &[u8], value: &[u8], _lifetime_seconds: u32) {
    ENTRIES.with_borrow_mut(|entries| entries.insert(key.into(), value.into()));
}

pub(crate) fn insert(key: &[u8], value: &[u8], lifetime_seconds: u32) -> bool {
    let is_new = get(key).is_none();
    if is_new {
        set(key, value, lifetime_seconds);
    }
    is_new
}

pub(crate) fn remove(key: &[u8]) {
    ENTRIES.with_borrow_mut(|entries| entries.remove(key));
}
