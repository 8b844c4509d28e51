//! Spanloom as the tracer inside Triton. docs/inside-triton.md is its manual.
//!
//! Triton's own tracer is a set of callbacks on its C API. Preloaded, this library stands in front
//! of a few functions of that API, notes what passes, and calls the real ones. It starts nothing
//! until a process creates a server.
//!
//! | Module | Stands in front of | To learn |
//! |---|---|---|
//! | [`server`] | creating and stopping a server | when to start the host, and when to flush it |
//! | [`infer`] | creating and submitting a request | its model, its parent, and how it ends |
//! | [`trace`] | creating a trace | each step's times and tensors |
//! | [`backend`] | a backend's responses | which step has failed, and what the callbacks leave out |

#![cfg(target_os = "linux")]
#![allow(unsafe_code, reason = "Triton's API is C")]

#[macro_use]
mod api;
mod backend;
mod failure;
mod infer;
mod logger;
mod request;
mod server;
mod step;
mod tensor;
mod trace;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

/// What is known of Triton's objects, by their addresses or ids.
type Registry<K, V> = LazyLock<dashmap::DashMap<K, V, rustc_hash::FxBuildHasher>>;

/// Keeps a panic in our own work from crossing into Triton. The panic hook logs it.
fn contain<T>(work: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work)).ok()
}
