//! Implements `proxy.ask_for_usage`: adds `include_usage` to streaming requests, and resends the original
//! request if the upstream rejects the change.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, CONTENT_LENGTH};
use http::{HeaderValue, Response, StatusCode, request};

use super::body::Relayed;
use super::client::{Client, Failure, Needs};
use super::pool::Sharing;
use super::replay::Replay;
use crate::config::Config;
use crate::plugin::reader::Endpoint;
use crate::source::wire::stream_usage::{self, Streaming};
use crate::source::wire::{SilentModels, Unasked};
use crate::support::throttle::Throttle;

pub(super) struct Asker {
    /// If set, only requests for these models are modified. `None` means every model.
    pub(super) silent_models: Option<Arc<SilentModels>>,
    /// The size of the largest request body that is modified.
    max_body: usize,
    warnings: Throttle,
}

impl Asker {
    /// Returns `None` if `proxy.ask_for_usage` is `false`.
    pub(super) fn new(config: &Config) -> Option<Self> {
        let setting = config.proxy.ask_for_usage;
        setting.unwrap_or(true).then(|| Self {
            silent_models: setting.is_none().then(Arc::default),
            max_body: config.http.max_body_size.0,
            warnings: Throttle::new(1),
        })
    }

    /// Whether the request might be modified, in which case its whole body must be read before sending.
    pub(super) fn may_ask(&self, head: &request::Parts) -> bool {
        self.silent_models
            .as_ref()
            .is_none_or(|models| models.asks_any())
            && stream_usage::may_ask(head)
    }

    /// Adds `include_usage` to an eligible streaming request and sends it. Other requests are sent unchanged.
    pub(super) async fn send(
        &self,
        client: &Client,
        head: &request::Parts,
        body: &Replay,
        needs: Needs,
    ) -> Result<Response<Relayed>, Failure> {
        let whole = body.read_ahead(self.max_body).await;
        let Some(request) = whole.as_ref().and_then(Streaming::of) else {
            return client.send(head, body, needs).await;
        };
        let in_path = head.extensions.get().and_then(Endpoint::model);
        let model = in_path.unwrap_or(&request.model).to_owned();
        let is_trial = match &self.silent_models {
            Some(models) => models.get(&model).map(|asking| !asking.has_worked),
            None => Some(false),
        };
        let Some((is_trial, pieces)) =
            is_trial.and_then(|is_trial| Some((is_trial, request.asking_for_usage()?)))
        else {
            return client.send(head, body, needs).await;
        };
        let response = send_changed(client, head, body, pieces, needs).await?;
        // Resend the original after a 400 or 422: some servers reject the option, and any other rejection
        // should refer to the client's own bytes. Until the option has worked for this model, our change may
        // be the cause of any error but a rate limit.
        let status = response.status();
        let is_refusal =
            [StatusCode::BAD_REQUEST, StatusCode::UNPROCESSABLE_ENTITY].contains(&status);
        let is_suspect =
            is_trial && status.as_u16() >= 400 && status != StatusCode::TOO_MANY_REQUESTS;
        if !is_refusal && !is_suspect {
            return Ok(response);
        }
        drop(response);
        let response = client.send(head, body, needs).await?;
        match &self.silent_models {
            _ if !response.status().is_success() => {}
            Some(models) => models.note_failure(&model, is_refusal),
            None => self.warnings.warn(format_args!(
                "the upstream refused `stream_options` with {status}, so the request was sent \
                 twice; unset `proxy.ask_for_usage` if it always does"
            )),
        }
        Ok(response)
    }
}

async fn send_changed(
    client: &Client,
    head: &request::Parts,
    body: &Replay,
    pieces: [Bytes; 3],
    mut needs: Needs,
) -> Result<Response<Relayed>, Failure> {
    let length: usize = pieces.iter().map(Bytes::len).sum();
    if let Sharing::Anyone(bytes) = &mut needs.sharing {
        *bytes = length as u64;
    }
    let mut head = head.clone();
    head.headers.insert(CONTENT_LENGTH, length.into());
    // The usage event cannot be removed from a compressed stream.
    (head.headers).insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    let mut response = client.send(&head, &body.replaced_by(pieces), needs).await?;
    response.extensions_mut().insert(Unasked);
    Ok(response)
}
