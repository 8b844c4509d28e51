//! Holds the spans of each trace until it is complete, so that plugins see them together.
//!
//! Every source that gathers keeps its unfinished traces in a [`Pending`] map. A file's reader
//! releases the oldest when that is full. Live sources use [`Gathering`], which adds the clock.
//! An engine's processes say which traces they have open, so [`EngineGathering`] need not guess.

mod engine;
mod gathering;
mod parent;
mod parts;
mod pending;

pub(crate) use engine::{EngineGathering, Released};
pub(crate) use gathering::{FLUSH, Gathering, SPAN_OVERHEAD};
pub(crate) use parts::Parts;
pub(crate) use pending::Pending;
