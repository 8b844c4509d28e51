//! One HTTP request and its answer: what is noted as they pass, and the span that it comes to.

use http::header::CONTENT_TYPE;
use http::{Method, StatusCode, request, response};

use super::json::{self, Object};
use super::llm::{self, Api, ApiError};
use super::secrets::Secrets;
use super::server_timing::ServerTiming;
use super::{Capture, INCOMPLETE, Limits, Unread};
use crate::{SpanHandle, Timestamp};

/// What a request's path says that it is.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Route {
    Llm(Api),
    Other,
}

/// How an answer ended.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum End {
    Complete,
    /// The service or the answer's body gave an error.
    Broken,
    /// It was dropped before its end: the client left.
    Abandoned,
}

pub(crate) struct Exchange {
    route: Route,
    started: Timestamp,
    limits: Limits,
    /// How many bytes of the answer's text to keep, if content is recorded.
    content: Option<usize>,
    secrets: Secrets,
    pub(crate) request: Option<Capture>,
    answer: Option<Answer>,
    end: Option<(End, Timestamp)>,
}

struct Answer {
    status: StatusCode,
    timing: ServerTiming,
    body: Body,
}

pub(super) enum Body {
    Ignored,
    Whole(Capture),
    Stream(Box<llm::Stream>),
}

/// What the bodies say about how the request went.
#[derive(Default)]
pub(super) struct Reading {
    pub(super) error: Option<ApiError>,
    /// Whether a stream came to its logical end, if it was read well enough to tell.
    pub(super) finished: Option<bool>,
    pub(super) request_unread: Option<Unread>,
    pub(super) response_unread: Option<Unread>,
}

impl Route {
    pub(crate) fn of(request: &request::Parts) -> Self {
        let path = request.uri.path().trim_end_matches('/');
        let api = Api::of_path(path).filter(|_| request.method == Method::POST);
        api.map_or(Self::Other, Self::Llm)
    }

    /// Whether the request's body is of interest.
    pub(crate) fn has_facts(self) -> bool {
        self != Self::Other
    }

    /// The model that a request's body names.
    pub(crate) fn model(self, request: &Capture) -> Option<String> {
        let body = request.body().ok()?;
        Some(
            Object::parse(&json::text_of(&body))?
                .get("model")
                .text()?
                .into(),
        )
    }
}

impl Exchange {
    pub(crate) fn new(
        route: Route,
        request: &request::Parts,
        span: &SpanHandle,
        started: Timestamp,
        limits: &Limits,
    ) -> Self {
        let content = span.content_limit();
        Self {
            route,
            started,
            limits: limits.clone(),
            content,
            secrets: content.map_or_else(Secrets::default, |_| Secrets::of(request)),
            request: route
                .has_facts()
                .then(|| Capture::new(&request.headers, limits)),
            answer: None,
            end: None,
        }
    }

    pub(crate) fn request_data(&mut self, chunk: &[u8]) {
        self.request
            .iter_mut()
            .for_each(|request| request.push(chunk));
    }

    pub(crate) fn request_end(&mut self) {
        self.request.iter_mut().for_each(Capture::complete);
    }

    pub(crate) fn answer_head(&mut self, head: &response::Parts) {
        let content_type = head
            .headers
            .get(CONTENT_TYPE)
            .map_or(&[][..], |v| v.as_bytes());
        let is_stream = content_type
            .to_ascii_lowercase()
            .starts_with(b"text/event-stream");
        let body = match self.route {
            Route::Other => Body::Ignored,
            Route::Llm(api) if is_stream && head.status.is_success() => Body::Stream(
                llm::Stream::new(api, &head.headers, &self.limits, self.content).into(),
            ),
            Route::Llm(_) => Body::Whole(Capture::new(&head.headers, &self.limits)),
        };
        let (status, timing) = (head.status, ServerTiming::of(&head.headers));
        self.answer = Some(Answer {
            status,
            timing,
            body,
        });
    }

    pub(crate) fn answer_data(&mut self, chunk: &[u8]) {
        match self.answer.as_mut().map(|answer| &mut answer.body) {
            Some(Body::Whole(capture)) => capture.push(chunk),
            Some(Body::Stream(stream)) => stream.push(chunk),
            Some(Body::Ignored) | None => {}
        }
    }

    pub(crate) fn answer_end(&mut self, end: End) {
        self.end = Some((end, Timestamp::now()));
        match self.answer.as_mut().map(|answer| &mut answer.body) {
            Some(Body::Whole(capture)) if end == End::Complete => capture.complete(),
            Some(Body::Stream(stream)) => stream.finish(),
            _ => {}
        }
    }

    /// Reads the bodies, on a worker. An exchange whose trace was cut has no end.
    pub(crate) fn record(mut self, span: &SpanHandle) {
        let status = self.answer.as_ref().map(|answer| answer.status);
        let reading = match (self.route, &self.request) {
            (Route::Llm(api), Some(request)) => {
                let answer = self.answer.take().map(|a| (a.status, a.timing, a.body));
                llm::record(span, api, request, answer, self.started, &self.limits)
            }
            _ => Reading::default(),
        };
        if let Some(why) = reading.request_unread {
            span.set_attribute("spanloom.request_body", why);
        }
        // An answer that was cut has an error that says so.
        if let Some(why) = reading.response_unread.filter(|&why| why != INCOMPLETE) {
            span.set_attribute("spanloom.response_body", why);
        }
        if !span.has_failed() {
            self.judge(span, status, reading);
        }
    }

    fn judge(&self, span: &SpanHandle, status: Option<StatusCode>, reading: Reading) {
        let time = self.end.map(|(_, time)| time);
        // HTTP's conventions blame a 4xx on the client, and an inference that got one has failed.
        let failed =
            |s: &StatusCode| s.is_server_error() || (s.is_client_error() && self.route.has_facts());
        let failed_status = status.filter(failed);
        if failed_status.is_some() || reading.error.is_some() {
            let error = reading.error.unwrap_or_default();
            let code = failed_status.map(|status| status.as_str().to_owned());
            let kind = error
                .kind
                .and_then(|kind| self.secrets.scrub(&kind))
                .or(code);
            let summary = match failed_status {
                Some(status) => format!("HTTP {}", status.as_u16()),
                None => "the server reported an error in its answer".into(),
            };
            let message = error
                .message
                .and_then(|message| self.secrets.scrub(&message));
            return span.fail(
                kind.as_deref().unwrap_or("_OTHER"),
                &summary,
                message.as_deref(),
                time,
            );
        }
        let (kind, summary) = match (self.end.map(|(end, _)| end), reading.finished) {
            (None, _) | (_, Some(true)) | (Some(End::Complete), None) => return,
            (Some(End::Abandoned), _) => (
                "cancelled",
                "the client left before the answer was complete",
            ),
            (Some(End::Broken), _) if status.is_none() => {
                ("service_error", "the service gave an error and no answer")
            }
            (Some(End::Broken | End::Complete), _) => {
                ("incomplete_response", "the answer was cut short")
            }
        };
        span.fail(kind, summary, None, time);
    }
}
