//! Follows a document's tokens through the declared pointers, and writes its outline.

use std::sync::Arc;

use smallvec::SmallVec;

use super::hasher::ValueHasher;
use super::pointers::{NodeId, Shows};
use super::scanner::{Kind, Visitor};
use super::{Allowance, Fold, Measure, Outline, Pointers, text};
use crate::codec::Unread;

/// The most that is kept of a text that is no content.
const MAX_SCALAR_BYTES: usize = 4096;
/// Enough escaped bytes to decode to more than `MAX_SCALAR_BYTES`.
const MAX_CAPTURED_BYTES: usize = (MAX_SCALAR_BYTES + 4) * text::MAX_WRITTEN_PER_BYTE;
/// Below this depth, a value that is copied whole is cut off.
const MAX_COPIED_DEPTH: usize = 128;
/// A longer text is not measured as base64.
const MAX_BASE64_BYTES: usize = 1 << 20;
/// For the comma, the quotes and the stand-in that may follow any token that is written.
const SLACK_BYTES: usize = 16;

pub(crate) struct Outliner {
    pointers: Arc<Pointers>,
    pub(crate) allowance: Allowance,
    /// The most bytes of one text of content. `None` while content is not kept.
    content_limit: Option<usize>,
    /// Some content was left out for want of room.
    pub(crate) is_truncated: bool,
    /// Some document so far has said that the output has ended.
    pub(crate) has_seen_ending: bool,

    pub(crate) outline: Outline,
    /// Set if a value that is not content did not fit. The outline must then not be used.
    pub(crate) overflow: Option<Unread>,
    /// The scalars that the host wants, by their numbers, as JSON.
    pub(crate) captured: Vec<(usize, Vec<u8>)>,
    /// The base64 text of a wrapped document, whose outline will replace this document's.
    pub(crate) wrapped: Option<Vec<u8>>,

    containers: SmallVec<[Container; 6]>,
    /// How many of the open values are visited only to be hashed.
    hashed_only: usize,
    /// The member whose name came last.
    member: Target,
    string: OpenString,
    hashers: Vec<ValueHasher>,
}

/// What becomes of one value.
#[derive(Clone, Copy, Default)]
struct Target {
    node: Option<NodeId>,
    shows: Shows,
    is_written: bool,
}

struct Container {
    target: Target,
    kind: Kind,
    elements: usize,
}

#[derive(Default)]
struct OpenString {
    target: Target,
    /// Where its text begins in the outline.
    start: usize,
    /// The most bytes of its text to keep. `None` hides it.
    limit: Option<usize>,
    /// How many escaped bytes to buffer before checking the decoded length against `limit`.
    wanted_bytes: usize,
    is_content: bool,
    is_cut: bool,
    is_empty: bool,
    base64_digits: usize,
}

impl Outliner {
    pub(crate) fn new(
        pointers: Arc<Pointers>,
        content_limit: Option<usize>,
        allowance: Allowance,
    ) -> Self {
        Self {
            pointers,
            allowance,
            content_limit,
            is_truncated: false,
            has_seen_ending: false,
            outline: Outline::default(),
            overflow: None,
            captured: Vec::new(),
            wrapped: None,
            containers: SmallVec::new(),
            hashed_only: 0,
            member: Target::default(),
            string: OpenString::default(),
            hashers: Vec::new(),
        }
    }

    /// Makes ready for the next document.
    pub(crate) fn reset(&mut self) {
        self.outline.clear();
        self.outline.has_choices = !self.pointers.has_choice_switch;
        self.overflow = None;
        self.captured.clear();
        self.take_wrapped();
        self.containers.clear();
        self.hashed_only = 0;
        self.hashers.clear();
    }

    pub(crate) fn take_wrapped(&mut self) -> Option<Vec<u8>> {
        let wrapped = self.wrapped.take()?;
        self.allowance.give_back(wrapped.capacity());
        Some(wrapped)
    }

    pub(crate) fn content_limit(&self) -> Option<usize> {
        self.content_limit
    }

    /// Keeps no more content, so that what was kept has no gap in it.
    pub(crate) fn stop_content(&mut self) {
        self.is_truncated = true;
        self.content_limit = None;
    }

