//! One choice of a response, put together from its pieces.

use crate::llm::Message;
use crate::record::llm::ToolCall;
use crate::support::nesting::Nesting;
use crate::support::text;

/// Of choices, and of one choice's tool calls.
pub(super) const MAX_PARTS: usize = 128;

#[derive(Default)]
pub(super) struct Choice {
    pub(super) finish_reason: Option<String>,
    pub(super) text: String,
    pub(super) reasoning: String,
    calls: Vec<Call>,
}

#[derive(Default)]
struct Call {
    /// The one that the server gave it.
    index: Option<u64>,
    call: ToolCall,
    /// At the end of its arguments so far.
    nesting: Nesting,
}

/// A tool call, or a piece of one.
pub(super) struct CallPiece {
    pub(super) index: Option<u64>,
    /// It is known to be the first of its call.
    pub(super) begins: bool,
    pub(super) call: ToolCall,
}

/// How many more bytes of content may be kept.
pub(super) struct Room {
    pub(super) bytes: usize,
    pub(super) has_truncated: bool,
}

impl Room {
    pub(super) fn append(&mut self, whole: &mut String, piece: &str) {
        self.has_truncated |= piece.len() > self.bytes;
        whole.push_str(text::head(piece, self.bytes));
        self.bytes = self.bytes.saturating_sub(piece.len());
    }
}

impl Choice {
    pub(super) fn add_call(&mut self, piece: &CallPiece, room: &mut Room) {
        let at = self.continued_by(piece).unwrap_or(self.calls.len());
        if at == self.calls.len() && at < MAX_PARTS {
            self.calls.push(Call {
                index: piece.index,
                ..Call::default()
            });
        }
        let Some(Call { call, nesting, .. }) = self.calls.get_mut(at) else {
            room.has_truncated = true;
            return;
        };
        // Some servers repeat these two in every piece, or make up an id for each.
        if call.id.is_empty() {
            room.append(&mut call.id, &piece.call.id);
        }
        if call.name != piece.call.name {
            room.append(&mut call.name, &piece.call.name);
        }
        room.append(&mut call.arguments, &piece.call.arguments);
        piece
            .call
            .arguments
            .bytes()
            .for_each(|byte| nesting.pass(byte));
    }

    /// Some servers give every call the index 0, and some none. So a piece with a name begins a
    /// call of its own if it has another id and the call before it is not in the middle of its
    /// arguments, or if it has no other id and that call is complete.
    fn continued_by(&self, piece: &CallPiece) -> Option<usize> {
        let new = &piece.call;
        let last = |needs_id: bool| {
            self.calls.iter().rposition(|old| {
                (piece.index.is_none() || old.index == piece.index)
                    && (!needs_id || old.call.id == new.id)
            })
        };
        let at = last(!new.id.is_empty())
            .or(last(false))
            .filter(|_| !piece.begins)?;
        let Call {
            call: old, nesting, ..
        } = &self.calls[at];
        let has_other_id = !new.id.is_empty() && !old.id.is_empty() && new.id != old.id;
        let begins = match has_other_id {
            true => new.name != old.name || nesting.depth == 0,
            false => {
                (new.name != old.name || !new.arguments.is_empty())
                    && nesting.depth == 0
                    && old.arguments.ends_with('}')
            }
        };
        (new.name.is_empty() || old.name.is_empty() || !begins).then_some(at)
    }

    pub(super) fn content_bytes(&self) -> usize {
        let calls = (self.calls.iter())
            .map(|Call { call, .. }| call.id.len() + call.name.len() + call.arguments.len());
        self.text.len() + self.reasoning.len() + calls.sum::<usize>()
    }

    pub(super) fn into_message(self) -> Message {
        let mut message = Message::new("assistant");
        message.0.text = self.text;
        message.0.reasoning = self.reasoning;
        message.0.tool_calls = self.calls.into_iter().map(|own| own.call).collect();
        message
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn calls_stay_apart_however_a_server_numbers_their_pieces(
            names in prop::collection::vec("[ab]", 1..5),
            size in 1..20usize,
            numbering in 0..3u8,
            [has_ids, repeats]: [bool; 2],
        ) {
            let call = |(name, number): (&String, u64)| ToolCall {
                id: if has_ids { format!("k{number}") } else { String::new() },
                name: name.clone(),
                arguments: format!(r#"{{"a":{{"b":{number}}}}}"#),
            };
            let calls: Vec<_> = names.iter().zip(0..).map(call).collect();
            let mut choice = Choice::default();
            let mut room = Room { bytes: 999, has_truncated: false };
            for (call, number) in calls.iter().zip(0..) {
                for (at, piece) in call.arguments.as_bytes().chunks(size).enumerate() {
                    let head = if at == 0 || repeats { call.clone() } else { ToolCall::default() };
                    let call = ToolCall { arguments: String::from_utf8(piece.into()).unwrap(), ..head };
                    let index = [Some(number), Some(0), None][usize::from(numbering)];
                    choice.add_call(&CallPiece { index, begins: false, call }, &mut room);
                }
            }
            prop_assert_eq!(choice.into_message().0.tool_calls, calls);
        }
    }
}
