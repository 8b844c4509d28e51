//! Text for a terminal: safe to print, measured in columns, and coloured.

pub(crate) use spanloom_plugin::text::duration;
use unicode_width::UnicodeWidthChar;

/// A note is truncated after this many characters.
const MAX_CHARS: usize = 600;

#[derive(Clone, Copy)]
pub(crate) enum Style {
    Plain,
    Bold,
    Dim,
    Bar,
    Warning,
    Error,
}

/// Colours text, if the output supports colours.
#[derive(Clone, Copy)]
pub(crate) struct Paint(pub(crate) bool);

impl Paint {
    pub(crate) fn with(self, style: Style, text: &str) -> String {
        let code = match style {
            Style::Plain => return text.into(),
            _ if !self.0 || text.is_empty() => return text.into(),
            Style::Bold => 1,
            Style::Dim => 2,
            Style::Error => 31,
            Style::Warning => 33,
            Style::Bar => 36,
        };
        format!("\x1b[{code}m{text}\x1b[0m")
    }
}

/// All text from a trace goes through here.
pub(crate) fn printable(text: &str) -> String {
    spanloom_plugin::text::printable(text, MAX_CHARS)
}

pub(crate) fn width(text: &str) -> usize {
    text.chars().filter_map(UnicodeWidthChar::width).sum()
}

/// The longest prefix of `text` that fits in `columns`.
fn head(text: &str, columns: usize) -> &str {
    let mut used = 0;
    let end = text.char_indices().find(|&(_, c)| {
        used += c.width().unwrap_or(0);
        used > columns
    });
    end.map_or(text, |(end, _)| &text[..end])
}

/// Pads or truncates `text` to `columns`.
pub(crate) fn fit(text: &str, columns: usize) -> String {
    let truncated = match width(text) > columns {
        true => format!("{}…", head(text, columns.saturating_sub(1))),
        false => text.into(),
    };
    let padding = columns.saturating_sub(width(&truncated));
    truncated + &" ".repeat(padding)
}

/// Breaks `text` into lines of `columns`, between the parts of a note if it can, else at a space.
pub(crate) fn wrap(mut text: &str, columns: usize) -> Vec<String> {
    let columns = columns.max(16);
    let mut lines = Vec::new();
    while width(text) > columns {
        let most = head(text, columns);
        let (end, gap) = [" · ", " "]
            .iter()
            .find_map(|gap| Some((most.rfind(gap).filter(|&end| end > 0)?, gap.len())))
            .unwrap_or((most.len(), 0));
        lines.push(text[..end].into());
        text = &text[end + gap..];
    }
    lines.push(text.into());
    lines
}

pub(crate) fn utc(unix_nanos: u64) -> String {
    let millis = unix_nanos / 1_000_000;
    let (mut day, of_day) = (millis / 86_400_000, millis % 86_400_000);
    let leap = |y: u64| y.is_multiple_of(4) && (!y.is_multiple_of(100) || y.is_multiple_of(400));
    let mut year = 1970;
    while day >= 365 + u64::from(leap(year)) {
        day -= 365 + u64::from(leap(year));
        year += 1;
    }
    let mut month = 1;
    for days in [
        31,
        28 + u64::from(leap(year)),
        31,
        30,
        31,
        30,
        31,
        31,
        30,
        31,
        30,
    ] {
        if day < days {
            break;
        }
        day -= days;
        month += 1;
    }
    let (hour, minute) = (of_day / 3_600_000, of_day / 60_000 % 60);
    let (second, milli) = (of_day / 1000 % 60, of_day % 1000);
    let day = day + 1;
    format!("{year}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02}.{milli:03}Z")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dates_know_leap_years() {
        assert_eq!(utc(1_709_210_096_789_000_000), "2024-02-29 12:34:56.789Z");
        assert_eq!(utc(1_798_761_599_000_000_000), "2026-12-31 23:59:59.000Z");
    }

    #[test]
    fn wide_characters_take_two_columns() {
        assert_eq!(fit("通义千问", 6), "通义… ");
        assert_eq!(fit("通义", 6), "通义  ");
    }
}
