//! Chooses a body's decompression and framing, and runs its bytes through them.

use std::sync::Arc;

use http::header::CONTENT_TYPE;
use http::{HeaderMap, StatusCode};

use super::batch::Batch;
use super::objects::Objects;
use super::payload::Payloads;
use super::{Declared, NonJson, Scanned};
use crate::Timestamp;
use crate::codec::form::Form;
use crate::codec::inflate::{Encoding, FREE_INFLATED_BYTES, Inflater, MAX_RATIO};
use crate::codec::json::Allowance;
use crate::codec::{INCOMPLETE, MALFORMED, TOO_LARGE, Unread, aws_event_stream, sse};
use crate::support::budget::Budget;

const STREAM_TYPES: [&str; 4] = [
    "text/event-stream",
    "application/x-ndjson",
    "application/jsonl",
    "application/vnd.amazon.eventstream",
];
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// How an event stream begins. Gateways send one under any content type, and with any status.
const SSE_STARTS: [&[u8]; 3] = [b"data:", b"event:", b":"];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    /// One JSON object, or a form.
    Request,
    Response {
        status: StatusCode,
        /// The route's responses are streams whatever their content type.
        is_streamed: bool,
    },
}

pub(crate) struct Options<'a> {
    pub(crate) role: Role,
    /// The most bytes of one text of content, if content is kept.
    pub(crate) content_limit: Option<usize>,
    /// The most memory that the outlines may hold.
    pub(crate) max_bytes: usize,
    pub(crate) budget: &'a Arc<Budget>,
}

pub(crate) struct BodyScanner {
    batch: Batch,
    inflater: Option<Box<Inflater>>,
    /// How many more decompressed bytes are allowed.
    inflatable: usize,
    is_empty: bool,
    frames: Frames,
}

/// All that comes after decompression.
struct Frames {
    framing: Framing,
    is_response: bool,
    /// The body may be plain text that only looks like JSON at first, as a transcript may.
    may_be_text: bool,
    payloads: Payloads,
}

enum Framing {
    /// The framing is not known until the first non-blank bytes arrive.
    Undecided(Vec<u8>),
    Objects(Objects),
    Sse(sse::Splitter),
    Aws(Box<aws_event_stream::Splitter>),
    Form(Box<Form>),
    Text,
    /// Nothing more is looked at.
    Stopped,
}

impl BodyScanner {
    pub(crate) fn new(declared: &Arc<Declared>, headers: &HeaderMap, options: Options<'_>) -> Self {
        let content_type = headers
            .get(CONTENT_TYPE)
            .map_or(&[][..], |value| value.as_bytes());
        let is = |name: &str| {
            (content_type.get(..name.len()))
                .is_some_and(|start| start.eq_ignore_ascii_case(name.as_bytes()))
        };
        let allowance = Allowance::new(options.budget, options.max_bytes);
        let mut payloads = Payloads::new(declared.clone(), options.content_limit, allowance);
        let mut may_be_text = false;
        let framing = match options.role {
            Role::Request => Form::new(headers).map(|form| Framing::Form(form.into())),
            Role::Response {
                status,
                is_streamed,
            } if status.is_success() => {
                payloads.is_stream = is_streamed || STREAM_TYPES.into_iter().any(is);
                may_be_text = declared.non_json == NonJson::Text && !payloads.is_stream;
                let is_binary = declared.non_json == NonJson::Binary
                    && !payloads.is_stream
                    && !is("application/json");
                is_binary.then_some(Framing::Stopped)
            }
            Role::Response { .. } => None,
        };
        let mut scanner = Self {
            batch: Batch::default(),
            inflater: None,
            inflatable: FREE_INFLATED_BYTES,
            is_empty: true,
            frames: Frames {
                framing: framing.unwrap_or(Framing::Undecided(Vec::new())),
                is_response: options.role != Role::Request,
                may_be_text,
                payloads,
            },
        };
        if scanner.wants_more() {
            match Encoding::of(headers)
                .and_then(|encoding| Inflater::new(encoding, options.max_bytes))
            {
                Ok(inflater) => scanner.inflater = inflater.map(Box::new),
                Err(why) => scanner.frames.stop(why),
            }
        }
        scanner
    }

    /// Whether the scanner still reads the body.
    pub(crate) fn wants_more(&self) -> bool {
        !matches!(self.frames.framing, Framing::Stopped)
    }

    /// Whether a stream has said that its output has ended.
    pub(crate) fn has_seen_ending(&mut self) -> bool {
        self.scan_batch();
        let payloads = &self.frames.payloads;
        payloads.is_stream && payloads.outliner.has_seen_ending
    }

    pub(crate) fn is_form(&self) -> bool {
        matches!(self.frames.framing, Framing::Form(_))
    }

    /// `observe` sees the bytes of a request as they are after decompression.
    pub(crate) fn push(&mut self, chunk: &[u8], observe: impl FnMut(&[u8])) {
        self.is_empty &= chunk.is_empty();
        if !self.wants_more() {
            return;
        }
        let now = Timestamp::now();
        if !(self.frames.payloads.is_stream && self.batch.try_push(chunk, now)) {
            self.scan_batch();
            self.scan(chunk, now, observe);
        }
    }

    fn scan_batch(&mut self) {
        let mut batch = std::mem::take(&mut self.batch);
        for (chunk, time) in batch.chunks() {
            self.scan(chunk, time, |_| ());
        }
        batch.clear();
        self.batch = batch;
    }

