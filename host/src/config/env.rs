//! Reads environment variables.

use http::{HeaderMap, HeaderName, HeaderValue};

/// An empty variable is an unset one.
pub(crate) fn var(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?;
    Some(value.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}

/// Reads `key=value,key=value`, with percent-encoded values. An error quotes nothing, since the
/// values may be secrets.
pub(crate) fn pairs(text: &str) -> Result<Vec<(String, String)>, String> {
    let items = text.split(',').filter(|item| !item.trim().is_empty());
    (items.zip(1..))
        .map(|(item, number)| {
            let (key, value) = (item.split_once('='))
                .ok_or_else(|| format!("item {number} has no `=`; write `key=value,key=value`"))?;
            let value = percent_encoding::percent_decode_str(value.trim()).decode_utf8_lossy();
            Ok((key.trim().into(), value.into()))
        })
        .collect()
}

/// The same, for HTTP headers.
pub(crate) fn headers(text: &str) -> Result<HeaderMap, String> {
    header_map(pairs(text)?)
}

/// No error quotes a value.
pub(crate) fn header_map(pairs: Vec<(String, String)>) -> Result<HeaderMap, String> {
    let mut headers = HeaderMap::new();
    for ((name, value), number) in pairs.into_iter().zip(1..) {
        let (Ok(name), Ok(mut value)) = (HeaderName::try_from(name), HeaderValue::try_from(value))
        else {
            return Err(format!(
                "header {number} has a character that HTTP does not allow; remove it"
            ));
        };
        value.set_sensitive(true);
        headers.insert(name, value);
    }
    Ok(headers)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn encoded_pairs_read_back(given in prop::collection::vec(("[a-z.-]{1,5}", "\\PC{0,8}"), 0..4)) {
            let encode = |text| percent_encoding::utf8_percent_encode(text, percent_encoding::NON_ALPHANUMERIC);
            let text: String = given.iter().map(|(key, value)| format!(" {key} = {},", encode(value))).collect();
            prop_assert_eq!(pairs(&text), Ok(given.clone()));
        }
    }
}
