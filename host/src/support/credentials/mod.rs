//! Recognises credentials by name. Their values are never recorded.

mod in_text;

pub(crate) use in_text::{find_in, redact};

/// The text that replaces a credential.
pub(crate) const REDACTED: &str = "[redacted]";

/// Whether a header, or a similar field, holds a credential. `name` must be in lower case.
pub(crate) fn is_credential(name: &str) -> bool {
    const ANYWHERE: [&str; 10] = [
        "authorization",
        "authentication",
        "credential",
        "cookie",
        "api-key",
        "api_key",
        "apikey",
        "secret",
        "password",
        "jwt",
    ];
    const AT_THE_END: [&str; 5] = [
        "token",
        "auth",
        "-key",
        "_key",
        // This is the only header that a browser lets a page set on a WebSocket, so it often carries keys.
        "sec-websocket-protocol",
    ];
    ANYWHERE.iter().any(|part| name.contains(part))
        || (AT_THE_END.iter().any(|part| name.ends_with(part))
            && !name.ends_with("idempotency-key"))
}

/// Whether an attribute or an object member holds a credential. Ignores the case of `name`.
///
/// Outside headers, most names that end in `_key` or `token` are not credentials, so this matches fewer
/// names than [`is_credential`]. It defers to that function only for header-style names, which contain a
/// `-`.
pub(crate) fn is_credential_member(name: &str) -> bool {
    const ENDINGS: [&str; 21] = [
        "access_key",
        "access_token",
        "accesstoken",
        "api_key",
        "api_token",
        "apikey",
        "auth_token",
        "authorization",
        "authorization_token",
        "authtoken",
        "bearer_token",
        "cookie",
        "hf_token",
        "id_token",
        "password",
        "private_key",
        "refresh_token",
        "refreshtoken",
        "secret",
        "secret_key",
        "session_token",
    ];
    if name.contains('-') {
        return is_credential(&name.to_ascii_lowercase());
    }
    let ends_with = |ending: &&str| {
        let start = name.len().checked_sub(ending.len());
        start.is_some_and(|start| name.as_bytes()[start..].eq_ignore_ascii_case(ending.as_bytes()))
    };
    // In capitals it is an environment variable, such as `GITHUB_TOKEN`, and not a tokenizer's token.
    name.ends_with("_TOKEN") || ENDINGS.iter().any(ends_with)
}

/// Whether a dotted key, such as `http.request.header.authorization` or `llm.api_key`, names a credential.
pub(crate) fn is_credential_key(key: &str) -> bool {
    let (namespace, name) = key.rsplit_once('.').unwrap_or(("", key));
    let is_header = ["header", "headers", "request.metadata", "response.metadata"]
        .iter()
        .any(|ending| namespace.ends_with(ending));
    if is_header {
        is_credential(&name.to_ascii_lowercase())
    } else {
        is_credential_member(name)
    }
}

/// Whether a value starts with `Bearer` or `Basic`, which makes it a credential under any header name.
pub(crate) fn has_scheme(value: &[u8]) -> bool {
    ["bearer ", "basic "].iter().any(|scheme| {
        (value.get(..scheme.len()))
            .is_some_and(|start| start.eq_ignore_ascii_case(scheme.as_bytes()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gateways_names_for_a_credential_are_known() {
        for name in [
            "x-goog-api-key",
            "x-portkey-virtual-key",
            "x-litellm-key",
            "helicone-auth",
            "ocp-apim-subscription-key",
            "cf-access-jwt-assertion",
            "x-amz-security-token",
            "sec-websocket-protocol",
        ] {
            assert!(is_credential(name), "{name}");
        }
        for name in ["x-user-id", "x-author", "idempotency-key", "x-max-tokens"] {
            assert!(!is_credential(name), "{name}");
        }
    }

    #[test]
    fn outside_headers_a_key_or_a_token_is_no_credential_by_itself() {
        for key in [
            "http.request.header.x_litellm_key",
            "http.response.header.set-cookie",
            "rpc.grpc.request.metadata.token",
            "ai.request.headers.Authorization",
            "llm.apiKey",
            "password",
        ] {
            assert!(is_credential_key(key), "{key}");
        }
        for key in [
            "messaging.rabbitmq.destination.routing_key",
            "tokenizer.eos_token",
            "http.request.header.x-user-id",
        ] {
            assert!(!is_credential_key(key), "{key}");
        }
    }
}
