//! A trace's requests, where their time went, and what the slow ones have in common.

mod analysis;
mod attributes;
mod phases;
mod request;
mod turn;
mod values;

pub use analysis::{Analysis, Cause, Condition, Explanation, Measure, SlowGroup};
pub use phases::{Phase, WAIT, first_token, per_token, phases};
pub use request::{Request, Stage, is_genai_call, requests};
pub use turn::{Tool, Turn};
pub use values::{tensor_attributes, to_json};
