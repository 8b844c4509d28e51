//! Reads Triton's trace files and OTLP into a host: what `spanloom convert` runs.
//!
//! Traces skip the rate and the count, and go through the plugins to every output. If keep rules
//! are set, only the traces that they keep are exported.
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

mod cursor;
mod error;
mod json;
mod otlp;
mod pacer;
mod protobuf;
mod reader;
mod recovery;
mod tensor_text;
mod triton;

use std::fmt;
use std::io::Read;
use std::time::SystemTime;

pub use self::error::ConvertError;
use self::pacer::Pacer;
pub(crate) use self::reader::Reader;
use crate::Host;

/// Reads files one after another. It waits for the outputs, so it loses nothing to a full queue,
/// and its memory does not grow with a file.
pub struct Converter {
    reader: Reader,
    pacer: Pacer,
}

impl Converter {
    /// A converter that feeds `host`.
    pub fn new(host: &Host) -> Self {
        Self {
            reader: Reader::new(host.tracer().0.origin.load_full()),
            pacer: Pacer::new(host),
        }
    }

    /// Says when the monotonic clock of Triton's files read zero: on Linux, when the machine
    /// booted. Without this, the first request read is put at the present.
    pub fn set_clock_zero(&mut self, time: SystemTime) {
        self.reader.triton.wall_offset = Some(match time.duration_since(SystemTime::UNIX_EPOCH) {
            Ok(after) => after.as_nanos() as i64,
            Err(before) => -(before.duration().as_nanos() as i64),
        });
    }

    /// Reads one input: a Triton trace file, or OTLP requests in JSON or protobuf, plain or
    /// compressed. JSON may be indented, be UTF-16 or begin with a byte-order mark, and lack its
    /// closing bracket. After a broken record it reads on, and at the end returns the first fault.
    pub fn read(&mut self, input: impl Read) -> Result<(), ConvertError> {
        self.reader.read(input, &mut |trace| self.pacer.push(trace))
    }

    /// Hands on the last traces, waits for the outputs, and returns how many traces were read.
    pub fn finish(mut self) -> Result<u64, ConvertError> {
        self.reader.finish(&mut |trace| self.pacer.push(trace))?;
        self.pacer.finish()
    }
}

impl fmt::Debug for Converter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Converter").finish_non_exhaustive()
    }
}
