//! Converts a request's tool definitions from each API's format to the conventions' format.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::value::RawValue;

type Object<'a> = BTreeMap<String, &'a RawValue>;

#[derive(Serialize)]
pub(crate) struct Definition<'a> {
    #[serde(rename = "type")]
    kind: String,
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    description: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    parameters: Option<&'a RawValue>,
}

/// Returns `None` if `json` is not a list of objects, as when it was truncated.
pub(crate) fn definitions(json: &str) -> Option<Vec<Definition<'_>>> {
    let tools: Vec<Object<'_>> = serde_json::from_str(json).ok()?;
    let mut definitions = Vec::new();
    for tool in tools {
        if tool.contains_key("type") || tool.contains_key("name") {
            definitions.push(define(&tool));
            continue;
        }
        // Gemini has a member for each kind of tool.
        for (kind, value) in tool {
            match serde_json::from_str::<Vec<Object<'_>>>(value.get()) {
                Ok(functions) => definitions.extend(functions.iter().map(define)),
                Err(_) => definitions.push(Definition {
                    name: kind.clone(),
                    kind,
                    description: None,
                    parameters: None,
                }),
            }
        }
    }
    Some(definitions)
}

fn define<'a>(tool: &Object<'a>) -> Definition<'a> {
    let text =
        |object: &Object<'_>, key| serde_json::from_str::<String>(object.get(key)?.get()).ok();
    // Anthropic's `custom` tool is a function. OpenAI's takes free text, and has no schema.
    let kind = text(tool, "type").filter(|_| !tool.contains_key("input_schema"));
    let kind = kind.unwrap_or("function".into());
    // Chat completions nest the definition in a member named after the type.
    let nested =
        (tool.get(&kind)).and_then(|json| serde_json::from_str::<Object<'a>>(json.get()).ok());
    let tool = nested.as_ref().unwrap_or(tool);
    let schemas = [
        "parameters",
        "input_schema",
        "parametersJsonSchema",
        "parameters_json_schema",
    ];
    Definition {
        name: (text(tool, "name").or_else(|| text(tool, "server_label"))).unwrap_or(kind.clone()),
        kind,
        description: tool.get("description").copied(),
        parameters: schemas.iter().find_map(|&key| tool.get(key).copied()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn converted(tools: &serde_json::Value) -> serde_json::Value {
        serde_json::to_value(definitions(&tools.to_string())).unwrap()
    }

    #[test]
    fn every_api_gives_the_same_definition_of_a_function() {
        let schema = json!({"type": "object"});
        let bare = json!({"name": "f", "description": "d", "parameters": schema});
        let expected =
            json!({"type": "function", "name": "f", "description": "d", "parameters": schema});
        for tool in [
            json!({"type": "function", "function": bare}),
            json!({"name": "f", "description": "d", "input_schema": schema}),
            json!({"type": "custom", "name": "f", "description": "d", "input_schema": schema}),
            json!({"functionDeclarations": [bare]}),
            expected.clone(),
            bare,
        ] {
            assert_eq!(converted(&json!([tool])), json!([expected]), "{tool}");
        }
    }

    #[test]
    fn another_kind_of_tool_has_a_type_and_a_name_and_none_of_its_secrets() {
        let tools = json!([
            {"type": "custom", "custom": {"name": "sql"}},
            {"type": "web_search"},
            {"type": "mcp", "server_label": "wiki", "authorization": "secret"},
            {"googleSearch": {}},
        ]);
        let names = [
            ["custom", "sql"],
            ["web_search"; 2],
            ["mcp", "wiki"],
            ["googleSearch"; 2],
        ];
        assert_eq!(
            converted(&tools),
            json!(names.map(|[kind, name]| json!({"type": kind, "name": name})))
        );
    }
}
