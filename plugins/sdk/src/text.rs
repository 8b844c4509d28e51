//! Helpers for formatters with human-readable output.

/// Makes a trace's text safe for a terminal, and truncates it after `max_chars`.
///
/// Names and values come from clients, so this escapes everything that a terminal would interpret: control
/// characters, line separators and changes of writing direction.
pub fn printable(text: &str, max_chars: usize) -> String {
    let mut out = String::new();
    for (count, c) in text.chars().enumerate() {
        if count == max_chars {
            out.push('…');
            break;
        }
        let layout = matches!(
            c,
            '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
        );
        if layout || c.is_control() {
            out.extend(c.escape_default());
        } else {
            out.push(c);
        }
    }
    out
}

/// Formats a duration in a suitable unit, such as `391.5 ms`.
pub fn duration(seconds: f64) -> String {
    match seconds {
        ..0.000_999_95 => format!("{:.1} µs", seconds * 1e6),
        ..0.999_95 => format!("{:.1} ms", seconds * 1e3),
        ..999.995 => format!("{seconds:.2} s"),
        _ => format!("{seconds:.0} s"),
    }
}
