//! A prompt, represented by the hashes of its parts in the order that engines read them.

use serde::{Deserialize, Serialize};
use spanloom_plugin::{Key, TableView, Value, ValueRef, key};

/// Parts beyond this many are not compared. This keeps a turn within the store's limit on a value's size.
const MAX_HASHES: usize = 4096;

pub(crate) type Hash = [u8; 4];

#[derive(Deserialize, Serialize)]
pub(crate) struct Prompt {
    model: String,
    tools: Vec<Hash>,
    system: Vec<Hash>,
    /// The leading messages that have a system or developer role.
    instructions: Vec<Hash>,
    /// All other messages.
    pub(crate) messages: Vec<Hash>,
    /// The request holds only the new messages, and the server stores the earlier ones.
    is_continuation: bool,
}

/// Why a prompt cannot reuse all of the previous prompt.
pub(crate) struct Change {
    pub(crate) reason: &'static str,
    /// A JSON pointer into the request.
    pub(crate) pointer: String,
}

fn hashes(facts: TableView<'_>, key: Key<'_>) -> Vec<Hash> {
    match facts.get(key) {
        Some(ValueRef::Compound(Value::Bytes(bytes))) => bytes
            .as_chunks()
            .0
            .iter()
            .copied()
            .take(MAX_HASHES)
            .collect(),
        _ => Vec::new(),
    }
}

impl Prompt {
    /// Returns `None` if the span is not a turn.
    pub(crate) fn of(facts: TableView<'_>) -> Option<Self> {
        (facts.get(key!("turn.messages.pointer"))).or(facts.get(key!("turn.conversation_id")))?;
        let mut instructions = hashes(facts, key!("turn.messages.hashes"));
        let count = facts.int(key!("turn.instructions")).unwrap_or(0) as usize;
        let model = facts.text(key!("llm.request.model")).unwrap_or_default();
        Some(Self {
            model: model[..model.floor_char_boundary(256)].into(),
            tools: hashes(facts, key!("turn.tools.hashes")),
            system: hashes(facts, key!("turn.system.hashes")),
            messages: instructions.split_off(count.min(instructions.len())),
            instructions,
            is_continuation: facts.get(key!("turn.previous_response_id")).is_some(),
        })
    }

    /// The first difference from `previous`, or `None` if this prompt only appends to it. `facts` are those
    /// of this prompt's span.
    pub(crate) fn change_from(&self, previous: &Self, facts: TableView<'_>) -> Option<Change> {
        let change = |reason, pointer: Key<'_>, position: usize| {
            let pointer = facts
                .text(pointer)
                .unwrap_or_default()
                .replace('*', &position.to_string());
            Some(Change { reason, pointer })
        };
        let differs_at = |new: &[Hash], old: &[Hash]| {
            (new != old).then(|| {
                new.iter()
                    .zip(old)
                    .take_while(|(new, old)| new == old)
                    .count()
            })
        };
        let messages = key!("turn.messages.pointer");
        if self.model != previous.model {
            Some(Change {
                reason: "model_changed",
                pointer: "/model".into(),
            })
        } else if self.tools != previous.tools {
            change("tools_changed", key!("turn.tools.pointer"), 0)
        } else if let Some(position) = differs_at(&self.system, &previous.system) {
            change("system_changed", key!("turn.system.pointer"), position)
        } else if self.is_continuation || previous.is_continuation {
            None
        } else if let Some(position) = differs_at(&self.instructions, &previous.instructions) {
            change("system_changed", messages, position)
        } else {
            let position = differs_at(&self.messages, &previous.messages)?;
            change(
                "messages_changed",
                messages,
                self.instructions.len() + position,
            )
            .filter(|_| position < previous.messages.len())
        }
    }
}
