//! A request that is not recorded. It is still counted as in flight, because recorded requests report that
//! count.

use http::{HeaderMap, response};

use super::{End, Observer, RequestBody, Route};
use crate::record::InFlightGuard;
use crate::{Timestamp, Tracer};

pub(super) struct Unrecorded {
    tracer: Tracer,
    route: Route,
    /// Present while the model's name is awaited from it.
    request: Option<RequestBody>,
    is_first_chunk: bool,
    in_flight: Option<InFlightGuard>,
}

impl Unrecorded {
    pub(super) fn new(tracer: &Tracer, route: Route, request: Option<RequestBody>) -> Self {
        let mut unrecorded = Self {
            tracer: tracer.clone(),
            route,
            request,
            is_first_chunk: true,
            in_flight: None,
        };
        unrecorded.count();
        unrecorded
    }

    pub(super) fn reads_request(&self) -> bool {
        self.request.is_some()
    }

    fn count(&mut self) {
        let model = self.route.model(self.request.as_ref());
        if let Some(model) = model.filter(|name| !name.is_empty()) {
            self.in_flight = self.tracer.0.in_flight.enter(&model);
            self.request = None;
        }
    }
}

impl Observer for Unrecorded {
    fn request_data(&mut self, chunk: &[u8]) {
        let Some(request) = &mut self.request else {
            return;
        };
        request.push(chunk);
        // A KServe message begins with the name, so its tensors need no copy.
        if std::mem::take(&mut self.is_first_chunk) {
            self.count();
        }
    }

    fn request_end(&mut self) {
        if let Some(request) = &mut self.request {
            request.complete();
            self.count();
        }
        self.request = None;
    }

    fn response_head(&mut self, head: &response::Parts) {
        if let Some(guard) = self.in_flight.as_ref().filter(|_| super::is_success(head)) {
            guard.note_served();
        }
    }

    fn response_data(&mut self, _: &[u8]) {}

    fn response_end(&mut self, _: End, _: Option<&HeaderMap>, _: Timestamp) {
        self.request = None;
        self.in_flight = None;
    }
}
