//! The URLs of upstreams and collectors.

use http::Uri;

/// Parses an `http` or `https` URL. Errors never quote a part that may hold a credential.
pub(crate) fn parse(text: &str) -> Result<Uri, String> {
    let text = text.trim();
    let rest = text.split_once("://").map_or(text, |(_, rest)| rest);
    if rest.split('?').next().is_some_and(|s| s.contains('@')) {
        return Err("the URL has a user name or password; send credentials as headers".into());
    }
    let shown = text.split('?').next().unwrap_or_default();
    if !text.contains("://") {
        return Err(format!(
            "`{shown}` has no scheme; write `http://{shown}` or `https://{shown}`"
        ));
    }
    let uri: Uri = (text.parse()).map_err(|error| format!("`{shown}` is not a URL: {error}"))?;
    let (Some("http" | "https"), Some(authority)) = (uri.scheme_str(), uri.authority()) else {
        return Err(format!("`{shown}` must begin with `http://` or `https://`"));
    };
    if authority.host().is_empty()
        || (authority.as_str() != authority.host() && authority.port_u16().is_none())
    {
        return Err(format!(
            "`{shown}` needs a host, and a port below 65536 if it has one"
        ));
    }
    Ok(uri)
}

/// Like `parse`, but also accepts `grpc://` and `grpcs://`, which the inference engines' guides use.
pub(crate) fn parse_grpc(text: &str) -> Result<Uri, String> {
    match text.trim().split_once("://") {
        Some(("grpc", rest)) => parse(&format!("http://{rest}")),
        Some(("grpcs", rest)) => parse(&format!("https://{rest}")),
        _ => parse(text),
    }
}

/// The URL for a message: without its query, which may hold a key.
pub(crate) fn shown(uri: &Uri) -> String {
    let text = uri.to_string();
    let text = text.split('?').next().unwrap_or_default();
    text.trim_end_matches('/').into()
}

pub(crate) fn is_https(uri: &Uri) -> bool {
    uri.scheme_str() == Some("https")
}

/// The host, without the brackets around an IPv6 address.
pub(crate) fn host(uri: &Uri) -> &str {
    uri.host().unwrap_or_default().trim_matches(['[', ']'])
}

pub(crate) fn port(uri: &Uri) -> u16 {
    uri.port_u16()
        .unwrap_or(if is_https(uri) { 443 } else { 80 })
}

/// Whether `uri` points to `own`, a listener of this process. Host names are not resolved: only IP
/// addresses and `localhost` can match.
pub(crate) fn is_address(uri: &Uri, own: std::net::SocketAddr) -> bool {
    let host = host(uri);
    let same_host = match host.parse::<std::net::IpAddr>() {
        Ok(ip) => {
            ip == own.ip() || ip.is_unspecified() || (ip.is_loopback() && own.ip().is_unspecified())
        }
        Err(_) => {
            host.eq_ignore_ascii_case("localhost")
                && (own.ip().is_loopback() || own.ip().is_unspecified())
        }
    };
    same_host && port(uri) == own.port()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn errors_name_the_fix_and_no_credential() {
        for (url, expected) in [
            ("localhost:4317", "write `http://localhost:4317`"),
            (
                "grpc://localhost:4317?key=hunter2",
                "must begin with `http://`",
            ),
            ("http://me:hunter2@localhost", "send credentials as headers"),
            (
                "http://me:a/hunter2@localhost",
                "send credentials as headers",
            ),
            ("http://localhost:70000", "port below 65536"),
            ("http://local host/?key=hunter2", "is not a URL"),
        ] {
            let error = parse(url).unwrap_err();
            assert!(
                error.contains(expected) && !error.contains("hunter2"),
                "{error}"
            );
        }
        assert_eq!(
            shown(&parse("http://[::1]:80/a/?key=hunter2").unwrap()),
            "http://[::1]:80/a"
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_password_or_query_is_shown(text in "(https?://|ftp://|)(u:hunter2@)?(h|\\[::1]|é|)(:[0-9]{0,6})?(/[a/]{0,3})?(\\?k=hunter2)?") {
            let said = parse(&text).map_or_else(|problem| problem, |uri| shown(&uri));
            prop_assert!(!said.contains("hunter2"), "{}", said);
        }
    }
}
