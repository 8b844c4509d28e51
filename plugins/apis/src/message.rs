//! Converts messages from OpenAI's and Anthropic's formats to the format of the facts.

use serde::Serialize;
use spanloom_plugin::api::Json;

/// An element of the facts `llm.request.messages` and `llm.response.messages`.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub(crate) struct Message {
    pub(crate) role: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) text: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) reasoning: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) media: Vec<&'static str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) tool_calls: Vec<ToolCall>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) tool_call_id: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub(crate) struct ToolCall {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) arguments: String,
}

impl Message {
    pub(crate) fn new(role: &str, text: &str) -> Self {
        Self {
            role: role.into(),
            text: text.into(),
            ..Self::default()
        }
    }

    /// The result of the tool call with this id.
    pub(crate) fn result(id: Json<'_>, content: Self) -> Self {
        Self {
            role: "tool".into(),
            tool_call_id: Some(id.string().into()),
            ..content
        }
    }

    /// A message whose content is text, or a list of blocks.
    pub(crate) fn of_blocks(role: &str, content: Json<'_>) -> Self {
        let mut message = Self::new(role, "");
        for block in content.elements() {
            let kind = block.get("type").string();
            if let Some(text) = block
                .text()
                .or_else(|| block.any(&["text", "refusal", "transcript"]).text())
            {
                message.add_paragraph(&text);
            } else if let Some(modality) = modality(&kind) {
                message.media.push(modality);
            } else if kind == "tool_use" {
                let call = ToolCall::new(block.get("id"), block.get("name"), block.get("input"));
                message.tool_calls.push(call);
            } else {
                message.reasoning += &block.get("thinking").string();
            }
        }
        message
    }

    pub(crate) fn add_paragraph(&mut self, text: &str) {
        self.text.extend((!self.text.is_empty()).then_some('\n'));
        self.text += text;
    }

    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::new(&self.role, "")
    }
}

impl ToolCall {
    /// `arguments` is either a string that contains JSON, or a JSON value.
    pub(crate) fn new(id: Json<'_>, name: Json<'_>, arguments: Json<'_>) -> Self {
        Self {
            id: id.string().into(),
            name: name.string().into(),
            arguments: text_or_json(arguments),
        }
    }
}

pub(crate) fn text_or_json(json: Json<'_>) -> String {
    if json.is_text() {
        json.string().into()
    } else {
        json.raw().unwrap_or_default().into()
    }
}

/// Adds an element of `messages`, or of the Responses API's `input` or `output`.
pub(crate) fn add_item(item: Json<'_>, messages: &mut Vec<Message>) {
    let text_of = |name| Message::of_blocks("", item.get(name));
    match &*item.get("type").string() {
        "function_call" | "custom_tool_call" => {
            let id = item.any(&["call_id", "id"]);
            let call = ToolCall::new(id, item.get("name"), item.any(&["arguments", "input"]));
            messages.push(Message {
                tool_calls: vec![call],
                ..Message::new("assistant", "")
            });
        }
        "function_call_output" | "custom_tool_call_output" => {
            messages.push(Message::result(item.get("call_id"), text_of("output")));
        }
        "reasoning" | "thought" => messages.push(Message {
            reasoning: text_of("summary").text + &text_of("content").text,
            ..Message::new("assistant", "")
        }),
        _ if item.get("role").exists() => add_turn(item, messages),
        _ => {}
    }
}

fn add_turn(turn: Json<'_>, messages: &mut Vec<Message>) {
    // Anthropic puts tools' results among the blocks of a user's message.
    for block in turn.get("content").objects() {
        if block.is("type", "tool_result") {
            let content = Message::of_blocks("", block.get("content"));
            messages.push(Message::result(block.get("tool_use_id"), content));
        }
    }
    let mut own = Message::of_blocks(&turn.get("role").string(), turn.get("content"));
    own.reasoning +=
        &(turn.any(&["reasoning", "reasoning_content", "thinking", "tool_plan"])).string();
    own.tool_calls
        .extend(tool_calls(turn).map(|call| call.to_owned()));
    // Ollama lists images separately from the text.
    own.media
        .extend(turn.get("images").elements().map(|_| "image"));
    own.tool_call_id = turn.get("tool_call_id").text().map(String::from);
    if !own.is_empty() {
        messages.push(own);
    }
}

/// The modality of a block type or a media type.
pub(crate) fn modality(kind: &str) -> Option<&'static str> {
    let names = ["image", "audio", "video", "file"];
    let named = names.into_iter().find(|name| kind.contains(name));
    named.or(kind.contains("document").then_some("file"))
}

/// A tool call in an outline, or a piece of one.
#[derive(Clone, Copy, Default)]
pub(crate) struct CallView<'a> {
    /// The index that the server gave the call.
    pub(crate) index: Option<u64>,
    pub(crate) id: Json<'a>,
    pub(crate) name: Json<'a>,
    pub(crate) arguments: Json<'a>,
}

impl CallView<'_> {
    pub(crate) fn is_output(self) -> bool {
        let has_json = self.arguments.exists() && !self.arguments.is_text();
        has_json
            || [self.id, self.name, self.arguments]
                .into_iter()
                .any(Json::has_text)
    }

    pub(crate) fn to_owned(self) -> ToolCall {
        ToolCall::new(self.id, self.name, self.arguments)
    }
}

/// The tool calls in an OpenAI message or delta.
pub(crate) fn tool_calls(message: Json<'_>) -> impl Iterator<Item = CallView<'_>> {
    let newer = message.get("tool_calls");
    let calls = newer
        .objects()
        .map(|one| (one, one.any(&["function", "custom"])));
    // Some servers send the legacy `function_call` as well as `tool_calls`.
    let older = Some(message.get("function_call"))
        .filter(|call| call.is_object() && !newer.first().exists());
    (calls.chain(older.map(|tool| (Json::default(), tool)))).map(|(one, tool)| CallView {
        index: one.get("index").count(),
        id: one.get("id"),
        name: tool.get("name"),
        arguments: tool.any(&["arguments", "input"]),
    })
}
