//! What is kept of a request's body as it passes.

use std::sync::Arc;

use http::header::CONTENT_LENGTH;
use http::{HeaderMap, Method, request};

use super::scan::Scan;
use super::secrets::BodySecrets;
use super::{Limits, Route, kserve};
use crate::codec::body::Role;
use crate::codec::json::view::{Json, Object};
use crate::plugin::reader::{MODEL_CAPTURE, Routes};
use crate::support::budget::Budget;

#[derive(Default)]
pub(crate) struct RequestBody {
    pub(super) scan: Scan,
    pub(super) kserve: Option<kserve::RequestCopy>,
    /// Credentials found in the body. Collected only while content is recorded, since only content can
    /// repeat them.
    pub(super) secrets: Option<BodySecrets>,
    /// How many more bytes may be held back while sampling waits for the model's name.
    may_hold: usize,
    is_complete: bool,
}

/// What a request's span records beyond its facts.
#[derive(Clone, Copy)]
pub(super) struct Detail {
    /// The most bytes of one value, if it records content.
    pub(super) content_limit: Option<usize>,
    pub(super) has_tensors: bool,
}

impl RequestBody {
    pub(super) fn new(
        route: &Route,
        routes: &Routes,
        head: &request::Parts,
        detail: Detail,
        limits: &Limits,
    ) -> Self {
        if matches!(head.method, Method::GET | Method::HEAD) {
            return Self::default();
        }
        Self::with_headers(route, routes, &head.headers, detail, limits)
    }

    pub(super) fn with_headers(
        route: &Route,
        routes: &Routes,
        headers: &HeaderMap,
        detail: Detail,
        limits: &Limits,
    ) -> Self {
        let plan = route
            .api()
            .map(|api| &api.request)
            .or(routes.plain_request.as_ref());
        let content_limit = route.content_limit(detail);
        let scan = plan.map(|plan| {
            Scan::new(
                &plan.declared,
                headers,
                Role::Request,
                content_limit,
                limits,
            )
        });
        Self {
            scan: scan.unwrap_or_default(),
            kserve: match route {
                Route::Kserve(call) => Some(kserve::RequestCopy::new(call.payload(
                    headers,
                    limits,
                    detail.has_tensors,
                ))),
                _ => None,
            },
            secrets: (route.api().and(detail.content_limit)).map(|_| BodySecrets::default()),
            may_hold: if content_length(headers) > Some(limits.max_body) {
                0
            } else {
                limits.max_body + 1
            },
            is_complete: false,
        }
    }

    pub(crate) fn push(&mut self, chunk: &[u8]) {
        self.may_hold = self.may_hold.saturating_sub(chunk.len());
        self.scan.push(chunk, |bytes| {
            self.secrets
                .iter_mut()
                .for_each(|secrets| secrets.push(bytes))
        });
        if let Some(capture) = self.kserve.as_mut().and_then(kserve::RequestCopy::capture) {
            capture.push(chunk);
        }
    }

    pub(crate) fn complete(&mut self) {
        self.is_complete = true;
        self.scan.end(true);
        if let Some(capture) = self.kserve.as_mut().and_then(kserve::RequestCopy::capture) {
            capture.complete();
        }
    }

    pub(super) fn is_complete(&self) -> bool {
        self.is_complete
    }

    /// Whether the scanner or the KServe copy needs more of the body.
    pub(super) fn wants_more(&self) -> bool {
        self.scan.wants_more()
            || self
                .kserve
                .as_ref()
                .is_some_and(kserve::RequestCopy::wants_more)
    }

    /// Whether to hold the request back for more of its body, to learn its model.
    pub(crate) fn is_awaited(&self) -> bool {
        match &self.kserve {
            Some(copy) => copy.wants_more(),
            // Never wait for a form, because that would hold back its audio upload.
            None => self.scan.wants_more() && !self.scan.is_form() && self.may_hold > 0,
        }
    }

    /// The model that it names, as far as it has been read.
    pub(super) fn model(&self) -> Option<String> {
        if let Some(payload) = self.kserve.as_ref().and_then(kserve::RequestCopy::payload) {
            return Some(payload.model());
        }
        let json = String::from_utf8_lossy(self.scan.scanned().capture(MODEL_CAPTURE)?);
        Some(Json::parse(&json)?.text()?.into())
    }

    /// Whether its outline has this member at the top.
    pub(super) fn has_member(&self, name: &str) -> bool {
        self.scan.scanned().events.iter().any(|event| {
            let json = String::from_utf8_lossy(&event.outline.json);
            Object::parse(&json).is_some_and(|body| body.get(name).exists())
        })
    }

    /// Charges the buffered data to another budget, and discards the data if that budget is full.
    pub(super) fn move_to(&mut self, budget: &Arc<Budget>) {
        self.scan.move_to(budget);
        if let Some(capture) = self.kserve.as_mut().and_then(kserve::RequestCopy::capture) {
            capture.move_to(budget);
        }
    }
}

fn content_length(headers: &HeaderMap) -> Option<usize> {
    headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}
