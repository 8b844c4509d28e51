//! `state.dir`: what was accepted survives a kill, an outage, and damage to the disk.

mod backlog;
mod folder;
mod journal;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::collect::{body, span};
use crate::support::files_under;
use crate::support::process::Process;

/// Oldest first, if one process wrote them.
fn segments(state: &Path) -> Vec<PathBuf> {
    let mut files = files_under(state.to_str().unwrap());
    files.retain(|file| file.extension().is_some_and(|end| end == "segment-v1"));
    files
}

/// A file may be deleted while this reads.
fn stored_bytes(state: &Path) -> Vec<u8> {
    let read = |file| std::fs::read(file).unwrap_or_default();
    segments(state).into_iter().flat_map(read).collect()
}

fn has(bytes: &[u8], text: &str) -> bool {
    memchr::memmem::find(bytes, text.as_bytes()).is_some()
}

fn flip_bit_in(state: &Path, text: &str) {
    let flipped = segments(state).into_iter().find_map(|file| {
        let mut bytes = std::fs::read(&file).unwrap();
        let at = memchr::memmem::find(&bytes, text.as_bytes())?;
        bytes[at] ^= 1;
        std::fs::write(file, bytes).ok()
    });
    assert!(flipped.is_some(), "{text} is not stored");
}

/// Returns the receiver's address and the admin listener's.
fn collect(state: &Path, arguments: &[&str]) -> (Process, SocketAddr, SocketAddr) {
    let own = ["collect", "--http=0", "--admin=0"];
    let home = [("XDG_STATE_HOME", state.to_str().unwrap())];
    let mut process = Process::start(&[&own, arguments].concat(), &home);
    let address = process.address_after("HTTP on http://");
    let admin = process.address_after("routes are on http://");
    (process, address, admin)
}

/// A request with one span, which is the root of trace `number`.
fn one_span(number: u64, name: &str, attributes: Value) -> Value {
    let mut span = span(number, 0, name, attributes);
    span["traceId"] = json!(format!("{number:032x}"));
    body("shop", &[span])
}
