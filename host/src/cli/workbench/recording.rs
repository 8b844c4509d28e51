//! A recorded HTTP exchange, as a JSON file.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderMap, HeaderName, Request, Response};
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::Value;

/// A request and its response. Each body keeps its original chunk boundaries.
pub(super) struct Recording {
    pub(super) request: Request<Vec<Vec<u8>>>,
    pub(super) response: Response<Vec<Vec<u8>>>,
}

#[derive(Deserialize)]
struct File {
    request: Message,
    response: Message,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Message {
    method: Option<String>,
    path: String,
    status: Option<u16>,
    headers: Option<Headers>,
    /// A string is the body itself. Any other JSON value is serialized to make the body.
    body: Option<Value>,
    chunks: Vec<Chunk>,
    chunks_base64: Vec<String>,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "an object of texts, or a list of names and values"
)]
enum Headers {
    Object(IndexMap<String, String>),
    Pairs(Vec<(String, String)>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a text")]
enum Chunk {
    Text(String),
    Timed { text: String },
}

impl Recording {
    pub(super) fn parse(json: &str) -> Result<Self, Box<dyn std::error::Error>> {
        let File { request, response } = serde_json::from_str(json)?;
        if !request.path.starts_with('/') {
            return Err("`request.path` is not a path, such as \"/v1/ask\"".into());
        }
        let method = request.method.as_deref().unwrap_or("POST");
        let mut recording = Self {
            request: Request::builder()
                .method(method)
                .uri(&request.path)
                .body(request.chunks()?)?,
            response: Response::builder()
                .status(response.status.unwrap_or(200))
                .body(response.chunks()?)?,
        };
        *recording.request.headers_mut() = request.header_map()?;
        *recording.response.headers_mut() = response.header_map()?;
        Ok(recording)
    }
}

impl Message {
    fn chunks(&self) -> Result<Vec<Vec<u8>>, base64::DecodeError> {
        let body = (self.body.iter())
            .map(|body| body.as_str().map_or_else(|| body.to_string(), String::from));
        let texts = self
            .chunks
            .iter()
            .map(|(Chunk::Text(text) | Chunk::Timed { text })| text.clone());
        let binary = self
            .chunks_base64
            .iter()
            .map(|chunk| BASE64_STANDARD.decode(chunk));
        body.chain(texts)
            .map(|text| Ok(text.into()))
            .chain(binary)
            .collect()
    }

    fn header_map(self) -> Result<HeaderMap, http::Error> {
        let pairs = match self.headers {
            Some(Headers::Object(members)) => Vec::from_iter(members),
            Some(Headers::Pairs(pairs)) => pairs,
            None => Vec::new(),
        };
        pairs
            .into_iter()
            .map(|(name, value)| Ok((HeaderName::try_from(name)?, value.try_into()?)))
            .collect()
    }
}
