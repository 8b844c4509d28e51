//! Prints totals as a table for people, or as CSV.

use std::io::{self, BufWriter, Write};

use unicode_width::UnicodeWidthStr;

use super::totals::{AMOUNTS, Report, Row, is_cost};
use crate::support::text;

/// A client chooses its model's name, and one long name must not widen every row.
const MAX_CELL_BYTES: usize = 96;

/// Prints an aligned table, without the columns for which no log line has a value.
pub(super) fn table(report: &Report, out: impl Write) -> io::Result<()> {
    let has_values = |&column: &usize| {
        report
            .rows
            .values()
            .any(|row| row.amounts[column].is_some())
    };
    let columns = Vec::from_iter((0..AMOUNTS.len()).filter(has_values));
    let line = |labels: Vec<String>, row: &Row| {
        let amount = |&column: &usize| match row.amounts[column] {
            None => "-".into(),
            Some(cost) if is_cost(AMOUNTS[column]) => format!("{cost:.6}"),
            Some(count) => format!("{count:.0}"),
        };
        Vec::from_iter(
            labels
                .into_iter()
                .chain([row.requests.to_string()])
                .chain(columns.iter().map(amount)),
        )
    };
    let names = report
        .keys
        .iter()
        .map(|key| label(key))
        .chain(["requests".into()]);
    let mut lines = vec![Vec::from_iter(
        names.chain(columns.iter().map(|&column| AMOUNTS[column].into())),
    )];
    lines.extend(
        report
            .rows
            .iter()
            .map(|(values, row)| line(values.iter().map(|value| label(value)).collect(), row)),
    );
    if let Some(total) = report.total.as_ref().filter(|_| report.rows.len() > 1) {
        let mut labels = vec![String::new(); report.keys.len()];
        labels[0] = "total".into();
        lines.push(line(labels, total));
    }

    let width = |column: usize| {
        lines
            .iter()
            .map(|line| line[column].width())
            .max()
            .unwrap_or(0)
    };
    let widths = Vec::from_iter((0..lines[0].len()).map(width));
    let mut out = BufWriter::new(out);
    for line in &lines {
        let cells = line
            .iter()
            .zip(&widths)
            .enumerate()
            .map(|(column, (cell, width))| {
                let padding = " ".repeat(width - cell.width());
                if column < report.keys.len() {
                    format!("{cell}{padding}")
                } else {
                    padding + cell
                }
            });
        writeln!(out, "{}", Vec::from_iter(cells).join("  "))?;
    }
    out.flush()
}

fn label(value: &str) -> String {
    match text::head(value, MAX_CELL_BYTES) {
        "" => "-".into(),
        start if start.len() < value.len() => text::printable(start) + "…",
        whole => text::printable(whole),
    }
}

/// Prints CSV with every column. A cell is empty if none of the row's log lines has that amount.
pub(super) fn csv(report: &Report, mut out: impl Write) -> io::Result<()> {
    let mut text = csv::Writer::from_writer(Vec::new());
    let names = ["requests"].into_iter().chain(AMOUNTS).map(String::from);
    text.write_record(report.keys.iter().map(|key| as_text(key)).chain(names))?;
    for (values, row) in &report.rows {
        // Rounding hides the floating-point error of the sums.
        let number = |amount: f64| {
            format!("{amount:.9}")
                .trim_end_matches('0')
                .trim_end_matches('.')
                .to_owned()
        };
        let amounts = row
            .amounts
            .map(|amount| amount.map(number).unwrap_or_default());
        text.write_record(
            values
                .iter()
                .map(|value| as_text(value))
                .chain([row.requests.to_string()])
                .chain(amounts),
        )?;
    }
    text.flush()?;
    out.write_all(text.get_ref())
}

/// Prevents formula injection: inserts an apostrophe wherever a spreadsheet could start a formula, which is
/// at the start and after `;` or `,`, the cell separators of some locales. Escapes control characters.
fn as_text(value: &str) -> String {
    let mut cell = String::with_capacity(value.len());
    let mut may_begin_cell = true;
    for letter in value.chars() {
        if may_begin_cell && "=+-@＝＋－＠".contains(letter) {
            cell.push('\'');
        }
        may_begin_cell = matches!(letter, ';' | ',')
            || (may_begin_cell && (letter.is_whitespace() || letter == '"'));
        if letter.is_control() {
            cell.extend(letter.escape_default());
        } else {
            cell.push(letter);
        }
    }
    cell
}
