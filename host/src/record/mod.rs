//! Recording, on the request's thread.
//!
//! A request appends to a flat [`buffer`] in a pooled [`slot`], so that recording allocates nothing
//! once the pool is warm. When its last span ends the slot is queued, and a worker turns the buffer
//! into a trace ([`decode`]).

mod bridge;
mod buffer;
mod clock;
mod decode;
#[cfg(feature = "cuda")]
pub(crate) mod device;
pub mod image;
mod in_flight;
pub mod inference;
mod intake;
pub mod llm;
mod parts;
mod pool;
mod prefetch;
mod random;
mod recorder;
mod slot;
mod span;
mod spin_lock;
pub mod stage;
mod start;
mod value;
mod write;

pub use bridge::Scope;
pub use clock::Timestamp;
pub(crate) use clock::synchronize;
pub(crate) use in_flight::InFlightGuard;
pub(crate) use intake::{Direction, Intake, Job, JoinMessage, SdkSpan, UNREAD_REASONS};
pub(crate) use parts::HeldSpan;
pub(crate) use pool::SlotPool;
pub(crate) use recorder::Recorder;
pub use span::{Span, SpanHandle};
pub use start::{RequestBuilder, SpanBuilder, Tracer};
pub use value::Value;
