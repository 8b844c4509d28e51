//! The library's errors.

/// Why something could not be set up. Its text names the cause and the fix.
///
/// Recording never fails: what goes wrong after start-up is counted in [`Stats`](crate::Stats)
/// and logged.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting, a flag or an `OTEL_*` variable is wrong.
    #[error("{problem}")]
    #[non_exhaustive]
    Config {
        /// Which one, and what is wrong with it.
        problem: String,
    },
    /// A plugin could not be loaded.
    #[error("plugin {plugin}: {problem}")]
    #[non_exhaustive]
    Plugin {
        /// Its file, or the name of a built-in.
        plugin: String,
        /// What is wrong with it.
        problem: String,
    },
    /// An output could not be opened.
    #[error("output {output}: {problem}")]
    #[non_exhaustive]
    Output {
        /// Its name.
        output: String,
        /// What is wrong with it.
        problem: String,
    },
    /// The system refused a thread, or WebAssembly cannot run on it.
    #[error("{problem}")]
    #[non_exhaustive]
    System {
        /// What it refused.
        problem: String,
    },
}

impl Error {
    pub(crate) fn config(problem: String) -> Self {
        Self::Config { problem }
    }

    pub(crate) fn system(problem: String) -> Self {
        Self::System { problem }
    }
}
