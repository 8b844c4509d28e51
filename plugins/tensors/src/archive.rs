//! A tar that is written a file at a time, and whose end the host keeps in place.

use std::io::{self, Write};

const BLOCK_BYTES: u64 = 512;
/// With a number before it and an ending, this fits in a header's 100 bytes.
const MAX_NAME_CHARS: usize = 64;

pub(crate) const END: [u8; 2 * BLOCK_BYTES as usize] = [0; _];

pub(crate) struct Archive<W> {
    out: W,
    unix_seconds: u64,
}

impl<W: Write> Archive<W> {
    pub(crate) fn new(out: W, unix_seconds: u64) -> Self {
        Self { out, unix_seconds }
    }

    /// `write` writes exactly `size` bytes.
    pub(crate) fn add(
        &mut self,
        path: &str,
        size: u64,
        write: impl FnOnce(&mut W) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut header = tar::Header::new_ustar();
        header.set_path(path)?;
        header.set_entry_type(tar::EntryType::Regular);
        header.set_size(size);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(self.unix_seconds);
        header.set_cksum();
        self.out.write_all(header.as_bytes())?;
        write(&mut self.out)?;
        let padding = size.next_multiple_of(BLOCK_BYTES) - size;
        self.out.write_all(&END[..padding as usize])
    }
}

/// A client's name as a part of a file's. It has no dot and no separator of any system.
pub(crate) fn safe_name(name: &str) -> String {
    let safe = |letter: char| match letter.is_ascii_alphanumeric() || letter == '-' {
        true => letter,
        false => '_',
    };
    name.chars().take(MAX_NAME_CHARS).map(safe).collect()
}