    /// Whether the outline has room for `bytes` more. If not, it notes the loss.
    #[inline]
    fn reserve(&mut self, bytes: usize, is_content: bool) -> bool {
        let json = &mut self.outline.json;
        match self
            .allowance
            .reserve(json, bytes + SLACK_BYTES, is_content)
        {
            Ok(()) => return true,
            Err(_) if is_content => self.stop_content(),
            Err(why) => self.overflow = Some(why),
        }
        false
    }

    /// Decides on a value inside the open container, and writes the comma before it.
    #[inline]
    fn place(&mut self, outer: Target, node: Option<NodeId>, name_bytes: usize) -> Target {
        let declared = node.map(|id| self.pointers.node(id));
        let shows = declared
            .map_or(Shows::default(), |node| node.shows)
            .inside(outer.shows);
        let is_public = declared.is_some_and(|node| node.is_shown) || shows.everything;
        let is_wanted = is_public || (outer.shows.all_content && self.content_limit.is_some());
        let is_written = outer.is_written && is_wanted && self.reserve(name_bytes, !is_public);
        if is_written {
            self.separate();
        }
        Target {
            node,
            shows,
            is_written,
        }
    }

    #[inline]
    fn separate(&mut self) {
        if !matches!(self.outline.json.last(), Some(b'{' | b'[')) {
            self.outline.json.push(b',');
        }
    }

    /// Decides what to do with the value that starts now, and starts hashing it if that was declared.
    #[inline]
    fn begin_value(&mut self) -> Target {
        if self.hashed_only > 0 {
            return Target::default();
        }
        let target = match self.containers.last_mut() {
            Some(Container {
                kind: Kind::Object, ..
            }) => self.member,
            Some(list) => {
                let (outer, position) = (list.target, list.elements);
                list.elements += 1;
                self.place_element(outer, position)
            }
            None => Target {
                node: Some(Pointers::ROOT),
                shows: self.pointers.node(Pointers::ROOT).shows,
                is_written: self.reserve(0, false),
            },
        };
        if let Some((field, without)) = target
            .node
            .and_then(|id| self.pointers.node(id).hash.as_ref())
        {
            self.hashers.push(ValueHasher::new(*field, without));
        }
        target
    }

    #[inline]
    fn place_element(&mut self, outer: Target, position: usize) -> Target {
        let list = outer.node.map(|id| self.pointers.node(id));
        let keeps_place = list.is_some_and(|list| position < list.placed);
        let target = self.place(outer, list.and_then(|list| list.element(position)), 0);
        if keeps_place && outer.is_written && !target.is_written && self.reserve(0, false) {
            self.separate();
            self.outline.json.extend_from_slice(b"null");
        }
        target
    }

    fn open_string(&mut self, target: Target) {
        let shows = target.shows;
        let is_public = shows.text || shows.everything;
        let content_limit = self
            .content_limit
            .filter(|_| shows.content_text || shows.all_content);
        if target.is_written {
            self.outline.json.push(b'"');
        }
        let limit = content_limit
            .max(is_public.then_some(MAX_SCALAR_BYTES))
            .filter(|_| target.is_written);
        self.string = OpenString {
            target,
            start: self.outline.json.len(),
            limit,
            wanted_bytes: limit.unwrap_or(0).saturating_add(text::MAX_CHARACTER_BYTES),
            is_content: !is_public,
            is_cut: false,
            is_empty: true,
            base64_digits: 0,
        };
        if let Some(node) = target.node.map(|id| self.pointers.node(id)) {
            if let Some(number) = node.capture {
                self.captured.retain(|(own, _)| *own != number);
                self.captured.push((number, b"\"".into()));
            }
            if node.unwraps {
                self.take_wrapped();
                self.wrapped = Some(Vec::new());
            }
        }
    }

    fn keep_piece(&mut self, mut piece: &[u8], limit: usize) {
        while !piece.is_empty() && !self.string.is_cut {
            let kept = &self.outline.json[self.string.start..];
            if kept.len() >= self.string.wanted_bytes {
                // Escapes take more bytes than they stand for, so this may not be enough yet.
                let (_, bytes) = text::head(kept, limit);
                self.string.is_cut = bytes > limit;
                self.string.wanted_bytes +=
                    limit.saturating_sub(bytes).max(limit / 8) + text::MAX_CHARACTER_BYTES;
                continue;
            }
            let (wanted, rest) =
                piece.split_at(piece.len().min(self.string.wanted_bytes - kept.len()));
            self.string.is_cut = !self.reserve(wanted.len(), self.string.is_content);
            if !self.string.is_cut {
                self.outline.json.extend_from_slice(wanted);
            }
            piece = rest;
        }
    }

