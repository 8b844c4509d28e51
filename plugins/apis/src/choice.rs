//! One choice of a response, assembled from its streamed pieces.

use crate::message::{Message, ToolCall};

/// The most choices in a response, and the most tool calls in a choice.
pub(crate) const MAX_PARTS: usize = 128;

#[derive(Default)]
pub(crate) struct Choice {
    pub(crate) finish_reason: Option<String>,
    pub(crate) text: String,
    pub(crate) reasoning: String,
    calls: Vec<Call>,
    /// A tool call was left out.
    pub(crate) is_truncated: bool,
}

#[derive(Default)]
struct Call {
    /// The index that the server gave the call.
    index: Option<u64>,
    call: ToolCall,
    /// Parser state at the end of the arguments so far: the brace depth, and the string and escape flags.
    depth: usize,
    in_string: bool,
    is_escaped: bool,
}

/// A tool call, or a piece of one.
pub(crate) struct CallPiece {
    pub(crate) index: Option<u64>,
    /// The piece is known to start a new call.
    pub(crate) begins: bool,
    pub(crate) call: ToolCall,
}

impl Call {
    fn add_arguments(&mut self, piece: &str) {
        self.call.arguments += piece;
        for byte in piece.bytes() {
            match byte {
                _ if self.is_escaped => self.is_escaped = false,
                b'\\' if self.in_string => self.is_escaped = true,
                b'"' => self.in_string = !self.in_string,
                b'{' if !self.in_string => self.depth += 1,
                b'}' if !self.in_string => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
        }
    }
}

impl Choice {
    pub(crate) fn add_call(&mut self, piece: &CallPiece) {
        let at = self.continued_by(piece).unwrap_or(self.calls.len());
        if at == self.calls.len() && at < MAX_PARTS {
            self.calls.push(Call {
                index: piece.index,
                ..Call::default()
            });
        }
        let Some(own) = self.calls.get_mut(at) else {
            self.is_truncated = true;
            return;
        };
        // Some servers repeat the id and the name in every piece, or generate a new id for each piece.
        if own.call.id.is_empty() {
            own.call.id += &piece.call.id;
        }
        if own.call.name != piece.call.name {
            own.call.name += &piece.call.name;
        }
        own.add_arguments(&piece.call.arguments);
    }

    /// The position of the call that `piece` continues, or `None` if it starts a new call.
    ///
    /// Some servers give every call the index 0, and some give no index. So a named piece also starts a new
    /// call in two cases: its id differs, unless the previous call has the same name and is in the middle of
    /// its arguments; or its id does not differ, but the previous call is complete.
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
            call: old, depth, ..
        } = &self.calls[at];
        let has_other_id = !new.id.is_empty() && !old.id.is_empty() && new.id != old.id;
        let begins = if has_other_id {
            new.name != old.name || *depth == 0
        } else {
            (new.name != old.name || !new.arguments.is_empty())
                && *depth == 0
                && old.arguments.ends_with('}')
        };
        (new.name.is_empty() || old.name.is_empty() || !begins).then_some(at)
    }

    pub(crate) fn into_message(self) -> Message {
        Message {
            text: self.text,
            reasoning: self.reasoning,
            tool_calls: self.calls.into_iter().map(|own| own.call).collect(),
            ..Message::new("assistant", "")
        }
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
            for (call, number) in calls.iter().zip(0..) {
                for (at, piece) in call.arguments.as_bytes().chunks(size).enumerate() {
                    let head = if at == 0 || repeats { call.clone() } else { ToolCall::default() };
                    let call = ToolCall { arguments: String::from_utf8(piece.into()).unwrap(), ..head };
                    let index = [Some(number), Some(0), None][usize::from(numbering)];
                    choice.add_call(&CallPiece { index, begins: false, call });
                }
            }
            prop_assert_eq!(choice.into_message().tool_calls, calls);
        }
    }
}
