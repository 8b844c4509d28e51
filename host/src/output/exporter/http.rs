//! OTLP over HTTP.

use std::io::Write;
use std::time::{Duration, SystemTime};

use bytes::{BufMut, Bytes, BytesMut};
use flate2::Compression;
use flate2::write::GzEncoder;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE, DATE, HeaderValue, RETRY_AFTER};
use http::{HeaderMap, Method, Request, response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::client::legacy;
use hyper_util::rt::TokioExecutor;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use prost::Message;
use serde_json::Value as Json;

use super::dispatcher::Exporter;
use super::endpoint;
use super::otlp::{self, Otlp};
use super::result::{ExportResult, Failure, cause};
use crate::config;
use crate::otlp::{Encoding, ExportRequest};
use crate::output::sink::Sink;
use crate::support::{text, tls, url};

const MAX_RESPONSE_BYTES: usize = 64 << 10;
const NOT_OTLP: &str = "(its response is not OTLP)";

struct Client {
    connector: tls::Connector,
    head: Request<()>,
    gzip: bool,
    /// Each body is split off this. Its memory is used again once the request has been sent.
    buffer: BytesMut,
}

pub(in crate::output) fn http(settings: &config::Output) -> Result<Box<dyn Sink>, String> {
    let target = endpoint::http_url(&settings.target, endpoint::TRACES_PATH, settings.exact_url)?;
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
    let destination = url::shown(&target);
    let mut head = Request::new(());
    (*head.method_mut(), *head.uri_mut(), *head.headers_mut()) = (Method::POST, target, headers);
    let client = Client {
        connector,
        head,
        gzip: settings.gzip,
        buffer: BytesMut::new(),
    };
    Ok(Exporter::sink(
        Otlp::new(client, encoding)?,
        destination,
        settings,
    ))
}

impl otlp::Client for Client {
    type Connection = legacy::Client<tls::Connector, Full<Bytes>>;

    fn connect(&self) -> Self::Connection {
        legacy::Client::builder(TokioExecutor::new()).build(self.connector.clone())
    }

    fn export(
        &mut self,
        pool: Self::Connection,
        request: ExportRequest,
    ) -> impl Future<Output = ExportResult> + use<> {
        if self.gzip {
            // Writing to memory cannot fail, and dropping the encoder finishes the stream.
            let mut encoder = GzEncoder::new((&mut self.buffer).writer(), Compression::fast());
            drop(request.parts().try_for_each(|part| encoder.write_all(part)));
        } else {
            self.buffer.reserve(request.len());
            request.write_to(&mut self.buffer);
        }
        let body = self.buffer.split().freeze();
        let request = self.head.clone().map(|()| body.into());
        async move {
            let (head, body) = match pool.request(request).await {
                Ok(response) => response.into_parts(),
                Err(error) if error.is_connect() => {
                    return ExportResult::Failed(Failure::Unavailable(None), text::causes(&error));
                }
                Err(error) => {
                    return ExportResult::Failed(Failure::Ambiguous, text::causes(&error));
                }
            };
            match start_of(body).await {
                Err(error) if head.status.is_success() => {
                    ExportResult::Failed(Failure::Ambiguous, text::causes(&error))
                }
                body => classify(&head, &body.unwrap_or_default()),
            }
        }
    }
}

async fn start_of(mut body: Incoming) -> hyper::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while bytes.len() < MAX_RESPONSE_BYTES
        && let Some(frame) = body.frame().await
    {
        bytes.extend_from_slice(&frame?.into_data().unwrap_or_default());
    }
    Ok(bytes)
}

