//! End-to-end tests: real components, real sockets on loopback, and the real binary. They are one
//! program, because linking wasmtime is slow.

#![allow(
    clippy::unwrap_used,
    reason = "a helper that fails is a test that fails"
)]

mod support;

mod apis;
mod cli;
mod collect;
mod counting;
mod crossing;
mod diffusion;
mod embedding;
mod engines;
mod export;
mod faults;
mod files;
#[cfg(unix)]
mod fork;
mod gateway;
#[cfg(target_os = "linux")]
mod gpu;
mod grants;
mod layer;
mod layout;
mod manual;
mod metrics;
mod operating;
mod otlp_peer;
mod outcomes;
mod passthrough;
mod plugins;
mod privacy;
mod recording;
mod recordings;
mod released;
mod reload;
mod routing;
mod samples;
mod sandbox;
mod saved_otlp;
mod scale;
mod sdk;
mod snapshots;
mod triton;
mod upstream;
mod variables;
mod workbench;
