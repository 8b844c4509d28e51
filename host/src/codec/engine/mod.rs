//! What an engine's process sends to its host under `spanloom run`.
//!
//! Each message is its length, in four bytes, and then postcard. Both ends are of one version, so
//! the format may change freely. Unlike OTLP it has facts, tensors, and which values are content.

mod trace;

use std::io::{self, Read};

use serde::{Deserialize, Serialize};

pub(crate) use self::trace::{Origins, TraceRecord};
use crate::record::HeldSpan;

#[derive(Deserialize, Serialize)]
pub(crate) enum Message<'a> {
    /// Some spans of a trace.
    Part(#[serde(borrow)] Box<TraceRecord<'a>>),
    Status {
        held: Vec<HeldSpan>,
        /// Since the last status.
        counts: Counts,
    },
}

/// What became of the requests that were not sent.
#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize)]
pub(crate) struct Counts {
    pub(crate) not_sampled: u64,
    /// Requests lost in this process: traced requests first, then measured-only requests.
    pub(crate) lost: [u64; 2],
}

impl Message<'_> {
    /// Replaces the contents of `frame`.
    pub(crate) fn write(&self, frame: &mut Vec<u8>) -> io::Result<()> {
        frame.clear();
        frame.extend([0; 4]);
        postcard::to_io(self, &mut *frame).map_err(io::Error::other)?;
        let length = u32::try_from(frame.len() - 4).map_err(io::Error::other)?;
        frame[..4].copy_from_slice(&length.to_le_bytes());
        Ok(())
    }

    pub(crate) fn read<'a>(
        from: &mut impl Read,
        frame: &'a mut Vec<u8>,
    ) -> io::Result<Message<'a>> {
        let mut length = [0; 4];
        from.read_exact(&mut length)?;
        let length = u32::from_le_bytes(length).into();
        frame.clear();
        if from.take(length).read_to_end(frame)? as u64 != length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        postcard::from_bytes(frame).map_err(io::Error::other)
    }
}
