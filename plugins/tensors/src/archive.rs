//! A tar archive that is written one file at a time. The host keeps the end marker at the end of the output.

use std::io::{self, Write};

const BLOCK_BYTES: u64 = 512;
/// With a numeric prefix and an extension, a name this long fits in a tar header's 100 bytes.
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

/// Makes a client-supplied name safe in a file name. The result has no dots and no path separators.
pub(crate) fn safe_name(name: &str) -> String {
    let safe = |letter: char| match letter.is_ascii_alphanumeric() || letter == '-' {
        true => letter,
        false => '_',
    };
    name.chars().take(MAX_NAME_CHARS).map(safe).collect()
}
