//! Classifies a receiver's HTTP or gRPC response.

use std::time::{Duration, SystemTime};

use http::header::{CONTENT_TYPE, DATE, RETRY_AFTER};
use http::{HeaderMap, response};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use prost::Message;
use serde_json::Value as Json;
use tonic::{Code, Status};
use tonic_types::StatusExt;

use super::result::{ExportResult, Failure, cause};
use crate::codec::grpc;

const NOT_OTLP: &str = "(its response is not OTLP)";

/// The codes that OTLP says to retry.
const RETRYABLE: [Code; 6] = [
    Code::Cancelled,
    Code::DeadlineExceeded,
    Code::Aborted,
    Code::OutOfRange,
    Code::Unavailable,
    Code::DataLoss,
];

/// The phrases with which gRPC in Go and C++, in Java, and in Rust reports a message over the size limit.
const TOO_LARGE: [&str; 3] = ["larger than max", "exceeds maximum size", "too large"];

/// Decodes every response as a trace response, since all three signals use the same protobuf fields.
pub(super) fn of_grpc(
    head: &response::Parts,
    body: &[u8],
    trailers: Option<&HeaderMap>,
) -> ExportResult {
    match Status::from_header_map(trailers.unwrap_or(&head.headers)) {
        Some(status) if status.code() == Code::Ok => {
            let message = grpc::unframe(body).map(|frame| frame.message);
            ExportTraceServiceResponse::decode(message.unwrap_or_default())
                .unwrap_or_default()
                .into()
        }
        Some(status) => of_status(&status),
        None if head.status.is_success() => ExportResult::Refused(format!(
            "HTTP {} with no gRPC status; check the URL",
            head.status
        )),
        // A gateway in front of the receiver speaks HTTP.
        None => of_http(head, body),
    }
}

fn of_status(status: &Status) -> ExportResult {
    let cause = cause(format!("gRPC status {:?}", status.code()), status.message());
    let is_too_large = TOO_LARGE
        .iter()
        .any(|words| status.message().contains(words));
    let asked_pause = (status.get_details_retry_info()).and_then(|info| info.retry_delay);
    match (status.code(), asked_pause) {
        (Code::ResourceExhausted | Code::OutOfRange, _) if is_too_large => {
            ExportResult::TooLarge(cause)
        }
        // OTLP says not to retry this, but receivers that are only short of memory send it too.
        (Code::ResourceExhausted, None) => ExportResult::Failed(Failure::Ambiguous, cause),
        (code, pause) if code == Code::ResourceExhausted || RETRYABLE.contains(&code) => {
            ExportResult::Failed(Failure::Unavailable(pause), cause)
        }
        (Code::InvalidArgument, _) => ExportResult::Invalid(cause),
        _ => ExportResult::Refused(cause),
    }
}

/// The body is decoded according to its `Content-Type`. An empty body needs no `Content-Type`.
pub(super) fn of_http(head: &response::Parts, body: &[u8]) -> ExportResult {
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
        400 | 422 => ExportResult::Invalid(cause),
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
        of_http(&head, body.as_bytes())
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

    #[test]
    fn a_receivers_delay_and_words_are_taken_up() {
        let details = tonic_types::ErrorDetails::with_retry_info(Some(Duration::new(2, 500)));
        let status = Status::with_error_details(Code::Unavailable, "busy", details);
        let ExportResult::Failed(Failure::Unavailable(pause), cause) = of_status(&status) else {
            panic!("it is not tried again");
        };
        assert_eq!(
            (&*cause, pause),
            ("gRPC status Unavailable: busy", Some(Duration::new(2, 500)))
        );
    }
}
