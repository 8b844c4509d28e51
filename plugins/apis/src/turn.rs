//! The facts that place a call in a conversation: hashes of the prompt's parts, and the tool calls and
//! results. None of them is content. The plugin `agents` compares them between consecutive turns.

use spanloom_plugin::Value;
use spanloom_plugin::api::{Event, Exchange, Json, Reading, Take};

use crate::fields::Fields;

/// The most tool calls, and the most tool results, recorded for one turn.
const MAX_TOOLS: usize = 128;
const MAX_ID_BYTES: usize = 128;
/// How many of the first messages may be instructions.
const MAX_INSTRUCTIONS: usize = 4;

/// Where an API keeps the parts of a conversation. Pointers may contain `*`.
struct Dialogue {
    apis: &'static [&'static str],
    messages: &'static str,
    /// The system prompt: a string, or a list of blocks.
    system: &'static str,
    tools: &'static str,
    /// Pointers to tool calls, relative to a response or an event.
    calls: &'static [&'static str],
    /// The pointer to objects that may be tool results, relative to a message.
    results: &'static str,
    /// The members that may hold a result's id, in order of preference. A call with no id is identified by
    /// its name.
    result_ids: &'static [&'static str],
}

const OPENAI: Dialogue = Dialogue {
    apis: &["chat_completions", "ollama_chat"],
    messages: "/messages",
    system: "/system",
    tools: "/tools",
    calls: &[
        "/choices/*/delta/tool_calls/*",
        "/choices/*/message/tool_calls/*",
        "/message/tool_calls/*",
    ],
    results: "",
    result_ids: &["tool_call_id", "tool_name"],
};

const DIALOGUES: [Dialogue; 5] = [
    OPENAI,
    Dialogue {
        apis: &["responses"],
        messages: "/input",
        system: "/instructions",
        calls: &["/output/*", "/response/output/*", "/item"],
        result_ids: &["call_id"],
        ..OPENAI
    },
    Dialogue {
        apis: &["messages"],
        calls: &["/content/*", "/content_block"],
        results: "/content/*",
        result_ids: &["tool_use_id"],
        ..OPENAI
    },
    Dialogue {
        apis: &["converse"],
        tools: "/toolConfig",
        calls: &[
            "/output/message/content/*/toolUse",
            "/start/toolUse",
            "/contentBlockStart/start/toolUse",
        ],
        results: "/content/*/toolResult",
        result_ids: &["toolUseId"],
        ..OPENAI
    },
    Dialogue {
        apis: &["generate_content"],
        messages: "/contents",
        system: "/systemInstruction",
        calls: &["/candidates/*/content/parts/*/functionCall"],
        results: "/parts/*/functionResponse",
        result_ids: &["id", "name"],
        ..OPENAI
    },
];

fn dialogue(api: &str) -> Option<&'static Dialogue> {
    DIALOGUES
        .iter()
        .find(|dialogue| dialogue.apis.contains(&api))
}

pub(crate) fn declare(api: &str, request: &mut Fields, response: &mut Fields) {
    let Some(dialogue) = dialogue(api) else {
        return;
    };
    let Dialogue {
        messages,
        system,
        tools,
        results,
        ..
    } = dialogue;
    // Clients move `cache_control` markers between turns, so the hash excludes them.
    let hash = Take::Hash(vec!["cache_control".into()]);
    let result = format!("{messages}/*{results}");
    request
        .add(hash, &format!("{messages}/* {system} {system}/* {tools}"))
        .add(
            Take::Scalar,
            &format!("{result}/{{status,{}}}", dialogue.result_ids.join(",")),
        )
        .add(
            Take::Shape,
            &format!("{result}/{{is_error,output,response/error}}"),
        )
        .add(
            Take::Scalar,
            "/previous_response_id /conversation{,/id} /metadata/user_id",
        );
    for position in 0..MAX_INSTRUCTIONS {
        request.add(Take::Scalar, &format!("{messages}/{position}/role"));
    }
    for call in dialogue.calls {
        response.add(
            Take::Scalar,
            &format!("{call}/{{type,id,call_id,toolUseId,name,function/name,custom/name}}"),
        );
    }
    response.add(
        Take::Scalar,
        "{,/message,/response}/{diagnostics/cache_miss_reason/type,prompt_cache_diagnostics/reason}",
    );
}

pub(crate) fn read(api: &str, exchange: &Exchange<'_>, reading: &mut Reading) {
    let (Some(dialogue), Some(request)) = (dialogue(api), exchange.request.events().first()) else {
        // A Realtime response has no request, and carries its own conversation id.
        let named =
            |event: &Event<'_>| identifier(event.json().get("response").get("conversation_id"));
        return reading.set(
            "turn.conversation_id",
            exchange.response.events().first().and_then(named),
        );
    };
    let body = request.json();
    read_prompt(dialogue, request, reading);
    reading.set(
        "turn.previous_response_id",
        identifier(body.get("previous_response_id")),
    );
    let conversation = body.get("conversation");
    let conversation = identifier(conversation.get("id").or(conversation));
    reading.set(
        "turn.conversation_id",
        conversation.or_else(|| claude_session(body)),
    );
    read_results(dialogue, body, reading);
    read_calls(dialogue, exchange.response.events(), reading);

    let diagnosis = |event: &Event<'_>| {
        let body = event.json();
        [body, body.get("message"), body.get("response")]
            .into_iter()
            .find_map(|object| {
                let anthropic = object
                    .get("diagnostics")
                    .get("cache_miss_reason")
                    .get("type");
                identifier(anthropic.or(object.get("prompt_cache_diagnostics").get("reason")))
            })
    };
    reading.set(
        "turn.miss_reason",
        exchange.response.events().iter().find_map(diagnosis),
    );
}

