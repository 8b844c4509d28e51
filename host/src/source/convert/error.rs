//! How reading can fail.

use crate::model::Trace;

/// Takes each trace as soon as it is known to be whole.
pub(super) type Feed<'a> = dyn FnMut(Trace) -> Result<(), ConvertError> + 'a;

/// What went wrong in reading. Every sound record has been kept.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConvertError {
    /// The first place where the input is not what it should be, or could not be read. Another
    /// input may follow.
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

/// The faults of one input, after each of which reading goes on.
#[derive(Default)]
pub(super) struct Faults {
    first: Option<ConvertError>,
    count: u64,
}

impl Faults {
    /// Records a fault in the input. Returns the error instead if it is fatal.
    pub(super) fn note(&mut self, error: ConvertError) -> Result<(), ConvertError> {
        if let ConvertError::Output = error {
            return Err(error);
        }
        self.first.get_or_insert(error);
        self.count += 1;
        Ok(())
    }

    pub(super) fn into_result(mut self) -> Result<(), ConvertError> {
        if let Some(ConvertError::Input { problem, .. }) =
            self.first.as_mut().filter(|_| self.count > 1)
        {
            *problem += &format!(" (the first of {} faults)", self.count);
        }
        self.first.map_or(Ok(()), Err)
    }
}
