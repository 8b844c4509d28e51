//! Keeps each conversation's last turn in the plugin's store, with an index to find it from the next turn.
//!
//! A turn is stored under its span id. Each index key is a hash of the client and of a clue that the next
//! turn will carry. When a turn is continued, it is removed together with its index entries.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use spanloom_plugin::{TableView, key, store};

use crate::client::Client;
use crate::prompt::{Hash, Prompt};
use crate::tools::{self, Call};

/// Most conversations have only one turn, so first turns expire sooner, and a full store evicts them sooner.
const FIRST_LIFETIME: Duration = Duration::from_secs(30 * 60);
const LIFETIME: Duration = Duration::from_secs(2 * 3600);
/// How many messages a turn may add and still be joined by its messages alone.
const MAX_NEW_MESSAGES: usize = 64;
/// A shorter id, such as `call_0`, is not unique to one conversation.
const MIN_UNIQUE_ID_BYTES: usize = 12;
const MAX_INDEXED_CALLS: usize = 2;

type StoreKey = [u8; 8];

#[derive(Deserialize, Serialize)]
pub(crate) struct Turn {
    pub(crate) conversation: String,
    /// The turn's number in its conversation, starting at 1.
    pub(crate) number: u32,
    pub(crate) trace_id: [u64; 2],
    pub(crate) span_id: u64,
    pub(crate) end_unix_nanos: u64,
    /// How many of its input tokens the next turn could find in the cache.
    pub(crate) reusable_tokens: Option<i64>,
    pub(crate) calls: Vec<Call>,
    pub(crate) prompt: Prompt,
    pub(crate) index_keys: Vec<StoreKey>,
}

pub(crate) struct Earlier {
    pub(crate) turn: Turn,
    /// Whether the new prompt continues that turn's prompt. If not, they share only the conversation id, as
    /// with a subagent or a request for a title.
    pub(crate) is_continued: bool,
}

/// Something in a new turn that identifies the previous turn.
#[derive(Hash)]
enum Clue<'a> {
    Response(&'a str),
    ToolCall(&'a str),
    /// The hashes of the previous turn's first and last messages.
    Messages(Hash, Hash),
    /// The latest turn with the same conversation id and agent.
    Latest,
}

fn index_key(client: &Client<'_>, clue: Clue<'_>) -> StoreKey {
    BuildHasherDefault::<DefaultHasher>::default()
        .hash_one((client, clue))
        .to_le_bytes()
}

fn turn_key(span_id: u64) -> Vec<u8> {
    [&b"turn"[..], &span_id.to_le_bytes()].concat()
}

/// The client's conversation id, with a suffix if a client with other credentials used that id first.
pub(crate) fn own_conversation(client: &Client<'_>) -> Option<String> {
    let id = client.conversation.as_ref()?;
    let (key, credentials) = (
        format!("owner of {id}"),
        client.credentials.unwrap_or_default(),
    );
    if store::get(&key).is_some_and(|owner| owner != credentials.as_bytes()) {
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(credentials);
        return Some(format!("{id}~{:08x}", hash as u32));
    }
    store::set(key, credentials, LIFETIME);
    Some(id.clone())
}

impl Earlier {
    pub(crate) fn find(client: &Client<'_>, facts: TableView<'_>, prompt: &Prompt) -> Option<Self> {
        let follow = |clue| {
            let stored = store::get(store::get(index_key(client, clue))?)?;
            postcard::from_bytes::<Turn>(&stored).ok()
        };
        let by_response = || {
            follow(Clue::Response(
                facts.text(key!("turn.previous_response_id"))?,
            ))
        };
        let by_results = || {
            let results = tools::results(facts).filter(|(id, _)| id.len() >= MIN_UNIQUE_ID_BYTES);
            results.map(|(id, _)| Clue::ToolCall(id)).find_map(follow)
        };
        let by_messages = || {
            let first = *prompt.messages.first()?;
            let recent = prompt
                .messages
                .iter()
                .rev()
                .take(MAX_NEW_MESSAGES + 1)
                .enumerate();
            // An identical first request starts a new conversation. An identical later request is a retry.
            let mut found = recent
                .filter_map(|(added, &last)| Some((added, follow(Clue::Messages(first, last))?)));
            found
                .find(|(added, turn)| *added > 0 || turn.number > 1)
                .map(|(_, turn)| turn)
        };
        if let Some(turn) = by_response().or_else(by_results).or_else(by_messages) {
            return Some(Self {
                turn,
                is_continued: true,
            });
        }
        let turn = client
            .conversation
            .as_ref()
            .and_then(|_| follow(Clue::Latest))?;
        let (new, old) = (&prompt.messages, &turn.prompt.messages);
        let is_continued = old.len() > 1 && new.first() == old.first();
        Some(Self { turn, is_continued })
    }
}

pub(crate) fn remember(
    mut turn: Turn,
    continued: Option<Turn>,
    client: &Client<'_>,
    facts: TableView<'_>,
) {
    if let Some(old) = continued {
        let key = turn_key(old.span_id);
        // Another conversation with the same messages may have overwritten an index entry.
        let is_its_own = |entry: &StoreKey| store::get(entry).as_ref() == Some(&key);
        old.index_keys
            .into_iter()
            .filter(is_its_own)
            .for_each(store::remove);
        store::remove(key);
    }
    let is_stateful = facts.text(key!("llm.api")) == Some("responses");
    let response = facts.text(key!("llm.response.id")).filter(|_| is_stateful);
    let calls = turn
        .calls
        .iter()
        .filter(|call| call.id.len() >= MIN_UNIQUE_ID_BYTES);
    let messages = &turn.prompt.messages;
    let clues = (response.map(Clue::Response).into_iter())
        .chain(
            calls
                .take(MAX_INDEXED_CALLS)
                .map(|call| Clue::ToolCall(&call.id)),
        )
        .chain(
            messages
                .first()
                .zip(messages.last())
                .map(|(&first, &last)| Clue::Messages(first, last)),
        )
        .chain(client.conversation.as_ref().map(|_| Clue::Latest));
    turn.index_keys = clues.map(|clue| index_key(client, clue)).collect();

    let lifetime = if turn.number == 1 {
        FIRST_LIFETIME
    } else {
        LIFETIME
    };
    let key = turn_key(turn.span_id);
    for entry in &turn.index_keys {
        store::set(entry, &key, lifetime);
    }
    store::set(
        key,
        postcard::to_allocvec(&turn).unwrap_or_default(),
        lifetime,
    );
}