fn read_prompt(dialogue: &Dialogue, request: &Event<'_>, reading: &mut Reading) {
    let hashes = |pointer: &str| {
        let bytes = request
            .measures(pointer)
            .flat_map(|hash| (hash as u32).to_le_bytes());
        Some(Vec::from_iter(bytes))
            .filter(|bytes| !bytes.is_empty())
            .map(Value::Bytes)
    };
    let blocks = format!("{}/*", dialogue.system);
    let system = [&blocks, dialogue.system]
        .into_iter()
        .find_map(|pointer| Some((pointer, hashes(pointer)?)));
    let messages = format!("{}/*", dialogue.messages);
    for (part, pointer, hashes) in [
        ("messages", Some(&*messages), hashes(&messages)),
        ("tools", Some(dialogue.tools), hashes(dialogue.tools)),
        (
            "system",
            system.as_ref().map(|(pointer, _)| *pointer),
            system.clone().map(|(_, hashes)| hashes),
        ),
    ] {
        reading.set(&format!("turn.{part}.pointer"), pointer);
        reading.set(&format!("turn.{part}.hashes"), hashes);
    }
    let is_instruction =
        |message: &Json<'_>| message.is("role", "system") || message.is("role", "developer");
    let messages = request
        .json()
        .get(&dialogue.messages[1..])
        .elements()
        .take(MAX_INSTRUCTIONS);
    reading.set(
        "turn.instructions",
        messages.take_while(is_instruction).count() as u64,
    );
}

/// Records the tool results in the last run of messages that have any. Earlier results were already sent in
/// earlier requests.
fn read_results(dialogue: &Dialogue, body: Json<'_>, reading: &mut Reading) {
    let (mut ids, mut failed, mut is_in_run) = (Vec::new(), Vec::new(), false);
    for message in body.get(&dialogue.messages[1..]).objects() {
        let mut has_results = false;
        for_each_at(message, dialogue.results, &mut |result| {
            // In the Responses API a call also has `call_id`, but it has no `output`.
            let is_call = result.get("call_id").exists() && !result.get("output").exists();
            let Some(id) = identifier(result.any(dialogue.result_ids)).filter(|_| !is_call) else {
                return;
            };
            if !std::mem::replace(&mut is_in_run, true) {
                ids.clear();
                failed.clear();
            }
            has_results = true;
            if ids.len() < MAX_TOOLS {
                ids.push(id);
                failed.push(has_failed(result));
            }
        });
        is_in_run = has_results;
    }
    if !ids.is_empty() {
        reading.set("turn.results.ids", Value::Texts(ids));
        reading.set("turn.results.failed", Value::Booleans(failed));
    }
}

fn has_failed(result: Json<'_>) -> bool {
    result.get("is_error").boolean() == Some(true)
        || matches!(
            &*result.get("status").string(),
            "error" | "failed" | "incomplete"
        )
        || result.get("response").get("error").exists()
}

fn read_calls(dialogue: &Dialogue, events: &[Event<'_>], reading: &mut Reading) {
    let (mut ids, mut names) = (Vec::new(), Vec::new());
    let mut add = |call: Json<'_>| {
        let name = call.any(&["function", "custom"]).or(call).get("name");
        // Skip the tools that the server runs itself.
        let is_servers =
            call.get("type").string().ends_with("_tool_use") || call.is("type", "mcp_call");
        let Some(name) = identifier(name).filter(|_| !is_servers) else {
            return;
        };
        let id = identifier(call.any(&["call_id", "toolUseId", "id"]));
        if ids.len() < MAX_TOOLS && id.as_ref().is_none_or(|id| !ids.contains(id)) {
            ids.push(id.unwrap_or(name.clone()));
            names.push(name);
        }
    };
    for event in events {
        dialogue
            .calls
            .iter()
            .for_each(|pointer| for_each_at(event.json(), pointer, &mut add));
    }
    if !ids.is_empty() {
        reading.set("turn.calls.ids", Value::Texts(ids));
        reading.set("turn.calls.names", Value::Texts(names));
    }
}

fn for_each_at<'a>(json: Json<'a>, pointer: &str, visit: &mut dyn FnMut(Json<'a>)) {
    let Some(rest) = pointer.strip_prefix('/').filter(|_| json.exists()) else {
        return if json.is_object() {
            visit(json)
        };
    };
    match rest.split_at(rest.find('/').unwrap_or(rest.len())) {
        ("*", rest) => json
            .objects()
            .for_each(|element| for_each_at(element, rest, visit)),
        (name, rest) => for_each_at(json.get(name), rest, visit),
    }
}

/// Claude Code's session id, from the JSON that it puts in the `metadata.user_id` string.
fn claude_session(body: Json<'_>) -> Option<String> {
    let text = body.get("metadata").get("user_id").text()?;
    let object: serde_json::Value = serde_json::from_str(&text).ok()?;
    Some(
        object
            .get("session_id")?
            .as_str()
            .filter(|id| is_identifier(id))?
            .into(),
    )
}

/// The string, if it looks like an identifier. A model or a client could put a sentence in a name field, and
/// that would be content.
pub(crate) fn identifier(json: Json<'_>) -> Option<String> {
    json.text()
        .filter(|text| is_identifier(text))
        .map(String::from)
}

fn is_identifier(text: &str) -> bool {
    (1..=MAX_ID_BYTES).contains(&text.len())
        && text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"_-.:/|$+=".contains(&byte))
}
