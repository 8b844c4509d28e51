//! The declared JSON pointers of one kind of body, as a tree that is followed token by token.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::text;

/// Pointers that mix `*` with positions multiply, since each position also gets what `*` has.
const MAX_NODES: usize = 1 << 14;
/// Later elements of a list match no pointer.
const MAX_ELEMENTS: usize = 16_384;

/// A JSON pointer, split into its segments. `None` is every element of a list.
#[derive(Clone, PartialEq)]
pub(crate) struct Pointer(pub(crate) Vec<Option<String>>);

/// What is done with the value at a pointer. `wit/exchanges.wit` describes each case but the last.
/// A measure has a number, by which the outline names it.
#[derive(Clone, PartialEq)]
pub(crate) enum Use {
    Shape,
    Number,
    Scalar,
    Json,
    Text,
    Content,
    Omit,
    Latest,
    Piece,
    Sum,
    Choice,
    EnablesChoice,
    Length(u32),
    Base64Length(u32),
    Hash(u32, Arc<[String]>),
    Unwrap,
    Ending,
    /// Keeps a scalar for the host under this number, apart from the outline.
    Capture(usize),
}

pub(crate) struct Pointers {
    nodes: Vec<Node>,
    /// Choices count only in the events that have a field which enables them.
    pub(super) has_choice_switch: bool,
}

pub(super) type NodeId = u16;

#[derive(Default)]
pub(super) struct Node {
    members: Vec<(Box<[u8]>, NodeId)>,
    positions: Vec<(usize, NodeId)>,
    other_elements: Option<NodeId>,
    /// The elements before this position keep their places in the outline.
    pub(super) placed: usize,

    /// Whether this value, or one inside it, appears in the outline.
    pub(super) is_shown: bool,
    /// Its members or elements matter, whether or not content is kept.
    pub(super) looks_inside: bool,
    pub(super) shows: Shows,
    pub(super) is_piece: bool,
    pub(super) is_sum: bool,
    pub(super) is_choice: bool,
    pub(super) enables_choice: bool,
    pub(super) unwraps: bool,
    pub(super) is_ending: bool,
    pub(super) length: Option<u32>,
    pub(super) base64_length: Option<u32>,
    pub(super) hash: Option<(u32, Arc<[String]>)>,
    pub(super) capture: Option<usize>,
}

/// What the outline has of a value, beyond its shape.
#[derive(Clone, Copy, Default)]
pub(super) struct Shows {
    pub(super) number: bool,
    pub(super) text: bool,
    pub(super) content_text: bool,
    /// It is left out of the content around it.
    is_omitted: bool,
    /// This flag and the next two also apply to nested values.
    pub(super) everything: bool,
    pub(super) all_content: bool,
    pub(super) is_latest: bool,
}

type Field<'a> = (&'a [Option<String>], &'a Use);

impl Pointer {
    /// As RFC 6901 has it.
    pub(crate) fn literal(pointer: &str) -> Self {
        let unescape = |name: &str| Some(name.replace("~1", "/").replace("~0", "~"));
        Self(pointer.split('/').skip(1).map(unescape).collect())
    }

    /// With `*` for every element.
    pub(crate) fn pattern(pointer: &str) -> Self {
        let segments = Self::literal(pointer).0.into_iter();
        Self(
            segments
                .map(|name| name.filter(|name| name != "*"))
                .collect(),
        )
    }

    /// Whether `other` can match a value that this pointer matches, or a value nested in one.
    pub(crate) fn contains(&self, other: &Self) -> bool {
        let agree = |pair: (&Option<String>, &Option<String>)| match pair {
            (Some(ours), Some(theirs)) => ours == theirs,
            (Some(name), None) | (None, Some(name)) => position(name).is_some(),
            (None, None) => true,
        };
        self.0.len() <= other.0.len() && self.0.iter().zip(&other.0).all(agree)
    }

    /// Whether it may name an element of a list.
    pub(crate) fn ends_in_element(&self) -> bool {
        (self.0.last())
            .is_some_and(|last| last.as_deref().is_none_or(|name| position(name).is_some()))
    }
}

fn position(segment: &str) -> Option<usize> {
    segment
        .parse()
        .ok()
        .filter(|&position| position < MAX_ELEMENTS)
}

impl Pointers {
    pub(super) const ROOT: NodeId = 0;

    pub(crate) fn new(fields: &[(Pointer, Use)]) -> Result<Self, String> {
        let mut pointers = Self {
            nodes: Vec::new(),
            has_choice_switch: false,
        };
        pointers.add(
            fields
                .iter()
                .map(|(pointer, purpose)| (&pointer.0[..], purpose))
                .collect(),
        )?;
        pointers.nodes[0].is_shown = true;
        Ok(pointers)
    }

