//! Loading plugins, and running them in their sandbox.

mod bindings;
mod builtin;
mod cache;
mod call;
mod chain;
mod edits;
mod engine;
mod instance;
mod limiter;
mod load;
mod profile;
mod reads;
mod runner;
mod set;
mod wasi;

pub(crate) use bindings::Framing;
pub(crate) use call::Terminal;
pub(crate) use chain::Chain;
pub(crate) use engine::Engine;
pub(crate) use load::{Code, Plugin, Source};
pub(crate) use runner::Runner;
pub(crate) use set::{PluginSet, failed};

/// The plugins in force. A reload replaces them all at once.
pub(crate) type Current = std::sync::Arc<arc_swap::ArcSwap<PluginSet>>;
