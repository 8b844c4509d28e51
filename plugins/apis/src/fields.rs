//! A shorthand for declaring fields, and the member names that hold content in any of these APIs.

use spanloom_plugin::api::{Field, Take};

/// Each of these may contain a prompt, an output or an echo of either. The last four are Ollama's, and are
/// whole pointers because other APIs have settings and ids under the same names.
const CONTENT_NAMES: &str = "\
    arguments candidates choices completion_probabilities content content_block contents data \
    delta detail document documents embeddings error functions generated_text \
    generation_settings images input input_ids inputs instructions item logprobs message \
    messages negative_prompt output output_ids output_text part prediction prompt promptFeedback \
    prompt_text prompt_token_ids query refusal segments stop stopSequences stop_sequence \
    stop_sequences stopping_word suffix system systemInstruction system_instruction text \
    text_input text_output texts tokens tool_calls tools top_tokens transcript words /response /thinking \
    /template /context";

#[derive(Default)]
pub(crate) struct Fields(pub(crate) Vec<Field>);

pub(crate) fn content_names() -> Vec<String> {
    CONTENT_NAMES.split(' ').map(String::from).collect()
}

impl Fields {
    /// `patterns` holds pointers separated by whitespace, in which `{a,b}` expands to both `a` and `b`.
    pub(crate) fn add(&mut self, take: Take, patterns: &str) -> &mut Self {
        for pattern in patterns.split_ascii_whitespace() {
            self.expand(&take, pattern);
        }
        self
    }

    /// Declares values that are not content, and that may change with each event of a stream.
    pub(crate) fn add_latest(&mut self, take: Take, patterns: &str) -> &mut Self {
        self.add(take, patterns).add(Take::Latest, patterns)
    }

    fn expand(&mut self, take: &Take, pattern: &str) {
        let braces = (pattern.split_once('{'))
            .and_then(|(before, rest)| Some((before, rest.split_once('}')?)));
        if let Some((before, (choices, after))) = braces {
            for choice in choices.split(',') {
                self.expand(take, &[before, choice, after].concat());
            }
        } else if !(self.0.iter()).any(|field| field.pointer == pattern && field.take == *take) {
            self.0.push(Field {
                pointer: pattern.into(),
                take: take.clone(),
            });
        }
    }
}
