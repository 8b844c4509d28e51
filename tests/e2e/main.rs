//! End-to-end tests: real components, real sockets on loopback, and the real binary. They are one
//! program, because linking wasmtime is slow.

#![allow(
    clippy::unwrap_used,
    reason = "a helper that fails is a test that fails"
)]

mod support;

mod agents;
mod apis;
mod billing;
mod cli;
mod collect;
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
mod in_flight;
mod layer;
mod layout;
mod manual;
mod metrics;
mod non_finite;
mod only;
mod operating;
mod otlp_peer;
mod outcomes;
mod parts;
mod passthrough;
mod perfetto;
mod plugins;
mod privacy;
mod recent;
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
mod state;
mod triton;
mod upstream;
mod variables;
mod workbench;
