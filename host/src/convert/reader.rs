//! From the bytes of files to traces.

use std::io::Read;
use std::sync::Arc;

use serde_json::Map;

use super::error::{ConvertError, Feed};
use super::{json, otlp, triton};
use crate::model::Origin;

/// The first byte of a gzip file.
const GZIP_MAGIC: u8 = 0x1f;

pub(crate) struct Reader {
    pub(super) triton: triton::Window,
    otlp: otlp::Window,
}

impl Reader {
    /// `origin` is for Triton's files, which do not say where they are from.
    pub(crate) fn new(origin: Arc<Origin>) -> Self {
        Self {
            triton: triton::Window::new(origin),
            otlp: otlp::Window::default(),
        }
    }

    pub(crate) fn read(
        &mut self,
        input: impl Read,
        feed: &mut Feed<'_>,
    ) -> Result<(), ConvertError> {
        let result = self.read_all(&mut json::Reader::new(input), feed);
        if let Err(ConvertError::Input { .. }) = result {
            self.triton.mark_last_as_incomplete();
        }
        // A request of Triton's never continues in another file. An OTLP trace may.
        self.triton.drain(feed).and(result)
    }

    pub(crate) fn finish(&mut self, feed: &mut Feed<'_>) -> Result<(), ConvertError> {
        self.otlp.drain(feed)
    }

    fn read_all(
        &mut self,
        input: &mut json::Reader<impl Read>,
        feed: &mut Feed<'_>,
    ) -> Result<(), ConvertError> {
        // Triton leaves the bracket open until it exits, so brackets and commas are only skipped.
        while let Some(byte) = input.peek()? {
            match byte {
                b'{' => self.read_object(input, feed)?,
                b'[' | b',' => input.skip(),
                b']' => {
                    input.skip();
                    self.triton.drain(feed)?;
                }
                GZIP_MAGIC => {
                    return Err(input
                        .error("the file is compressed; pipe it through `zcat` and convert `-`"));
                }
                _ => {
                    return Err(input.error(
                        "expected a record of a Triton trace file, or an OTLP/JSON request",
                    ));
                }
            }
        }
        Ok(())
    }

    fn read_object(
        &mut self,
        input: &mut json::Reader<impl Read>,
        feed: &mut Feed<'_>,
    ) -> Result<(), ConvertError> {
        let (start, mut record, mut is_otlp) = (input.position(), Map::new(), false);
        input.members(|input, name| {
            match &*name {
                "resourceSpans" | "resource_spans" => {
                    is_otlp = true;
                    self.otlp.read(input, feed)?;
                }
                _ => drop(record.insert(name, input.value()?)),
            }
            Ok(())
        })?;
        if is_otlp || record.is_empty() {
            return Ok(());
        }
        self.triton.free_id_of(&record, feed)?;
        self.triton
            .add(record)
            .map_err(|problem| start.error(&problem))?;
        self.triton.make_room(feed)
    }
}