    /// Applies a piece of a string to its node's other uses: end detection, base64 length, capture and
    /// unwrapping.
    fn use_piece(&mut self, id: NodeId, piece: &[u8]) {
        let node = self.pointers.node(id);
        self.has_seen_ending |= node.is_ending;
        if node.base64_length.is_some() && self.string.base64_digits <= MAX_BASE64_BYTES {
            self.string.base64_digits +=
                piece.len() - memchr::memchr2_iter(b'=', b'\\', piece).count();
        }
        if let Some((_, json)) = self.captured.last_mut().filter(|_| node.capture.is_some()) {
            let room = MAX_CAPTURED_BYTES - json.len();
            json.extend_from_slice(&piece[..piece.len().min(room)]);
        }
        if let Some(wrapped) = self.wrapped.as_mut().filter(|_| node.unwraps) {
            match self.allowance.reserve(wrapped, piece.len(), false) {
                Ok(()) => wrapped.extend_from_slice(piece),
                Err(why) => self.overflow = Some(why),
            }
        }
    }

    fn close_string(&mut self) {
        let OpenString {
            target,
            start,
            limit,
            ..
        } = self.string;
        let node = target.node.map(|id| self.pointers.node(id));
        let is_piece = node.is_some_and(|node| node.is_piece) && self.string.is_content;
        let base64_field = node.and_then(|node| node.base64_length);
        if let Some((_, json)) = self
            .captured
            .last_mut()
            .filter(|_| node.is_some_and(|node| node.capture.is_some()))
        {
            json.truncate(1 + text::head(&json[1..], MAX_SCALAR_BYTES).0);
            json.push(b'"');
        }
        if target.is_written {
            let json = &mut self.outline.json;
            if let Some(limit) =
                limit.filter(|&limit| self.string.is_cut || json.len() - start > limit)
            {
                json.truncate(start + text::head(&json[start..], limit).0);
            }
            if json.len() > start && is_piece {
                self.add_slot(Fold::Piece, start);
            } else if json.len() > start && target.shows.is_latest {
                self.add_slot(Fold::Latest, start);
            } else if json.len() == start && !self.string.is_empty {
                self.outline.json.extend_from_slice(text::HIDDEN);
            }
            self.outline.json.push(b'"');
        }
        if let Some(field) = base64_field.filter(|_| self.string.base64_digits <= MAX_BASE64_BYTES)
        {
            let value = self.string.base64_digits as u64 * 3 / 4;
            self.add_measure(Measure { field, value });
        }
    }

    fn write_atom(&mut self, target: Target, atom: &[u8]) {
        let is_number = !atom[0].is_ascii_alphabetic();
        let is_public = target.shows.number || target.shows.everything;
        let is_content = target.shows.all_content && self.content_limit.is_some();
        if is_number && !((is_public || is_content) && self.reserve(atom.len(), !is_public)) {
            return self.outline.json.push(b'0');
        }
        let start = self.outline.json.len();
        self.outline.json.extend_from_slice(atom);
        match target.node.map(|id| self.pointers.node(id)) {
            _ if !is_number => {}
            Some(node) if node.is_sum => self.add_slot(Fold::Sum, start),
            Some(node) if node.is_choice => self.add_slot(Fold::Choice, start),
            // A count that falls back to 0 must not hide the counts before it.
            _ if target.shows.is_latest && atom != b"0" => self.add_slot(Fold::Latest, start),
            _ => {}
        }
    }

    /// Marks the outline's bytes from `start` onwards as a foldable value.
    fn add_slot(&mut self, fold: Fold, start: usize) {
        // If there is no room, skip the slot. The event is then only less likely to be folded.
        if self
            .allowance
            .reserve(&mut self.outline.slots, 1, false)
            .is_ok()
        {
            self.outline
                .slots
                .push((fold, start..self.outline.json.len()));
        }
    }

    fn add_measure(&mut self, measure: Measure) {
        match self.allowance.reserve(&mut self.outline.measures, 1, false) {
            Ok(()) => self.outline.measures.push(measure),
            Err(why) => self.overflow = Some(why),
        }
    }

