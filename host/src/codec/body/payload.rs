//! From the bytes of each document or event to its outline.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::events::Events;
use super::{Declared, NonJson, Scanned};
use crate::Timestamp;
use crate::codec::json::{Allowance, Outliner, Progress, Scanner, text};
use crate::codec::sse::EventSink;
use crate::codec::{MALFORMED, Unread};

/// Room for a marker, with white space around it.
const MARKER_BYTES: usize = 64;

pub(super) struct Payloads {
    pub(super) declared: Arc<Declared>,
    scanner: Scanner,
    pub(super) outliner: Outliner,
    events: Events,
    captured: Vec<(usize, Vec<u8>)>,
    /// When the current chunk came.
    pub(super) now: Timestamp,
    pub(super) is_stream: bool,
    pub(super) unread: Option<Unread>,

    /// What the current event of a framing has been so far.
    form: Form,
    /// The start of an event or a body that may turn out to be text.
    text: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Blank,
    OpenObject,
    WholeObject,
    Broken(Unread),
    Text,
}

impl Payloads {
    pub(super) fn new(
        declared: Arc<Declared>,
        content_limit: Option<usize>,
        allowance: Allowance,
    ) -> Self {
        let mut outliner = Outliner::new(declared.pointers.clone(), content_limit, allowance);
        outliner.reset();
        Self {
            declared,
            scanner: Scanner::default(),
            outliner,
            events: Events::default(),
            captured: Vec::new(),
            now: Timestamp::now(),
            is_stream: false,
            unread: None,
            form: Form::Blank,
            text: Vec::new(),
        }
    }

    pub(super) fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    /// The next bytes of a document, for a framing that needs the scanner to find its end.
    pub(super) fn scan(&mut self, bytes: &[u8]) -> Progress {
        self.scanner.push(bytes, &mut self.outliner)
    }

    /// Forgets the current document.
    pub(super) fn discard(&mut self) {
        self.scanner.reset();
        self.outliner.reset();
    }

    /// Keeps the document that the scanner has just finished.
    pub(super) fn keep_document(&mut self, name: &[u8], is_error: bool) {
        match self.unwrap().err().or(self.outliner.overflow) {
            Some(why) => self.unread = self.unread.or(Some(why)),
            None => {
                for (number, json) in self.outliner.captured.drain(..) {
                    self.captured.retain(|(own, _)| *own != number);
                    self.captured.push((number, json));
                }
                self.events
                    .push(&mut self.outliner, name, is_error, self.now, self.is_stream);
            }
        }
        self.outliner.reset();
    }

    /// Adds a separately scanned message as the next event, charging its outline to this body's allowance.
    #[cfg(feature = "proxy")]
    pub(super) fn keep_scanned(&mut self, mut message: Scanned) {
        let Some(event) = message.events.pop() else {
            return;
        };
        let outliner = &mut self.outliner;
        outliner.allowance.give_back(outliner.outline.footprint());
        outliner.outline = Default::default();
        match outliner.allowance.take(event.outline.footprint(), false) {
            Ok(()) => outliner.outline = event.outline,
            Err(why) => outliner.overflow = Some(why),
        }
        outliner.captured = message.captured;
        outliner.is_truncated |= message.is_truncated;
        self.now = event.times.last;
        self.keep_document(b"", false);
    }

    /// Replaces the outline with that of the document which it wraps, if it wraps one.
    fn unwrap(&mut self) -> Result<(), Unread> {
        let Some(wrapped) = self
            .outliner
            .take_wrapped()
            .filter(|_| self.outliner.overflow.is_none())
        else {
            return Ok(());
        };
        let json = STANDARD
            .decode(&*text::unescape(&wrapped))
            .or(Err(MALFORMED))?;
        self.outliner.reset();
        let json = json.trim_ascii();
        let is_whole = json.starts_with(b"{") && self.scan(json) == Progress::Finished(json.len());
        self.scanner.reset();
        is_whole.then_some(()).ok_or(MALFORMED)
    }

