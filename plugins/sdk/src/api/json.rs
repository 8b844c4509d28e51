//! A lenient view of an outline. Servers disagree on types, so a value of the wrong type reads as absent.

use std::borrow::Cow;

/// The placeholder for a hidden string in an outline.
const HIDDEN_TEXT: &str = r#""\u0000""#;

/// A JSON text, indexed in one pass.
pub struct Document<'a> {
    text: &'a str,
    /// Every key and value, in document order.
    tokens: Vec<Token>,
}

struct Token {
    start: u32,
    end: u32,
    /// How many of the following tokens are nested in this one.
    inner: u32,
}

/// A value in a [`Document`]. The default value and `null` both count as absent.
#[derive(Clone, Copy, Default)]
pub struct Json<'a> {
    text: &'a str,
    /// The value's own token, followed by its nested tokens.
    tokens: &'a [Token],
}

impl<'a> Document<'a> {
    /// Indexes `text`, which should be valid JSON, as every outline is. Invalid JSON gives meaningless
    /// values.
    pub fn new(text: &'a str) -> Self {
        let bytes = text.as_bytes();
        let mut tokens = Vec::<Token>::with_capacity((bytes.len() / 6).min(256));
        let mut open = Vec::new();
        let mut at = 0;
        while let Some(&byte) = bytes.get(at) {
            let start = at;
            at += 1;
            match byte {
                b',' | b':' | ..=b' ' => continue,
                b'}' | b']' => {
                    if let Some(index) = open.pop() {
                        let inner = (tokens.len() - index - 1) as u32;
                        let container: &mut Token = &mut tokens[index];
                        container.inner = inner;
                        container.end = at as u32;
                    }
                    continue;
                }
                b'{' | b'[' => open.push(tokens.len()),
                b'"' => {
                    while let Some(&byte) = bytes.get(at) {
                        at += 1 + usize::from(byte == b'\\');
                        if byte == b'"' {
                            break;
                        }
                    }
                }
                _ => {
                    let goes_on = |byte: &&u8| !matches!(byte, b',' | b'}' | b']' | ..=b' ');
                    at += bytes[at..].iter().take_while(goes_on).count();
                }
            }
            tokens.push(Token {
                start: start as u32,
                end: at.min(bytes.len()) as u32,
                inner: 0,
            });
        }
        Self { text, tokens }
    }

    /// The whole value.
    pub fn root(&self) -> Json<'_> {
        Json {
            text: self.text,
            tokens: &self.tokens,
        }
    }
}

impl<'a> Json<'a> {
    /// An object's member. If the name repeats, the last one wins, as it does in the servers.
    #[inline(never)]
    pub fn get(self, name: &str) -> Self {
        let mut found = Self::default();
        let mut rest = if self.is_object() {
            &self.tokens[1..]
        } else {
            &[]
        };
        while let [key, value, ..] = rest
            && let Some((member, after)) = rest.split_at_checked(value.inner as usize + 2)
        {
            // Compare lengths first, which rules out most names without reading the text.
            if (key.end - key.start) as usize == name.len() + 2
                && self.text.as_bytes()[key.start as usize + 1..].starts_with(name.as_bytes())
            {
                found = Self {
                    tokens: &member[1..],
                    ..self
                };
            }
            rest = after;
        }
        found
    }

    /// The first of these members that exists.
    pub fn any(self, names: &[&str]) -> Self {
        let mut members = names.iter().map(|name| self.get(name));
        members.find(|member| member.exists()).unwrap_or_default()
    }

    /// Whether all of these members exist.
    pub fn has_all(self, names: &[&str]) -> bool {
        names.iter().all(|name| self.get(name).exists())
    }

    /// Whether the member `name` is the string `text`.
    pub fn is(self, name: &str, text: &str) -> bool {
        self.get(name).text().is_some_and(|found| found == text)
    }

    /// This value if it exists, and otherwise `other`.
    #[must_use]
    pub fn or(self, other: Self) -> Self {
        if self.exists() { self } else { other }
    }

    /// A list's elements. Any other value is taken as a list of one.
    pub fn elements(self) -> impl Iterator<Item = Self> {
        let single = Some(self).filter(|own| own.exists() && !own.is_array());
        let list = if self.is_array() {
            self
        } else {
            Self::default()
        };
        single.into_iter().chain(list.children())
    }

    /// Those of the [`elements`](Self::elements) that are objects.
    pub fn objects(self) -> impl Iterator<Item = Self> {
        self.elements().filter(|element| element.is_object())
    }

    /// The first of the [`elements`](Self::elements).
    #[must_use]
    pub fn first(self) -> Self {
        self.elements().next().unwrap_or_default()
    }

    /// Whether it is there, and not `null`.
    pub fn exists(self) -> bool {
        self.first_byte() != b'n'
    }

    /// Whether it is an object.
    pub fn is_object(self) -> bool {
        self.first_byte() == b'{'
    }

    /// Whether it is a list.
    pub fn is_array(self) -> bool {
        self.first_byte() == b'['
    }

    /// Whether it is a number, even a hidden one.
    pub fn is_number(self) -> bool {
        matches!(self.first_byte(), b'-' | b'0'..=b'9')
    }

    /// Whether it is a string, even a hidden one.
    pub fn is_text(self) -> bool {
        self.first_byte() == b'"'
    }

    /// Whether it is a non-empty string, even a hidden one.
    pub fn has_text(self) -> bool {
        self.is_text() && self.raw() != Some("\"\"")
    }

    /// The value's JSON source text.
    pub fn raw(self) -> Option<&'a str> {
        let token = self.tokens.first().filter(|_| self.exists())?;
        self.text.get(token.start as usize..token.end as usize)
    }

    /// The unescaped string, or `None` if the value is hidden or is not a string.
    pub fn text(self) -> Option<Cow<'a, str>> {
        let raw = self.raw().filter(|&raw| raw != HIDDEN_TEXT)?;
        let inside = raw.strip_prefix('"')?.strip_suffix('"')?;
        if inside.contains('\\') {
            serde_json::from_str(raw).ok().map(Cow::Owned)
        } else {
            Some(inside.into())
        }
    }

    /// Like [`text`](Self::text), but returns an empty string instead of `None`.
    pub fn string(self) -> Cow<'a, str> {
        self.text().unwrap_or_default()
    }

    /// Its value, if it is a boolean.
    pub fn boolean(self) -> Option<bool> {
        self.raw()?.parse().ok()
    }

    /// Its value, if it is written as an integer.
    pub fn int(self) -> Option<i64> {
        self.raw()?.parse().ok()
    }

    /// Its value, if it is a finite number.
    pub fn double(self) -> Option<f64> {
        let number: f64 = self.raw()?.parse().ok()?;
        number.is_finite().then_some(number)
    }

    /// Its value, if it is a non-negative whole number. Servers write -1 for an unknown count.
    pub fn count(self) -> Option<u64> {
        let is_whole = |number: &f64| *number >= 0.0 && number.fract() == 0.0;
        let written_as_double = || self.double().filter(is_whole).map(|number| number as u64);
        self.raw()?.parse().ok().or_else(written_as_double)
    }

    fn first_byte(self) -> u8 {
        let token = self.tokens.first();
        token.map_or(b'n', |token| self.text.as_bytes()[token.start as usize])
    }

    /// A list's elements, or an object's alternating keys and values.
    fn children(self) -> impl Iterator<Item = Self> {
        let mut rest = self.tokens.get(1..).unwrap_or_default();
        std::iter::from_fn(move || {
            let tokens = rest.split_off(..rest.first()?.inner as usize + 1)?;
            Some(Self { tokens, ..self })
        })
    }
}
