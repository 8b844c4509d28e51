//! Which request headers hold credentials. Those are never recorded.

/// What stands in the place of one.
pub(crate) const REDACTED: &str = "[redacted]";

/// `name` is in lower case.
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
        // A browser can set no other header on a WebSocket, so keys travel in this one.
        "sec-websocket-protocol",
    ];
    ANYWHERE.iter().any(|part| name.contains(part))
        || (AT_THE_END.iter().any(|part| name.ends_with(part))
            && !name.ends_with("idempotency-key"))
}

/// Whether a value says itself that it is a credential, whatever its header is called.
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
}
