//! From the bytes of files to traces.

use std::io::{BufReader, Read};
use std::sync::Arc;

use serde_json::{Map, Value};

use super::cursor::Position;
use super::error::{ConvertError, Faults, Feed};
use super::{json, otlp, protobuf, recovery, triton};
use crate::codec::otlp::other_formats::{self, START_BYTES};
use crate::model::Origin;

/// The most nested layers of compression and framing.
const MAX_LAYERS: u8 = 3;

type Result<T = ()> = std::result::Result<T, ConvertError>;

pub(crate) struct Reader {
    pub(super) triton: triton::Window,
    otlp: otlp::Window,
}

/// An object at the top of a file, as far as it has been read.
#[derive(Default)]
struct Object {
    members: Map<String, Value>,
    is_otlp: bool,
}

impl Reader {
    /// `origin` is for Triton's files, which do not say where they are from.
    pub(crate) fn new(origin: Arc<Origin>) -> Self {
        Self {
            triton: triton::Window::new(origin),
            otlp: otlp::Window::default(),
        }
    }

    pub(crate) fn read(&mut self, input: impl Read, feed: &mut Feed<'_>) -> Result {
        let result = self.unpack(&mut BufReader::new(input), MAX_LAYERS, feed);
        // A request of Triton's never continues in another file. An OTLP trace may.
        self.triton.drain(feed).and(result)
    }

    pub(crate) fn finish(&mut self, feed: &mut Feed<'_>) -> Result {
        self.otlp.drain(feed)
    }

    fn unpack(&mut self, input: &mut dyn Read, layers: u8, feed: &mut Feed<'_>) -> Result {
        let failed = |error: std::io::Error| Position::START.error(&error.to_string());
        let mut start = Vec::new();
        // On a read error, still parse the bytes before it. The error is reported afterwards.
        let peeked = input.take(START_BYTES as u64).read_to_end(&mut start);
        let mut whole = start.as_slice().chain(input);
        let result = match start[..] {
            [0x1f, 0x8b, ..] if layers > 0 => {
                let mut inner = BufReader::new(flate2::read::MultiGzDecoder::new(whole));
                self.unpack(&mut inner, layers - 1, feed)
            }
            #[cfg(feature = "http")]
            [0x28, 0xb5, 0x2f, 0xfd, ..] if layers > 0 => {
                let mut inner = BufReader::new(zstd::Decoder::new(whole).map_err(failed)?);
                self.unpack(&mut inner, layers - 1, feed)
            }
            [0, _, _, _, 0x0a | 0x28 | b'{', ..] if layers > 0 => {
                self.read_frames(&mut whole, layers - 1, feed)
            }
            _ if other_formats::is_protobuf(&start) => {
                protobuf::read(&mut whole, &mut self.otlp, feed)
            }
            _ => self.read_json(
                json::Reader::new(whole),
                other_formats::name_of(&start),
                feed,
            ),
        };
        peeked.map_err(failed).and(result)
    }

    /// The OpenTelemetry Collector's file exporter puts its length before each binary request.
    fn read_frames(&mut self, input: &mut dyn Read, layers: u8, feed: &mut Feed<'_>) -> Result {
        let mut faults = Faults::default();
        let incomplete =
            || Position::START.error("the input is damaged, or ends in the middle of a request");
        loop {
            let mut length = Vec::new();
            let length = match (
                input.take(4).read_to_end(&mut length),
                <[u8; 4]>::try_from(length),
            ) {
                (Ok(0), _) => break,
                (Ok(_), Ok(length)) => u32::from_be_bytes(length),
                _ => {
                    faults.note(incomplete())?;
                    break;
                }
            };
            let mut frame = input.take(length.into());
            if let Err(fault) = self.unpack(&mut frame, layers, feed) {
                faults.note(fault)?;
            }
            if std::io::copy(&mut frame, &mut std::io::sink()).is_err() || frame.limit() > 0 {
                faults.note(incomplete())?;
                break;
            }
        }
        faults.into_result()
    }

    /// `format` is the format detected from the input's first bytes.
    fn read_json(
        &mut self,
        mut input: json::Reader<impl Read>,
        format: Option<&str>,
        feed: &mut Feed<'_>,
    ) -> Result {
        // Reported in place of a syntax error, unless a valid record has been read.
        let mut other_format = format.filter(|&name| name != "OTLP/JSON").map(|name| {
            let problem = format!(
                "it is {name}; give a Triton trace file or OTLP traces, plain or with gzip or zstd"
            );
            Position::START.error(&problem)
        });
        loop {
            input.mark();
            // Triton leaves the bracket open until it exits, so brackets and commas are only skipped.
            let read = match input.peek() {
                Ok(None) => break,
                Ok(Some(b'{')) => self
                    .read_object(&mut input, feed)
                    .inspect(|()| other_format = None),
                Ok(Some(b'[' | b',')) => {
                    input.skip();
                    continue;
                }
                Ok(Some(b']')) => {
                    input.skip();
                    self.triton.drain(feed)
                }
                Ok(Some(_)) => {
                    if let Some(error) = other_format {
                        return Err(error);
                    }
                    let fault =
                        input.error("expected a record of a Triton trace file, or an OTLP request");
                    _ = recovery::skip_to_record(&mut input);
                    Err(fault)
                }
                Err(fault) => Err(fault),
            };
            read.or_else(|fault| input.faults.note(fault))?;
        }
        let result = input.faults.into_result();
        result.map_err(|fault| other_format.unwrap_or(fault))
    }

    /// After a fault, the input is at the next record.
    fn read_object(&mut self, input: &mut json::Reader<impl Read>, feed: &mut Feed<'_>) -> Result {
        let (start, mut object) = (input.position(), Object::default());
        let read =
            input.members(|input, key| self.read_member(input, key, &mut object, true, feed));
        let mut record = object.members;
        if let Err(fault @ ConvertError::Input { .. }) = read {
            let parent = recovery::skip_to_record(input).unwrap_or_default();
            if !object.is_otlp {
                // Keep the fields of a header that is broken at its request id, so that the request keeps
                // its place in the tree.
                record
                    .retain(|key, _| ["id", "model_name", "model_version"].contains(&key.as_str()));
                record.extend(parent.map(|id| ("parent_id".into(), id.into())));
                self.triton.free_id_of(&record, feed)?;
                self.triton.add_broken(record);
            }
            return self.triton.make_room(feed).and(Err(fault));
        }
        if object.is_otlp || record.is_empty() || read.is_err() {
            return read;
        }
        self.triton.free_id_of(&record, feed)?;
        let id = Map::from_iter(record.get("id").map(|id| ("id".into(), id.clone())));
        let added = self
            .triton
            .add(record)
            .map_err(|problem| start.error(&problem));
        if added.is_err() && !id.is_empty() {
            self.triton.add_broken(id);
        }
        self.triton.make_room(feed).and(added)
    }

    fn read_member(
        &mut self,
        input: &mut json::Reader<impl Read>,
        key: String,
        object: &mut Object,
        is_top: bool,
        feed: &mut Feed<'_>,
    ) -> Result {
        match &*key {
            name if otlp::REQUEST_KEYS.contains(&name) => {
                object.is_otlp = true;
                self.otlp.read(input, feed)
            }
            // The query APIs of Tempo and Jaeger wrap a request in these.
            "trace" | "result" if is_top && input.peek()? == Some(b'{') => {
                object.members.insert(key, Value::Null);
                input.members(|input, key| self.read_member(input, key, object, false, feed))
            }
            _ => input
                .value()
                .map(|value| drop(object.members.insert(key, value))),
        }
    }
}
