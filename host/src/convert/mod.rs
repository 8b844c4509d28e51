//! Reads Triton's trace files and OTLP/JSON into a host: what `spanloom convert` runs.
//!
//! Traces skip the rate and the count, and go through the plugins to every output. If keep rules
//! are set, only the traces that they keep go on.
//!
//! ```
//! let host = spanloom::Host::builder().output("summary", "-").build()?;
//! let file = r#"[{"id":1,"model_name":"simple","model_version":1}]"#;
//!
//! let mut converter = spanloom::convert::Converter::new(&host);
//! converter.read(file.as_bytes())?;
//! assert_eq!(converter.finish()?, 1);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod feed;
mod json;
mod otlp;
mod tensor_text;
mod triton;

use std::fmt;
use std::io::Read;
use std::time::SystemTime;

use serde_json::Map;

use self::feed::Feed;
use self::json::Reader;
use crate::Host;

/// Reads files one after another. It waits for the outputs, so it loses nothing to a full queue,
/// and its memory does not grow with a file.
pub struct Converter {
    feed: Feed,
    triton: triton::Window,
    otlp: otlp::Window,
}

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
    Output,
}

impl Converter {
    /// A converter that feeds `host`.
    pub fn new(host: &Host) -> Self {
        Self {
            feed: Feed::new(host),
            triton: triton::Window::new(host.tracer().0.origin.clone()),
            otlp: otlp::Window::default(),
        }
    }

    /// Says when the monotonic clock of Triton's files read zero: on Linux, when the machine
    /// booted. Without this, the first request read is put at the present.
    pub fn set_clock_zero(&mut self, time: SystemTime) {
        self.triton.wall_offset = Some(match time.duration_since(SystemTime::UNIX_EPOCH) {
            Ok(after) => after.as_nanos() as i64,
            Err(before) => -(before.duration().as_nanos() as i64),
        });
    }

    /// Reads one input: a Triton trace file, or OTLP/JSON requests one after another or in an
    /// array. It may be indented, begin with a byte-order mark, and lack its closing bracket.
    pub fn read(&mut self, input: impl Read) -> Result<(), ConvertError> {
        let result = self.read_all(&mut Reader::new(input));
        if let Err(ConvertError::Input { .. }) = result {
            self.triton.mark_last_as_cut();
        }
        // A request of Triton's never goes on in another file. An OTLP trace may.
        self.triton.drain(&mut self.feed).and(result)
    }

    /// Hands on the last traces, waits for the outputs, and returns how many traces were read.
    pub fn finish(mut self) -> Result<u64, ConvertError> {
        self.otlp.drain(&mut self.feed)?;
        self.feed.finish()
    }

    fn read_all(&mut self, reader: &mut Reader<impl Read>) -> Result<(), ConvertError> {
        reader.begin()?;
        // Triton leaves the bracket open until it exits, so brackets and commas are only skipped.
        while let Some(byte) = reader.peek()? {
            match byte {
                b'{' => self.read_object(reader)?,
                b'[' | b',' => reader.skip(),
                b']' => {
                    reader.skip();
                    self.triton.drain(&mut self.feed)?;
                }
                _ => {
                    return Err(reader.fault(
                        "expected a record of a Triton trace file, or an OTLP/JSON request",
                    ));
                }
            }
        }
        Ok(())
    }

    fn read_object(&mut self, reader: &mut Reader<impl Read>) -> Result<(), ConvertError> {
        let (start, mut record, mut is_otlp) = (reader.place(), Map::new(), false);
        reader.members(|reader, name| {
            match &*name {
                "resourceSpans" | "resource_spans" => {
                    is_otlp = true;
                    self.otlp.read(reader, &mut self.feed)?;
                }
                _ => drop(record.insert(name, reader.value()?)),
            }
            Ok(())
        })?;
        if is_otlp || record.is_empty() {
            return Ok(());
        }
        self.triton
            .add(record)
            .map_err(|problem| start.fault(&problem))?;
        self.triton.make_room(&mut self.feed)
    }
}

impl fmt::Debug for Converter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Converter").finish_non_exhaustive()
    }
}
