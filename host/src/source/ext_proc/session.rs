//! The ext-proc conversation about one request. Every message gets a reply that lets the request continue.

use std::sync::Arc;

use http::HeaderMap;
use tonic::Code;

use super::frames::Limit;
use super::messages::{
    BodyModes, BodyMutation, Chunk, CommonResponse, Continue, HeaderMutation, Headers,
    MAX_OVERHEAD, Part, ProcessingRequest, ProcessingResponse, Reply, body_mode,
};
use super::traced::Traced;
use super::{Processor, Untraced};
use crate::SpanContext;
use crate::source::wire::headers;

/// With the value `context` in a stream's metadata, this says that another stream will observe the
/// request.
const ROLE: &str = "spanloom-role";

pub(super) struct Session {
    processor: Arc<Processor>,
    /// The context of the gateway's own span, if the gateway traces.
    gateway_context: Option<SpanContext>,
    only_sets_context: bool,
    /// The gateway waits for no reply.
    is_observing: bool,
    /// The gateway's body modes. `None` until the gateway reports them, unless `ext_proc.full_duplex` is
    /// set.
    modes: Option<BodyModes>,
    tracing: Tracing,
}

enum Tracing {
    NotBegun,
    Open(Box<Traced>),
    Over,
}

impl Session {
    pub(super) fn new(processor: Arc<Processor>, metadata: &HeaderMap) -> Self {
        let full_duplex = BodyModes {
            request: body_mode::FULL_DUPLEX_STREAMED,
            response: body_mode::FULL_DUPLEX_STREAMED,
        };
        Self {
            gateway_context: headers::extract(metadata),
            only_sets_context: metadata.get(ROLE).is_some_and(|role| role == "context"),
            is_observing: false,
            modes: (processor.host.config().ext_proc.full_duplex).then_some(full_duplex),
            tracing: Tracing::NotBegun,
            processor,
        }
    }

    /// Whether the stream can be closed early, because no more replies or tracing are needed.
    pub(super) fn is_done(&self) -> bool {
        let needs_no_replies =
            self.is_observing || (self.only_sets_context && !self.echoes_a_body());
        needs_no_replies && matches!(self.tracing, Tracing::Over)
    }

