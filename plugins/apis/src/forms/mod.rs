//! One file for each family of APIs. To add an API, write its [`Api`] and list it in [`APIS`].

pub(crate) mod any;
mod audio;
mod batches;
pub(crate) mod bedrock;
mod chat;
mod cohere;
mod converse;
mod embeddings;
mod gemini;
mod gemini_embeddings;
mod generate;
mod interactions;
mod llama_cpp;
mod messages;
mod ollama;
mod realtime;
mod rerank;
mod responses;

use crate::api::Api;

/// The first API with a matching route wins, so a path must come before any of its suffixes.
pub(crate) static APIS: [&Api; 28] = [
    &chat::CHAT,
    &chat::BATCH,
    &chat::COMPLETIONS,
    &ollama::CHAT,
    &ollama::GENERATE,
    &ollama::EMBED,
    &ollama::EMBEDDINGS,
    &embeddings::API,
    &responses::API,
    &responses::COMPACTION,
    &realtime::API,
    &messages::API,
    &gemini::API,
    &generate::API,
    &llama_cpp::API,
    &rerank::API,
    &audio::TRANSCRIPTION,
    &audio::SPEECH,
    &converse::API,
    &bedrock::INVOKE,
    &cohere::CHAT,
    &cohere::CHAT_V1,
    &cohere::EMBED,
    &gemini_embeddings::API,
    &interactions::API,
    &batches::ANTHROPIC,
    &batches::OPENAI,
    &any::API,
];
