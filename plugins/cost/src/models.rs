//! The names that a model may be priced under.

/// Providers that are inference engines. Their models are self-hosted, whatever they are named.
const ENGINES: [&str; 3] = ["vllm", "sglang", "tensorrt_llm"];
/// Substrings of the names of models that only cloud providers serve.
const CLOUD_FAMILIES: [&str; 8] = [
    "claude",
    "gemini",
    "gpt-",
    "grok",
    "nova-",
    "sonar",
    "whisper-1",
    "text-embedding-",
];

/// The names as given, followed by the same names without their date suffixes.
pub(crate) fn names(models: &[Option<&str>; 2]) -> Vec<String> {
    let given = models.iter().flatten().copied();
    let mut names = Vec::from_iter(
        given
            .clone()
            .chain(given.filter_map(undated))
            .map(String::from),
    );
    names.dedup();
    names
}

fn undated(model: &str) -> Option<&str> {
    ["-20000000", "@20000000", "-2000-00-00"]
        .into_iter()
        .find_map(|pattern| {
            let (name, end) = model.split_at_checked(model.len().checked_sub(pattern.len())?)?;
            let fits = |(found, wanted): (u8, u8)| {
                if wanted == b'0' {
                    found.is_ascii_digit()
                } else {
                    found == wanted
                }
            };
            end.bytes().zip(pattern.bytes()).all(fits).then_some(name)
        })
}

/// Whether the catalogue is worth loading for a model whose provider is not known to be a cloud, as
/// behind a gateway.
pub(crate) fn may_be_listed(names: &[String], provider: Option<&str>) -> bool {
    let is_of_a_cloud = |name: &String| {
        let name = name.to_lowercase();
        let is_reasoning_model = matches!(
            name.as_bytes(),
            [b'o', b'1'..=b'9'] | [b'o', b'1'..=b'9', b'-', ..]
        );
        is_reasoning_model
            || (CLOUD_FAMILIES.iter().any(|family| name.contains(family))
                && !name.contains("gpt-oss"))
    };
    provider.is_none_or(|provider| !ENGINES.contains(&provider)) && names.iter().any(is_of_a_cloud)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_date_at_the_end_is_taken_off() {
        for name in ["m-4-20260301", "m-4@20260301", "m-4-2026-03-01"] {
            assert_eq!(undated(name), Some("m-4"));
        }
        for name in [
            "m-70b",
            "m-0613",
            "m-20260301-mini",
            "ééééé-2026",
            "m-12345678",
        ] {
            assert_eq!(undated(name), None);
        }
    }
}