    fn scan(&mut self, chunk: &[u8], time: Timestamp, mut observe: impl FnMut(&[u8])) {
        if !self.wants_more() {
            return;
        }
        self.frames.payloads.now = time;
        let mut scan = |bytes: &[u8]| {
            observe(bytes);
            self.frames.push(bytes)
        };
        let outcome = match &mut self.inflater {
            None => scan(chunk),
            Some(inflater) => {
                self.inflatable = self.inflatable.saturating_add(chunk.len() * MAX_RATIO);
                inflater.push(chunk, &mut |bytes| {
                    self.inflatable = self.inflatable.checked_sub(bytes.len()).ok_or(TOO_LARGE)?;
                    scan(bytes)
                })
            }
        };
        if let Err(why) = outcome {
            self.frames.stop(why);
            self.inflater = None;
        }
    }

    /// Adds an event that was scanned apart, with the same declarations, to a stream.
    #[cfg(feature = "proxy")]
    pub(crate) fn push_scanned(&mut self, message: Scanned) {
        self.is_empty = false;
        if self.wants_more() {
            self.frames.payloads.keep_scanned(message);
        }
    }

    /// Charges the outlines to another budget, and stops scanning if that budget is full.
    pub(crate) fn move_to(&mut self, budget: &Arc<Budget>) {
        if !self.frames.payloads.outliner.allowance.move_to(budget) {
            self.frames.stop(crate::codec::OVER_BUDGET);
        }
    }

    /// `is_complete` says whether the body's last byte came.
    pub(crate) fn finish(mut self, is_complete: bool) -> Scanned {
        self.scan_batch();
        if let Err(why) = self.frames.finish(is_complete) {
            self.frames.stop(why);
        }
        Scanned {
            is_empty: self.is_empty,
            ..self.frames.payloads.finish(is_complete)
        }
    }
}

impl Frames {
    fn stop(&mut self, why: Unread) {
        self.framing = Framing::Stopped;
        self.payloads.unread.get_or_insert(why);
    }

    fn push(&mut self, bytes: &[u8]) -> Result<(), Unread> {
        if self.may_be_text {
            self.payloads.note_text(bytes);
        }
        self.split(bytes)
    }

    fn split(&mut self, bytes: &[u8]) -> Result<(), Unread> {
        let payloads = &mut self.payloads;
        match &mut self.framing {
            Framing::Undecided(held) => {
                let held = std::mem::take(held);
                let joined = (!held.is_empty()).then(|| [&held, bytes].concat());
                return self.decide(joined.as_deref().unwrap_or(bytes));
            }
            Framing::Objects(objects) => match objects.push(bytes, payloads, self.is_response) {
                Err(_) if self.may_be_text => self.framing = Framing::Text,
                outcome => outcome?,
            },
            Framing::Sse(splitter) => splitter.push(bytes, payloads),
            Framing::Aws(splitter) => splitter.push(bytes, payloads)?,
            Framing::Form(form) => form.push(bytes),
            Framing::Text | Framing::Stopped => {}
        }
        Ok(())
    }

    fn decide(&mut self, start: &[u8]) -> Result<(), Unread> {
        let mut start = start.trim_ascii_start();
        while let Some(rest) = start.strip_prefix(BYTE_ORDER_MARK) {
            start = rest.trim_ascii_start();
        }
        let is_too_short = |known: &&[u8]| known.len() > start.len() && known.starts_with(start);
        self.framing = if SSE_STARTS
            .iter()
            .chain([&BYTE_ORDER_MARK])
            .any(is_too_short)
        {
            self.framing = Framing::Undecided(start.into());
            return Ok(());
        } else if matches!(start, [b'{' | b'[', ..]) {
            Framing::Objects(Objects::new())
        } else if self.payloads.is_stream && start[0] == 0 {
            // The high byte of a message's length, which no text begins with.
            Framing::Aws(Box::default())
        } else if self.payloads.is_stream
            || (self.is_response && SSE_STARTS.iter().any(|own| start.starts_with(own)))
        {
            self.payloads.is_stream = true;
            self.payloads.forget_text();
            self.may_be_text = false;
            Framing::Sse(sse::Splitter::default())
        } else if self.may_be_text {
            Framing::Text
        } else {
            return Err(MALFORMED);
        };
        self.split(start)
    }

    fn finish(&mut self, is_complete: bool) -> Result<(), Unread> {
        let payloads = &mut self.payloads;
        match std::mem::replace(&mut self.framing, Framing::Stopped) {
            Framing::Sse(mut splitter) => {
                // Half an event at the end shows that the stream broke off, and not that it is malformed.
                let unread = payloads.unread;
                splitter.finish(payloads);
                payloads.unread = unread;
            }
            Framing::Stopped => {}
            _ if payloads.is_stream => {}
            _ if !is_complete => return Err(INCOMPLETE),
            Framing::Objects(objects)
                if objects.is_whole() && (payloads.has_events() || payloads.unread.is_some()) => {}
            Framing::Form(form) => {
                let json = form.into_json(|name| payloads.declared.pointers.expects_atom(name));
                Objects::new().push(&json, payloads, false)?;
            }
            _ if self.may_be_text => {
                payloads.forget_events();
                payloads.keep_text(b"", false);
            }
            _ => return Err(MALFORMED),
        }
        Ok(())
    }
}
