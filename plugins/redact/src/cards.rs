//! Finds card numbers: 13 to 19 digits that pass the Luhn check, unbroken or grouped as printed on cards.

use std::ops::Range;

const DIGITS: std::ops::RangeInclusive<usize> = 13..=19;
/// The first digits of Visa, Mastercard, American Express, Discover, JCB, UnionPay and others. This excludes
/// Unix times in milliseconds or nanoseconds, which are as long but begin with 1.
const FIRST_DIGITS: std::ops::RangeInclusive<u8> = b'2'..=b'6';
const SEPARATORS: [char; 4] = [' ', '-', '.', '\u{a0}'];

pub(crate) fn find(text: &str, found: &mut Vec<Range<usize>>) {
    let bytes = text.as_bytes();
    let mut next = 0;
    while let Some(offset) = bytes[next..].iter().position(u8::is_ascii_digit) {
        let first = digits_at(text, next + offset);
        next = first.end;
        if FIRST_DIGITS.contains(&bytes[first.start])
            && let Some(card) = card_from(text, first)
        {
            found.push(card);
        }
    }
}

fn digits_at(text: &str, start: usize) -> Range<usize> {
    start..start + text[start..].bytes().take_while(u8::is_ascii_digit).count()
}

/// The longest card number whose first group is `first`. An expiry date or security code may follow it.
fn card_from(text: &str, first: Range<usize>) -> Option<Range<usize>> {
    if first.len() != 4 {
        let is_card = DIGITS.contains(&first.len()) && passes_luhn(&text[first.clone()]);
        return (is_card && !is_part_of_a_number(text, &first)).then_some(first);
    }
    let (mut end, mut digits, mut card) = (first.end, first.len(), None);
    while let Some(rest) = text[end..].strip_prefix(SEPARATORS) {
        let group = digits_at(text, text.len() - rest.len());
        digits += group.len();
        if group.is_empty() || digits > *DIGITS.end() {
            break;
        }
        end = group.end;
        if DIGITS.contains(&digits) && passes_luhn(&text[first.start..end]) {
            card = Some(first.start..end);
        }
        // Only the last group may be short.
        if group.len() < 4 {
            break;
        }
    }
    card
}

/// Whether the digits are a decimal's fraction, or lie inside a hexadecimal id.
fn is_part_of_a_number(text: &str, digits: &Range<usize>) -> bool {
    let (before, after) = (
        &text.as_bytes()[..digits.start],
        &text.as_bytes()[digits.end..],
    );
    let is_fraction = matches!(before, [.., b'0'..=b'9', b'.']);
    let leads_to_a_digit = |bytes: &mut dyn Iterator<Item = &u8>| {
        bytes
            .take_while(|byte| byte.is_ascii_hexdigit())
            .any(u8::is_ascii_digit)
    };
    is_fraction || leads_to_a_digit(&mut before.iter().rev()) || leads_to_a_digit(&mut after.iter())
}

fn passes_luhn(number: &str) -> bool {
    let digits = number
        .bytes()
        .rev()
        .filter(u8::is_ascii_digit)
        .map(|digit| u32::from(digit - b'0'));
    let sum: u32 = (digits.zip([1, 2].into_iter().cycle()))
        .map(|(digit, factor)| digit * factor / 10 + digit * factor % 10)
        .sum();
    sum.is_multiple_of(10)
}