    fn end_hash(&mut self) {
        if let Some(measure) = self.hashers.last().and_then(ValueHasher::measure) {
            self.hashers.pop();
            self.add_measure(measure);
        }
    }
}

impl Visitor for Outliner {
    #[inline]
    fn name(&mut self, name: Option<&[u8]>) {
        let name = name.unwrap_or(text::HIDDEN);
        self.hashers.iter_mut().for_each(|hasher| hasher.name(name));
        let Some(outer) = self.containers.last().filter(|_| self.hashed_only == 0) else {
            return;
        };
        let outer = outer.target;
        if outer.shows.all_content {
            self.outline.text_bytes += name.len();
        }
        let node = outer
            .node
            .and_then(|id| self.pointers.node(id).member(name));
        self.member = self.place(outer, node, name.len());
        if self.member.is_written {
            self.outline.json.push(b'"');
            self.outline.json.extend_from_slice(name);
            self.outline.json.extend_from_slice(b"\":");
        }
    }

    #[inline]
    fn open(&mut self, kind: Kind) -> bool {
        let target = self.begin_value();
        self.hashers.iter_mut().for_each(|hasher| hasher.open(kind));
        let node = target.node.map(|id| self.pointers.node(id));
        self.outline.has_choices |= node.is_some_and(|node| node.enables_choice);
        if kind == Kind::String && (target.is_written || node.is_some() || target.shows.all_content)
        {
            self.open_string(target);
            return true;
        }
        let is_copied = target.is_written
            && (target.shows.everything
                || (target.shows.all_content && self.content_limit.is_some()));
        let is_too_deep = self.containers.len() == MAX_COPIED_DEPTH;
        let is_entered = ((is_copied || target.shows.all_content) && !is_too_deep)
            || node.is_some_and(|node| node.looks_inside);
        self.is_truncated |= is_copied && is_too_deep;
        if target.is_written {
            let brackets = if kind == Kind::Object { b"{}" } else { b"[]" };
            self.outline
                .json
                .extend_from_slice(&brackets[..if is_entered { 1 } else { 2 }]);
        }
        if is_entered {
            self.containers.push(Container {
                target,
                kind,
                elements: 0,
            });
        } else if !self.hashers.is_empty() {
            self.hashed_only += 1;
        }
        is_entered || !self.hashers.is_empty()
    }

    #[inline]
    fn piece(&mut self, piece: &[u8]) {
        self.hashers
            .iter_mut()
            .for_each(|hasher| hasher.write(piece));
        if self.hashed_only > 0 {
            return;
        }
        self.string.is_empty = false;
        let shows = self.string.target.shows;
        if shows.content_text || shows.all_content {
            self.outline.text_bytes += piece.len();
        }
        if let Some(limit) = self.string.limit {
            self.keep_piece(piece, limit);
        }
        if let Some(id) = self.string.target.node {
            self.use_piece(id, piece);
        }
    }

    #[inline]
    fn close(&mut self, kind: Kind) {
        if self.hashed_only > 0 {
            self.hashed_only -= 1;
        } else if kind == Kind::String {
            self.close_string();
        } else if let Some(Container {
            target, elements, ..
        }) = self.containers.pop()
        {
            if target.is_written && self.reserve(0, false) {
                self.outline
                    .json
                    .push(if kind == Kind::Object { b'}' } else { b']' });
            }
            let field = target.node.and_then(|id| self.pointers.node(id).length);
            if let Some(field) = field.filter(|_| kind == Kind::Array) {
                let value = elements as u64;
                self.add_measure(Measure { field, value });
            }
        }
        self.hashers.iter_mut().for_each(ValueHasher::close);
        self.end_hash();
    }

    #[inline]
    fn atom(&mut self, atom: &[u8]) {
        let target = self.begin_value();
        if target.is_written {
            self.write_atom(target, atom);
        }
        if let Some(node) = target
            .node
            .map(|id| self.pointers.node(id))
            .filter(|_| atom != b"null")
        {
            self.outline.has_choices |= node.enables_choice;
            if let Some(number) = node.capture {
                self.captured.retain(|(own, _)| *own != number);
                self.captured.push((number, atom.into()));
            }
        }
        for hasher in &mut self.hashers {
            hasher.write(atom);
            hasher.end_value();
        }
        self.end_hash();
    }
}