    /// Adds the node of a value. The pointers of `fields` are relative to it.
    fn add(&mut self, fields: Vec<Field<'_>>) -> Result<NodeId, String> {
        let id = self.nodes.len();
        if id == MAX_NODES {
            return Err(format!("its pointers name more than {MAX_NODES} values"));
        }
        self.nodes.push(Node::default());
        let mut node = Node::default();
        for (pointer, purpose) in &fields {
            node.is_shown |= !matches!(purpose, Use::Capture(_) | Use::Omit);
            node.looks_inside |= if pointer.is_empty() {
                matches!(purpose, Use::Length(_))
            } else {
                **purpose != Use::Omit
            };
            if pointer.is_empty() {
                self.apply(purpose, &mut node);
            }
        }

        let below = |segment: Option<&str>| {
            let split = fields
                .iter()
                .filter_map(|&(pointer, purpose)| Some((pointer.split_first()?, purpose)));
            let matching = split.filter(|((first, _), _)| first.as_deref() == segment);
            Vec::from_iter(matching.map(|((_, rest), purpose)| (rest, purpose)))
        };
        let names = fields
            .iter()
            .filter_map(|(pointer, _)| pointer.first()?.as_deref());
        for name in BTreeSet::from_iter(names) {
            node.members
                .push((name.as_bytes().into(), self.add(below(Some(name)))?));
            if let Some(position) = position(name) {
                let element = self.add([below(Some(name)), below(None)].concat())?;
                node.positions.push((position, element));
                if self.node(element).is_shown {
                    node.placed = node.placed.max(position);
                }
            }
        }
        let every = below(None);
        if !every.is_empty() {
            node.other_elements = Some(self.add(every)?);
        }
        self.nodes[id] = node;
        Ok(id as NodeId)
    }

    fn apply(&mut self, purpose: &Use, node: &mut Node) {
        let shows = &mut node.shows;
        shows.number |= matches!(
            purpose,
            Use::Number | Use::Scalar | Use::Latest | Use::Sum | Use::Choice
        );
        shows.content_text |= matches!(purpose, Use::Text | Use::Piece);
        match purpose {
            Use::Shape | Use::Number | Use::Text => {}
            Use::Scalar => shows.text = true,
            Use::Json => shows.everything = true,
            Use::Content => shows.all_content = true,
            Use::Omit => shows.is_omitted = true,
            Use::Latest => shows.is_latest = true,
            Use::Piece => node.is_piece = true,
            Use::Sum => node.is_sum = true,
            Use::Choice => node.is_choice = true,
            Use::EnablesChoice => {
                node.enables_choice = true;
                self.has_choice_switch = true;
            }
            Use::Length(number) => node.length = Some(*number),
            Use::Base64Length(number) => node.base64_length = Some(*number),
            Use::Hash(number, without) => node.hash = Some((*number, without.clone())),
            Use::Unwrap => node.unwraps = true,
            Use::Ending => node.is_ending = true,
            Use::Capture(number) => node.capture = Some(*number),
        }
    }

    #[inline]
    pub(super) fn node(&self, id: NodeId) -> &Node {
        &self.nodes[usize::from(id)]
    }

    /// Whether a member at the top is declared, and not as a text. A form has only texts, so such a
    /// field is then read as a number or a boolean.
    pub(crate) fn expects_atom(&self, name: &str) -> bool {
        let member = self.node(Self::ROOT).member(name.as_bytes());
        member.map(|id| self.node(id)).is_some_and(
            |Node {
                 is_shown, shows, ..
             }| {
                *is_shown
                    && !(shows.text || shows.content_text || shows.everything || shows.all_content)
            },
        )
    }
}

impl Node {
    /// `name` may have escapes.
    #[inline]
    pub(super) fn member(&self, name: &[u8]) -> Option<NodeId> {
        let find = |name: &[u8]| {
            let is_it =
                |own: &[u8]| own.len() == name.len() && own.first() == name.first() && own == name;
            self.members
                .iter()
                .find(|(own, _)| is_it(own))
                .map(|&(_, id)| id)
        };
        if name.contains(&b'\\') {
            return find(text::unescape(name).as_bytes());
        }
        find(name)
    }

    #[inline]
    pub(super) fn element(&self, position: usize) -> Option<NodeId> {
        let own = self.positions.iter().find(|&&(own, _)| own == position);
        own.map(|&(_, id)| id)
            .or(self.other_elements.filter(|_| position < MAX_ELEMENTS))
    }
}

impl Shows {
    /// The effective flags of a value nested in a value with the flags `outer`.
    #[inline]
    pub(super) fn inside(self, outer: Self) -> Self {
        Self {
            everything: self.everything || outer.everything,
            all_content: self.all_content || (outer.all_content && !self.is_omitted),
            is_latest: self.is_latest || (outer.is_latest && outer.everything),
            ..self
        }
    }
}
