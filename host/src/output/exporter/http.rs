//! OTLP over HTTP.

use std::io::Read;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use flate2::Compression;
use flate2::read::GzEncoder;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE, DATE, HeaderValue, RETRY_AFTER};
use http::{HeaderMap, Method, Request, response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::client::legacy;
use hyper_util::rt::TokioExecutor;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use prost::Message;
use serde_json::{Map, Value as Json};

use super::dispatcher::Exporter;
use super::otlp::{self, Otlp};
use super::verdict::{Failure, Verdict, cause};
use super::{Sink, endpoint};
use crate::config;
use crate::otlp::{Encoding, RpcStatus};
use crate::support::{text, tls, url};

const MAX_RESPONSE_BYTES: usize = 64 << 10;
const NOT_OTLP: &str = "(its answer is not OTLP)";

struct Client {
    connector: tls::Connector,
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
    let destination = url::shown(&target);
    let mut head = Request::new(());
    (*head.method_mut(), *head.uri_mut(), *head.headers_mut()) = (Method::POST, target, headers);
    let client = Client {
        connector,
        head,
        encoding,
        gzip: settings.gzip,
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
        &self,
        pool: Self::Connection,
        mut body: Vec<u8>,
    ) -> impl Future<Output = Verdict> + 'static {
        if self.gzip {
            let plain = std::mem::take(&mut body);
            // Reading from memory cannot fail.
            drop(GzEncoder::new(&*plain, Compression::fast()).read_to_end(&mut body));
        }
        let (request, encoding) = (self.head.clone().map(|()| body.into()), self.encoding);
        async move {
            let (head, body) = match pool.request(request).await {
                Ok(response) => response.into_parts(),
                Err(error) if error.is_connect() => {
                    return Verdict::Failed(Failure::Unavailable(None), text::causes(&error));
                }
                Err(error) => return Verdict::Failed(Failure::Ambiguous, text::causes(&error)),
            };
            match start_of(body).await {
                Err(error) if head.status.is_success() => {
                    Verdict::Failed(Failure::Ambiguous, text::causes(&error))
                }
                body => judge(&head, &body.unwrap_or_default(), encoding),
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

/// `sent` is the encoding of the request, which OTLP asks the response to have too.
fn judge(head: &response::Parts, body: &[u8], sent: Encoding) -> Verdict {
    let content_type = header(&head.headers, CONTENT_TYPE).map(str::to_ascii_lowercase);
    let encoding = match content_type.as_deref() {
        Some(name) if name.contains("json") => Some(Encoding::Json),
        Some(name) if name.contains("protobuf") => Some(Encoding::Protobuf),
        Some(name) if name.contains("html") => None,
        _ => Some(sent),
    };
    let json = || {
        serde_json::from_slice::<Map<_, _>>(body)
            .ok()
            .map(Json::Object)
    };
    let status = format!("HTTP {}", head.status);
    if head.status.is_success() {
        let verdict = match encoding {
            _ if body.is_empty() => Some(Verdict::accepted(0, "")),
            Some(Encoding::Json) => json().map(|json| partial_success(&json)),
            Some(Encoding::Protobuf) => ExportTraceServiceResponse::decode(body)
                .ok()
                .map(Into::into),
            None => None,
        };
        // Home-made receivers answer with a word such as `OK`.
        return verdict.unwrap_or_else(|| {
            match encoding.is_none() || body.trim_ascii_start().starts_with(b"<") {
                true => Verdict::Refused(format!("{status} with a web page; check the URL")),
                false => {
                    Verdict::accepted(0, &cause(NOT_OTLP.into(), &String::from_utf8_lossy(body)))
                }
            }
        });
    }

    let message = match encoding {
        Some(Encoding::Json) => json().and_then(|json| Some(json["message"].as_str()?.into())),
        Some(Encoding::Protobuf) => RpcStatus::decode(body).ok().map(|status| status.message),
        None => None,
    };
    let message = message.filter(|message: &String| !message.is_empty());
    let cause = cause(
        status,
        &message.unwrap_or_else(|| String::from_utf8_lossy(body).into()),
    );
    match head.status.as_u16() {
        429 | 502..=504 => Verdict::Failed(Failure::Unavailable(asked_pause(&head.headers)), cause),
        413 => Verdict::TooLarge(cause),
        _ => Verdict::Refused(cause),
    }
}

fn partial_success(response: &Json) -> Verdict {
    let partial = &response["partialSuccess"];
    let count = partial["rejectedSpans"]
        .to_string()
        .trim_matches('"')
        .parse();
    let message = partial["errorMessage"].as_str().unwrap_or_default();
    Verdict::accepted(count.unwrap_or(0), message)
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

    fn judged(status: u16, headers: &[(&str, &str)], body: &str) -> Verdict {
        let builder = http::Response::builder().status(status);
        let builder = (headers.iter()).fold(builder, |builder, (name, value)| {
            builder.header(*name, *value)
        });
        let head = builder.body(()).unwrap().into_parts().0;
        judge(&head, body.as_bytes(), Encoding::Protobuf)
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
            let expected = Verdict::Failed(failure, "HTTP 429 Too Many Requests".into());
            assert_eq!(judged(429, &headers, ""), expected, "{value}");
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
            ("text/plain", "<html>Sign in</html>", false),
            ("application/json", "<html>", false),
            ("application/json", "[]", true),
            ("text/plain", "OK", true),
        ] {
            let verdict = judged(200, &[("content-type", content_type)], body);
            let took_all = matches!(verdict, Verdict::Accepted { rejected: 0, .. });
            assert_eq!(took_all, accepted, "{verdict:?}");
        }
    }
}
