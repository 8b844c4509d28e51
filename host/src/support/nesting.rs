//! Follows JSON's braces and strings, without parsing it.

/// The state of a scan through JSON, one byte at a time.
#[derive(Default)]
pub(crate) struct Nesting {
    /// How many braces are open.
    pub(crate) depth: usize,
    pub(crate) in_string: bool,
    is_escaped: bool,
}

impl Nesting {
    pub(crate) fn pass(&mut self, byte: u8) {
        match byte {
            _ if self.is_escaped => self.is_escaped = false,
            b'\\' if self.in_string => self.is_escaped = true,
            b'"' => self.in_string = !self.in_string,
            b'{' if !self.in_string => self.depth += 1,
            b'}' if !self.in_string => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }
}
