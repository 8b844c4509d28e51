//! Naming and renaming files without replacing any.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// Atomically creates an empty file under the first of `names` that is free. Checking first and writing
/// later could overwrite a file that another process created in between.
pub(super) fn reserve_name(names: impl Iterator<Item = PathBuf>, mode: u32) -> io::Result<PathBuf> {
    for name in names {
        match File::options()
            .write(true)
            .create_new(true)
            .mode(mode)
            .open(&name)
        {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            created => return created.map(|_| name),
        }
    }
    Err(io::ErrorKind::AlreadyExists.into())
}

pub(super) fn rename_to_free_name(
    path: &Path,
    names: impl Iterator<Item = PathBuf>,
) -> io::Result<PathBuf> {
    let name = reserve_name(names, 0o600)?;
    std::fs::rename(path, &name).inspect_err(|_| drop(std::fs::remove_file(&name)))?;
    Ok(name)
}

pub(super) fn is_same_file(a: &Metadata, b: &Metadata) -> bool {
    (a.dev(), a.ino()) == (b.dev(), b.ino())
}

pub(super) fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Whether `path` still names the open file.
pub(super) fn is_at(file: &std::fs::File, path: &Path) -> io::Result<bool> {
    let own = file.metadata()?;
    Ok(path
        .metadata()
        .is_ok_and(|found| is_same_file(&found, &own)))
}

pub(super) fn taken_by_another() -> io::Error {
    io::Error::new(
        io::ErrorKind::ResourceBusy,
        "another output or process is writing to it",
    )
}
