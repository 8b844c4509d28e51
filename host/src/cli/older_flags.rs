//! Triton's flags from before `--trace-config`, which people still have in their scripts.

use std::ffi::OsString;

/// Each flag, and its key in `--trace-config`.
const FLAGS: [(&str, &str); 5] = [
    ("--trace-file", "triton,file"),
    ("--trace-level", "level"),
    ("--trace-rate", "rate"),
    ("--trace-count", "count"),
    ("--trace-log-frequency", "triton,log-frequency"),
];

/// If `arguments` has any of these flags, returns an error message with their `--trace-config` equivalents.
pub(super) fn refusal(arguments: &[OsString]) -> Option<String> {
    let words = arguments.iter().map(|argument| argument.to_string_lossy());
    let words: Vec<_> = words.take_while(|word| word != "--").collect();
    let translate = |index: usize| {
        let next = words.get(index + 1).filter(|next| !next.starts_with("--"));
        let (flag, value) = (words[index].split_once('='))
            .unwrap_or((&words[index], next.map_or("VALUE", |next| next)));
        let (flag, key) = FLAGS.into_iter().find(|&(known, _)| known == flag)?;
        Some((flag, format!("--trace-config {key}={value}")))
    };
    let (flags, forms): (Vec<_>, Vec<_>) = (0..words.len()).filter_map(translate).unzip();
    let first = flags.first()?;
    Some(format!(
        "{first} is one of Triton's older flags; write {}",
        forms.join(" ")
    ))
}
