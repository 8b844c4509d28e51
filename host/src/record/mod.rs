//! Recording, on the request's thread.
//!
//! A request appends to a flat [`log`] in a pooled [`slot`], so that recording allocates nothing
//! once the pool is warm. When its last span ends the slot is queued, and a worker turns the log
//! into a trace ([`decode`]).

mod clock;
mod decode;
pub mod image;
pub mod inference;
mod intake;
mod latch;
pub mod llm;
mod log;
mod recorder;
mod slot;
mod span;
pub mod stage;
mod start;
mod value;
mod write;

pub use clock::Timestamp;
pub(crate) use clock::synchronize;
pub(crate) use intake::{Direction, Foreign, Intake, Job, Part, UNREAD_REASONS};
pub(crate) use recorder::Recorder;
pub use span::{Span, SpanHandle};
pub use start::{RequestBuilder, SpanBuilder, Tracer};
pub use value::Value;
