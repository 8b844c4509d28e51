//! Which request headers hold credentials. Those are never recorded.

/// `name` is in lower case.
pub(crate) fn is_credential(name: &str) -> bool {
    const ANYWHERE: [&str; 7] = [
        "authorization",
        "cookie",
        "api-key",
        "api_key",
        "apikey",
        "secret",
        "password",
    ];
    const AT_THE_END: [&str; 5] = ["token", "access-key", "subscription-key", "auth-key", "jwt"];
    ANYWHERE.iter().any(|part| name.contains(part))
        || AT_THE_END.iter().any(|part| name.ends_with(part))
}