/// The body is read as its `Content-Type` says, and an empty one needs none.
fn classify(head: &response::Parts, body: &[u8]) -> ExportResult {
    let content_type = header(&head.headers, CONTENT_TYPE).unwrap_or_default();
    let content_type = content_type.to_ascii_lowercase();
    let json = || serde_json::from_slice(body).ok().map(Json::Object);
    let status = format!("HTTP {}", head.status);
    if head.status.is_success() {
        let result = match content_type {
            _ if body.is_empty() => Some(ExportResult::accepted(0, "")),
            name if name.contains("json") => json().map(|json| partial_success(&json)),
            name if name.contains("protobuf") => ExportTraceServiceResponse::decode(body)
                .ok()
                .map(Into::into),
            name if name.contains("html") => Some(ExportResult::Refused(format!(
                "{status} with a web page; check the URL"
            ))),
            _ => None,
        };
        // Home-made receivers respond with a word such as `OK`.
        let warning = || cause(NOT_OTLP.into(), &String::from_utf8_lossy(body));
        return result.unwrap_or_else(|| ExportResult::accepted(0, &warning()));
    }

    let message = match content_type {
        name if name.contains("json") => {
            json().and_then(|json| Some(json["message"].as_str()?.into()))
        }
        name if name.contains("protobuf") => tonic_types::Status::decode(body)
            .ok()
            .map(|status| status.message),
        _ => None,
    };
    let message = message.filter(|message: &String| !message.is_empty());
    let cause = cause(
        status,
        &message.unwrap_or_else(|| String::from_utf8_lossy(body).into()),
    );
    match head.status.as_u16() {
        429 | 502..=504 => {
            ExportResult::Failed(Failure::Unavailable(asked_pause(&head.headers)), cause)
        }
        413 => ExportResult::TooLarge(cause),
        _ => ExportResult::Refused(cause),
    }
}

fn partial_success(response: &Json) -> ExportResult {
    let partial = &response["partialSuccess"];
    let count = partial["rejectedSpans"]
        .to_string()
        .trim_matches('"')
        .parse();
    let message = partial["errorMessage"].as_str().unwrap_or_default();
    ExportResult::accepted(count.unwrap_or(0), message)
}

fn header(headers: &HeaderMap, name: http::HeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

/// `Retry-After` is a number of seconds or a date. A date is on the receiver's clock.
fn asked_pause(headers: &HeaderMap) -> Option<Duration> {
    if let Ok(seconds) = header(headers, RETRY_AFTER)?.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let date = |name| httpdate::parse_http_date(header(headers, name)?).ok();
    let now = date(DATE).unwrap_or_else(SystemTime::now);
    date(RETRY_AFTER)?.duration_since(now).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn classified(status: u16, headers: &[(&str, &str)], body: &str) -> ExportResult {
        let builder = http::Response::builder().status(status);
        let builder = (headers.iter()).fold(builder, |builder, (name, value)| {
            builder.header(*name, *value)
        });
        let head = builder.body(()).unwrap().into_parts().0;
        classify(&head, body.as_bytes())
    }

    #[test]
    fn retry_after_is_seconds_or_a_date_on_the_receivers_clock() {
        for (value, seconds) in [
            ("7", Some(7)),
            ("Sun, 06 Nov 1994 08:49:37 GMT", Some(30)),
            ("Sunday, 06-Nov-94 08:49:37 GMT", Some(30)),
            ("Sun, 06 Nov 1994 08:00:00 GMT", None),
            ("soon", None),
        ] {
            let headers = [
                ("retry-after", value),
                ("date", "Sun, 06 Nov 1994 08:49:07 GMT"),
            ];
            let failure = Failure::Unavailable(seconds.map(Duration::from_secs));
            let expected = ExportResult::Failed(failure, "HTTP 429 Too Many Requests".into());
            assert_eq!(classified(429, &headers, ""), expected, "{value}");
        }
    }

    #[test]
    fn a_body_is_read_as_its_content_type_says_and_never_guessed() {
        let json = r#"{"partialSuccess":{"rejectedSpans":"2"}}"#;
        let protobuf = "\n\x02\x08\x02";
        for (content_type, body, count, is_otlp) in [
            ("Application/JSON", json, 2, true),
            ("application/x-protobuf", protobuf, 2, true),
            ("application/x-protobuf", json, 0, false),
            ("", protobuf, 0, false),
            ("", "", 0, true),
        ] {
            let result = classified(200, &[("content-type", content_type)], body);
            let ExportResult::Accepted { rejected, message } = result else {
                panic!("{result:?}");
            };
            assert_eq!((rejected, message.is_empty()), (count, is_otlp), "{body}");
        }
    }

    #[test]
    fn a_success_with_a_web_page_is_no_delivery() {
        for (content_type, body, accepted) in [
            ("text/html", "", true),
            ("application/json; charset=utf-8", "{}", true),
            ("application/x-protobuf", "\n\0", true),
            ("text/html", "<html>Sign in</html>", false),
            ("text/html", "\n\0", false),
            ("application/json", "[]", true),
            ("text/plain", "OK", true),
        ] {
            let result = classified(200, &[("content-type", content_type)], body);
            let took_all = matches!(result, ExportResult::Accepted { rejected: 0, .. });
            assert_eq!(took_all, accepted, "{result:?}");
        }
    }
}
