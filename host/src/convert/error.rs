//! How reading can fail.

use crate::model::Trace;

/// Takes each trace as soon as it is known to be whole.
pub(super) type Feed<'a> = dyn FnMut(Trace) -> Result<(), ConvertError> + 'a;

/// Why reading stopped. Everything before that place has been kept.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConvertError {
    /// The input is not what it should be, or could not be read. Another input may follow.
    #[error("line {line}, column {column}: {problem}")]
    #[non_exhaustive]
    Input {
        /// From 1.
        line: u64,
        /// From 1, in bytes.
        column: u64,
        /// What is wrong there.
        problem: String,
    },
    /// An output cannot write, or has taken nothing for 30 seconds.
    #[error("an output is not taking traces; its warnings say why")]
    #[non_exhaustive]
    Output,
}
