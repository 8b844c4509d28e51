//! OTLP over HTTP.

use std::io::Read;
use std::time::Duration;

use bytes::Bytes;
use flate2::Compression;
use flate2::read::GzEncoder;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use http::{Method, Request};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::client::legacy;
use hyper_util::rt::TokioExecutor;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use prost::Message;

use super::courier::refusal;
use super::{Courier, Otlp, Sink, Transport, Verdict, endpoint};
use crate::config;
use crate::otlp::{Encoding, RpcStatus, Run};
use crate::support::{text, tls, url};

const MAX_ANSWER_BYTES: usize = 64 << 10;

struct Client {
    connector: tls::Connector,
    /// A try that times out takes it along, since its connection may have gone silent for good.
    http: Option<legacy::Client<tls::Connector, Full<Bytes>>>,
    head: Request<()>,
    encoding: Encoding,
    gzip: bool,
}

pub(in crate::output) fn http(settings: &config::Output) -> Result<Box<dyn Sink>, String> {
    let target = endpoint::http_url(&settings.target, settings.exact_url)?;
    let connector = endpoint::connector(settings, &target, &["h2", "http/1.1"])?;
    let (encoding, content_type) = match settings.json {
        true => (Encoding::Json, "application/json"),
        false => (Encoding::Protobuf, "application/x-protobuf"),
    };
    let mut headers = endpoint::headers(settings)?;
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    if settings.gzip {
        headers.insert(CONTENT_ENCODING, HeaderValue::from_static("gzip"));
    }
    let courier = Courier::new(url::shown(&target), settings.timeout.0)?;
    let mut head = Request::new(());
    (*head.method_mut(), *head.uri_mut(), *head.headers_mut()) = (Method::POST, target, headers);
    let transport = Client {
        connector,
        http: None,
        head,
        encoding,
        gzip: settings.gzip,
    };
    Ok(Box::new(Otlp {
        transport,
        encoding,
        courier,
    }))
}

impl Transport for Client {
    type Request = Request<Full<Bytes>>;

    fn prepare(&self, runs: &[&Run]) -> Self::Request {
        let mut body = self.encoding.body(runs);
        if self.gzip {
            let plain = std::mem::take(&mut body);
            // Reading from memory cannot fail.
            drop(GzEncoder::new(&*plain, Compression::fast()).read_to_end(&mut body));
        }
        self.head.clone().map(|()| body.into())
    }

    async fn send(&mut self, request: &Self::Request) -> Verdict {
        let connect =
            || legacy::Client::builder(TokioExecutor::new()).build(self.connector.clone());
        let http = self.http.take().unwrap_or_else(connect);
        let verdict = match http.request(request.clone()).await {
            Ok(answer) => {
                let (head, body) = answer.into_parts();
                let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await;
                judge(&head, &body.map(|body| body.to_bytes()).unwrap_or_default())
            }
            Err(error) => Verdict::Later(text::causes(&error), None),
        };
        self.http = Some(http);
        verdict
    }
}

fn judge(head: &http::response::Parts, body: &[u8]) -> Verdict {
    let json = serde_json::from_slice::<serde_json::Value>(body).ok();
    if head.status.is_success() {
        let Some(json) = json else {
            return (ExportTraceServiceResponse::decode(body).unwrap_or_default()).into();
        };
        let partial = &json["partialSuccess"];
        let count = partial["rejectedSpans"]
            .to_string()
            .trim_matches('"')
            .parse();
        let reason = partial["errorMessage"].as_str().unwrap_or_default();
        return Verdict::of_success(count.unwrap_or(0), reason);
    }

    let message = (json.and_then(|json| Some(json.get("message")?.as_str()?.to_owned())))
        .or_else(|| Some(RpcStatus::decode(body).ok()?.message).filter(|text| !text.is_empty()))
        .unwrap_or_else(|| String::from_utf8_lossy(body).into());
    let cause = refusal(format!("HTTP {}", head.status), &message);
    let asked = (head.headers.get(RETRY_AFTER)).and_then(|value| value.to_str().ok()?.parse().ok());
    match head.status.as_u16() {
        429 | 502..=504 => Verdict::Later(cause, asked.map(Duration::from_secs)),
        413 => Verdict::too_large(&cause),
        _ => Verdict::Never(cause),
    }
}