    pub(super) fn limit(&self) -> Limit<'_> {
        let Processor {
            host,
            echo_budget,
            body_budget,
            ..
        } = &*self.processor;
        // Only its first message says whether a stream must be echoed.
        let may_echo = self.echoes_a_body() || matches!(self.tracing, Tracing::NotBegun);
        Limit {
            bytes: match self.echoes_a_body() {
                true => echo_budget.max(),
                false => (host.config().http.max_body_size.0).saturating_add(MAX_OVERHEAD),
            },
            budget: if may_echo { echo_budget } else { body_budget },
        }
    }

    /// For a message that cannot be read. Returns the status to end the stream with.
    pub(super) fn give_up(&mut self, why: Untraced) -> Code {
        self.stop_tracing(why);
        // Fail the stream, so that a body with a missing chunk is not forwarded as if it were complete.
        if self.echoes_a_body() {
            Code::DataLoss
        } else {
            Code::Ok
        }
    }

    pub(super) fn handle(&mut self, mut message: ProcessingRequest) -> Option<ProcessingResponse> {
        self.is_observing = message.observability_mode;
        self.modes = message.protocol_config.or(self.modes);
        let part = message.part.take()?;
        let tracer = self.processor.layer.0.clone();
        let mutation = tracer.contain(|| self.trace(&part, &message)).flatten();
        (!self.is_observing).then(|| ProcessingResponse {
            reply: Some(self.reply(part, mutation)),
        })
    }

    fn echoes(&self, mode: fn(BodyModes) -> i32) -> bool {
        !self.is_observing && self.modes.map(mode) >= Some(body_mode::FULL_DUPLEX_STREAMED)
    }

    fn echoes_a_body(&self) -> bool {
        self.echoes(|modes| modes.request.max(modes.response))
    }

    fn reply(&self, part: Part, header_mutation: Option<HeaderMutation>) -> Reply {
        let with = |echoed: Option<Chunk>| Continue {
            response: Some(CommonResponse {
                header_mutation,
                body_mutation: echoed.map(|chunk| BodyMutation {
                    streamed_response: Some(chunk),
                }),
            }),
        };
        match part {
            Part::RequestHeaders(_) => Reply::RequestHeaders(with(None)),
            Part::ResponseHeaders(_) => Reply::ResponseHeaders(with(None)),
            Part::RequestBody(chunk) => {
                Reply::RequestBody(with(self.echoes(|modes| modes.request).then_some(chunk)))
            }
            Part::ResponseBody(chunk) => {
                Reply::ResponseBody(with(self.echoes(|modes| modes.response).then_some(chunk)))
            }
            Part::RequestTrailers(_) => Reply::RequestTrailers(()),
            Part::ResponseTrailers(_) => Reply::ResponseTrailers(()),
        }
    }

    fn trace(&mut self, part: &Part, message: &ProcessingRequest) -> Option<HeaderMutation> {
        let result = match (&mut self.tracing, part) {
            (Tracing::Over, _) => return None,
            (Tracing::NotBegun, Part::RequestHeaders(headers)) => self.begin(headers, message),
            // An earlier filter has replied itself, so the request never came this far.
            (Tracing::NotBegun, Part::ResponseHeaders(_)) => {
                self.tracing = Tracing::Over;
                return None;
            }
            (Tracing::NotBegun, _) => Err(Untraced::OutOfOrder),
            (Tracing::Open(traced), part) => traced.follow(part, message),
        };
        let mutation = result.map_err(|why| self.stop_tracing(why)).ok()?;
        // A reply to the response's headers may still give the client its trace id.
        let may_still_reply =
            !self.is_observing && matches!(part, Part::RequestHeaders(_) | Part::RequestBody(_));
        if !may_still_reply && matches!(&self.tracing, Tracing::Open(traced) if traced.is_over()) {
            self.tracing = Tracing::Over;
        }
        mutation
    }

    fn begin(
        &mut self,
        headers: &Headers,
        message: &ProcessingRequest,
    ) -> Result<Option<HeaderMutation>, Untraced> {
        let Processor { layer, parked, .. } = &*self.processor;
        let exchange = match (!self.only_sets_context)
            .then(|| parked.claim(headers))
            .flatten()
        {
            Some(exchange) => exchange,
            None => layer.exchange(super::traced::request_head(
                headers,
                self.gateway_context.as_ref(),
            )?),
        };
        // The reply cannot wait for the body. If sampling needs the body, leave the context unchanged.
        let has_started = !exchange.awaits_body();
        let mutation = headers.mutation_to(exchange.headers(), &["traceparent", "tracestate"]);
        let mutation = mutation.filter(|_| has_started && !self.is_observing);
        if self.only_sets_context {
            self.tracing = Tracing::Over;
            if has_started {
                parked
                    .park(headers, exchange)
                    .inspect_err(|&why| self.processor.count(why))?;
            }
        } else {
            let trace_id_header = self.processor.host.config().http.trace_id_header.clone();
            let traced = Traced::new(exchange, (headers, message), self.modes, trace_id_header);
            self.tracing = Tracing::Open(traced.into());
        }
        Ok(mutation)
    }

    pub(super) fn stop_tracing(&mut self, why: Untraced) {
        match std::mem::replace(&mut self.tracing, Tracing::Over) {
            Tracing::Over => return,
            Tracing::Open(traced) => traced.end_unobserved(),
            Tracing::NotBegun => {}
        }
        self.processor.count(why);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;

    use super::super::messages::{Header, HeaderList};
    use super::*;
    use crate::Host;

    fn headers(pairs: &[(&'static str, &'static str)], end_of_stream: bool) -> Headers {
        let header = |&(key, value): &(&'static str, &'static str)| Header {
            key: key.into(),
            raw_value: value.into(),
            ..Header::default()
        };
        let headers = pairs.iter().map(header).collect();
        Headers {
            map: Some(HeaderList { headers }),
            end_of_stream,
        }
    }

    fn any_part() -> impl Strategy<Value = Part> {
        let chunk = || {
            (any::<Vec<u8>>(), any::<bool>()).prop_map(|(body, end_of_stream)| Chunk {
                body: body.into(),
                end_of_stream,
                ..Chunk::default()
            })
        };
        let path = prop::sample::select(vec![
            "/v1/chat/completions",
            "/v2/models/m/infer",
            "/health",
            "no path",
        ]);
        let status = prop::sample::select(vec!["200", "503", "none"]);
        prop_oneof![
            (path, any::<bool>()).prop_map(|(path, end)| Part::RequestHeaders(headers(
                &[(":method", "POST"), (":path", path), ("bad name", "\n")],
                end
            ))),
            (status, any::<bool>()).prop_map(|(status, end)| Part::ResponseHeaders(headers(
                &[(":status", status)],
                end
            ))),
            chunk().prop_map(Part::RequestBody),
            chunk().prop_map(Part::ResponseBody),
            Just(Part::RequestTrailers(headers(&[], false))),
            Just(Part::ResponseTrailers(headers(
                &[("grpc-status", "13")],
                false
            ))),
        ]
    }

    #[test]
    fn messages_in_any_order_get_their_replies_and_leave_nothing_open() {
        let turn_off =
            |builder: crate::Builder, name| builder.set(&format!("plugins.{name}.enabled"), false);
        let builder = Host::builder().output("otlp-json", "/dev/null");
        let host = ["genai", "triton", "diffusion"]
            .into_iter()
            .fold(builder, turn_off)
            .build()
            .unwrap();
        let processor = Processor::new(&host);
        proptest!(crate::seeded(), |(parts in prop::collection::vec(any_part(), 0..8), mode in 0..5, observes in any::<bool>())| {
            let mut session = Session::new(processor.clone(), &HeaderMap::new());
            for part in parts {
                let response = session.handle(ProcessingRequest {
                    part: Some(part.clone()),
                    observability_mode: observes,
                    protocol_config: Some(BodyModes { request: mode, response: mode }),
                    ..ProcessingRequest::default()
                });
                match (part, response.and_then(|response| response.reply)) {
                    (_, None) => prop_assert!(observes),
                    (Part::RequestBody(sent), Some(Reply::RequestBody(reply)))
                    | (Part::ResponseBody(sent), Some(Reply::ResponseBody(reply))) => {
                        let echoed = reply.response.unwrap().body_mutation.and_then(|body| body.streamed_response);
                        prop_assert_eq!(echoed, (mode == body_mode::FULL_DUPLEX_STREAMED).then_some(sent));
                    }
                    (Part::RequestHeaders(_), Some(Reply::RequestHeaders(_)))
                    | (Part::ResponseHeaders(_), Some(Reply::ResponseHeaders(_)))
                    | (Part::RequestTrailers(_), Some(Reply::RequestTrailers(())))
                    | (Part::ResponseTrailers(_), Some(Reply::ResponseTrailers(()))) => prop_assert!(!observes),
                    (part, reply) => prop_assert!(false, "{part:?} got {reply:?}"),
                }
            }
        });
        host.flush(Duration::MAX).unwrap();
        let stats = host.stats();
        assert_eq!(
            (stats.open, stats.panics, stats.outputs[0].delivered),
            (0, 0, stats.sampled)
        );
        assert!(
            stats.sampled > 0
                && stats
                    .untraced_streams
                    .keys()
                    .eq(&["malformed", "out_of_order"])
        );
    }
}
