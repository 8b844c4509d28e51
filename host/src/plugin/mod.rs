//! Loading plugins, and running them in their sandbox.

// Each module imports only from those listed above it.
mod bindings;
mod builtin;
mod cache;
mod interfaces;
mod limiter;
mod store;
mod ticker;

mod context;

mod bounds;
mod call;
mod declared;
mod wasi_context;

mod editor;
mod sandbox;
mod snapshot;

mod unpacker;

mod flat;

mod edits;
mod needs;
mod reads;
mod wasi;

mod engine;

mod code;

mod api_grants;
mod instance;

mod loaded;

mod on_demand;
mod runner;

pub(crate) mod reader;

mod set;

mod chain;

pub(crate) use bindings::Framing;
pub(crate) use call::Terminal;
pub(crate) use chain::Chain;
pub(crate) use code::{Code, Source};
pub(crate) use context::{HIDDEN, PluginCounters};
pub(crate) use declared::FileLayout;
pub(crate) use engine::Engine;
pub(crate) use loaded::Plugin;
pub(crate) use runner::Runner;
pub(crate) use set::{PluginSet, failed};

/// The plugins in force. A reload replaces them all at once.
pub(crate) type Current = std::sync::Arc<arc_swap::ArcSwap<PluginSet>>;