    /// The next bytes of something that is not JSON, or may not be.
    pub(super) fn note_text(&mut self, piece: &[u8]) {
        let limit = self
            .outliner
            .content_limit()
            .unwrap_or(0)
            .saturating_add(MARKER_BYTES);
        let piece = &piece[..piece.len().min(limit.saturating_sub(self.text.len()))];
        let is_content = self.text.len() + piece.len() > MARKER_BYTES;
        match self
            .outliner
            .allowance
            .reserve(&mut self.text, piece.len(), is_content)
        {
            Ok(()) => self.text.extend_from_slice(piece),
            Err(_) => self.outliner.stop_content(),
        }
    }

    /// Keeps what [`note_text`](Self::note_text) was given, as a JSON string.
    pub(super) fn keep_text(&mut self, name: &[u8], is_error: bool) {
        let text = String::from_utf8_lossy(&self.text);
        let json = if self.outliner.content_limit().is_some() || self.is_marker() || text.is_empty()
        {
            serde_json::Value::from(text).to_string().into_bytes()
        } else {
            [b"\"", text::HIDDEN, b"\""].concat()
        };
        self.discard();
        let Outliner {
            allowance, outline, ..
        } = &mut self.outliner;
        self.outliner.overflow = allowance
            .reserve(&mut outline.json, json.len(), false)
            .err();
        self.outliner.outline.json.extend(json);
        self.keep_document(name, is_error);
    }

    pub(super) fn forget_text(&mut self) {
        self.text.clear();
    }

    fn is_marker(&self) -> bool {
        self.declared
            .markers
            .iter()
            .any(|marker| marker.as_bytes() == self.text)
    }

    /// A body that is not a stream is read whole or not at all.
    pub(super) fn finish(mut self, is_complete: bool) -> Scanned {
        let unread = self.unread.or(self.events.forgotten);
        let mut allowance = self.outliner.allowance;
        allowance.give_back(self.outliner.outline.footprint() + self.text.capacity());
        let mut events = self.events.finish(&mut allowance);
        if unread.is_some() && !self.is_stream {
            allowance.give_back(usize::MAX);
            events = Vec::new();
            self.captured.clear();
        }
        allowance.trim();
        Scanned {
            events,
            captured: self.captured,
            unread,
            is_stream: self.is_stream,
            is_complete,
            is_empty: false,
            is_truncated: self.outliner.is_truncated,
            allowance: Some(allowance),
        }
    }

    /// Forgets a whole body's events, because it is text after all.
    pub(super) fn forget_events(&mut self) {
        self.events = Events::default();
        self.captured.clear();
        self.unread = None;
    }
}

impl EventSink for Payloads {
    fn data(&mut self, mut piece: &[u8]) {
        if self.form == Form::Blank {
            piece = piece.trim_ascii_start();
            self.form = match piece.first() {
                None => return,
                Some(b'{') => Form::OpenObject,
                Some(_) => Form::Text,
            };
        }
        if self.form == Form::OpenObject {
            self.form = match self.scan(piece) {
                Progress::Unfinished => return,
                Progress::Failed(_, why) => Form::Broken(why),
                Progress::Finished(length) => {
                    piece = &piece[length..];
                    Form::WholeObject
                }
            };
        }
        match self.form {
            Form::WholeObject if !piece.trim_ascii_start().is_empty() => {
                self.form = Form::Broken(MALFORMED)
            }
            Form::Text => self.note_text(piece),
            _ => {}
        }
    }

    fn end(&mut self, name: &[u8], is_error: bool) {
        self.text.truncate(self.text.trim_ascii_end().len());
        let is_output = self.declared.non_json == NonJson::Text && name.is_empty();
        match std::mem::replace(&mut self.form, Form::Blank) {
            Form::WholeObject => self.keep_document(name, is_error),
            _ if is_error => self.keep_text(name, is_error),
            Form::Text if is_output || self.is_marker() => self.keep_text(name, is_error),
            form => {
                self.discard();
                // Ignore a named event that is not JSON, since gateways add their own.
                if form != Form::Blank && name.is_empty() {
                    self.unread.get_or_insert(if let Form::Broken(why) = form {
                        why
                    } else {
                        MALFORMED
                    });
                }
            }
        }
        self.text.clear();
    }
}
