//! An OTLP output's URL, headers and certificates.

use http::Uri;
use http::header::{HeaderMap, HeaderValue, USER_AGENT};

use crate::config::{self, env};
use crate::support::{text, tls, url};

/// Appends the signal's path to a base URL that lacks it. With `exact`, a URL that has a path is unchanged.
pub(super) fn http_url(target: &str, signal_path: &str, exact: bool) -> Result<Uri, String> {
    let given = url::parse(target)?;
    let path = given.path().trim_end_matches('/');
    if exact && !path.is_empty() {
        return Ok(given);
    }
    let base = url::shown(&given);
    let base = base.strip_suffix(signal_path).unwrap_or(&base);
    let query = given
        .query()
        .map_or(String::new(), |query| format!("?{query}"));
    url::parse(&format!("{base}{signal_path}{query}"))
}

pub(super) fn connector(
    settings: &config::Output,
    target: &Uri,
    alpn: &[&str],
) -> Result<tls::Connector, String> {
    let identity = match (&settings.client_cert_file, &settings.client_key_file) {
        (Some(certificate), Some(key)) => Some((&**certificate, &**key)),
        (None, None) => None,
        _ => return Err("set both `client_cert_file` and `client_key_file`, or neither".into()),
    };
    let ca = settings.ca_file.as_deref();
    tls::connector(
        target,
        tls::Files { ca, identity },
        alpn,
        settings.timeout.0,
    )
}

/// The headers configured for this output. Errors never include a header's value.
pub(super) fn headers(settings: &config::Output) -> Result<HeaderMap, String> {
    let mut headers = HeaderMap::new();
    let agent = concat!("spanloom/", env!("CARGO_PKG_VERSION"));
    headers.insert(USER_AGENT, HeaderValue::from_static(agent));
    if let Some(variable) = &settings.headers_env {
        let text = env::var(variable)
            .ok_or_else(|| format!("its headers are in {variable}, which is not set; set it"))?;
        headers.extend(env::headers(&text).map_err(|problem| format!("{variable}: {problem}"))?);
    }
    if let Some(path) = &settings.headers_file {
        let text = text::read_file(path).map_err(|error| error.to_string());
        let read = text.and_then(|text| env::header_map(lines(&text)?));
        headers.extend(read.map_err(|problem| format!("{}: {problem}", path.display()))?);
    }
    Ok(headers)
}

/// `Name: value` or `name=value` on each line that is not empty or a comment.
fn lines(text: &str) -> Result<Vec<(String, String)>, String> {
    let lines = text.lines().map(str::trim).zip(1..);
    (lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#')))
        .map(|(line, number)| match line.split_once([':', '=']) {
            Some((name, value)) => Ok((name.trim().into(), value.trim().into())),
            None => Err(format!(
                "line {number} is not a header; write `Name: value`"
            )),
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_base_url_gets_the_path_exactly_once() {
        for (target, exact, expected) in [
            ("http://h:1", false, "http://h:1/v1/traces"),
            ("http://h:1/", false, "http://h:1/v1/traces"),
            ("http://h:1/v1/traces", false, "http://h:1/v1/traces"),
            ("http://h:1/v1/traces/", false, "http://h:1/v1/traces"),
            ("https://h/otlp/?k=v", false, "https://h/otlp/v1/traces?k=v"),
            ("http://h:1/custom", true, "http://h:1/custom"),
            ("http://h:1", true, "http://h:1/v1/traces"),
        ] {
            assert_eq!(http_url(target, "/v1/traces", exact).unwrap(), expected);
        }
    }

    #[test]
    fn a_headers_file_reads_either_way() {
        let read = lines("# keys\r\nAuthorization: Basic YQ==\r\n\r\nx-team = a:b\r\n").unwrap();
        let read: Vec<_> = read
            .iter()
            .map(|(name, value)| (&**name, &**value))
            .collect();
        assert_eq!(read, [("Authorization", "Basic YQ=="), ("x-team", "a:b")]);
        assert_eq!(
            lines("\nhunter2").unwrap_err(),
            "line 2 is not a header; write `Name: value`"
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_headers_file_reads_back(given in prop::collection::vec(("[a-z-]{1,5}", "[!-~]{0,8}"), 0..4), separator in "(: ?| ?= ?)", end in "\r?\n(#.\n|\n)?") {
            let text: String = given.iter().map(|(name, value)| format!("{name}{separator}{value}{end}")).collect();
            prop_assert_eq!(lines(&text), Ok(given));
        }
    }
}
