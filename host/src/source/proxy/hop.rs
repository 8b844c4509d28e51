//! Hop-by-hop headers, which a proxy must not forward (RFC 9110, 7.6.1).

use http::header::{self, HeaderMap, HeaderName, HeaderValue};

static HOP_BY_HOP: [HeaderName; 8] = [
    header::CONNECTION,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
    header::PROXY_AUTHENTICATE,
    header::PROXY_AUTHORIZATION,
    header::TE,
    header::TRANSFER_ENCODING,
    header::UPGRADE,
];

fn tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    let values = headers
        .get_all(name)
        .into_iter()
        .filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).map(str::trim)
}

fn has_token(headers: &HeaderMap, name: HeaderName, token: &str) -> bool {
    tokens(headers, name).any(|found| found.eq_ignore_ascii_case(token))
}

/// Whether the request is a protocol upgrade, such as to WebSocket. Upgrades to `h2c` are ignored: Java's
/// client offers one with every request, and the upgraded traffic could not be traced.
pub(super) fn wants_upgrade(headers: &HeaderMap) -> bool {
    has_token(headers, header::CONNECTION, "upgrade")
        && headers.contains_key(header::UPGRADE)
        && !has_token(headers, header::UPGRADE, "h2c")
}

pub(super) fn strip(headers: &mut HeaderMap, upgrading: bool) {
    // Most messages have no hop-by-hop header, and scanning their names is cheaper than hashing ours.
    if !headers.keys().any(|name| HOP_BY_HOP.contains(name)) {
        return;
    }
    // gRPC servers require `TE: trailers`, so it is kept.
    let trailers = has_token(headers, header::TE, "trailers");
    let upgrade = headers.get(header::UPGRADE).filter(|_| upgrading).cloned();
    let named: Vec<HeaderName> = tokens(headers, header::CONNECTION)
        .filter_map(|t| t.parse().ok())
        .collect();
    for name in named.iter().chain(&HOP_BY_HOP) {
        headers.remove(name);
    }
    if trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }
    if let Some(protocol) = upgrade {
        headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(header::UPGRADE, protocol);
    }
}

/// HTTP/2 may split the cookies over many headers, and HTTP/1.1 allows one.
pub(super) fn join_cookies(headers: &mut HeaderMap) {
    let cookies: Vec<_> = headers
        .get_all(header::COOKIE)
        .iter()
        .map(HeaderValue::as_bytes)
        .collect();
    if cookies.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
    {
        headers.insert(header::COOKIE, joined);
    }
}
