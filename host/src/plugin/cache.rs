//! Keeps compiled plugins on disk, so that the second start is quick.
//!
//! wasmtime's own cache is not used. It deletes whatever else it finds in its folder, and it runs
//! an entry's machine code without checking it.

use std::fs::{DirBuilder, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use sha2::{Digest, Sha256};
use wasmtime::Engine;
use wasmtime::component::Component;

/// Our own folder in `cache.dir`, which may be any of the user's.
const FOLDER: &str = "compiled-plugins";
/// Only files whose names begin with this and a hash are ever deleted.
const PREFIX: &str = "spanloom-";
const HASH_BYTES: usize = 32;
const MAX_BYTES: u64 = 512 << 20;

/// An entry is a checksum and then a serialized component.
pub(super) struct Cache {
    folder: PathBuf,
    /// A hash of wasmtime's version, its settings and the processor.
    compiler: u64,
}

impl Cache {
    /// A cache that cannot be used costs time and nothing else, so that is only a warning.
    pub(super) fn open(dir: &Path, engine: &Engine) -> Option<Self> {
        let opened = std::path::absolute(dir).and_then(|dir| {
            let folder = dir.join(FOLDER);
            make_private(&dir)?;
            make_private(&folder)?;
            Ok(folder)
        });
        let folder = opened.inspect_err(|error| warn_unusable(dir, error)).ok()?;
        let mut hasher = DefaultHasher::new();
        engine.precompile_compatibility_hash().hash(&mut hasher);
        let compiler = hasher.finish();
        Some(Self { folder, compiler })
    }

    /// The component that was compiled from the file with this hash, if its entry is sound.
    pub(super) fn load(&self, sha256: &str, engine: &Engine) -> Option<Component> {
        let name = self.entry_name(sha256);
        let path = self.folder.join(&name);
        let mut file = File::open(&path).ok()?;
        let mut entry = Vec::new();
        file.read_to_end(&mut entry).ok()?;
        let code = match entry.split_first_chunk() {
            Some((sum, code)) if *sum == checksum(&name, code) => code,
            _ => {
                let path = path.display();
                log::warn!("the cache's entry {path} is damaged, so its plugin is compiled again");
                return None;
            }
        };
        // If this fails, the entry is only evicted sooner.
        let _ = file.set_modified(SystemTime::now());
        #[allow(unsafe_code, reason = "wasmtime cannot validate machine code")]
        // SAFETY: the checksum shows that these are the bytes that `store` wrote, in a folder to
        // which no other user can write. wasmtime itself checks that they suit this engine.
        unsafe { Component::deserialize(engine, code) }.ok()
    }

    pub(super) fn store(&self, sha256: &str, component: &Component) {
        let name = self.entry_name(sha256);
        let write = || {
            let code = component.serialize().map_err(io::Error::other)?;
            // Another process must never see half an entry.
            let mut draft = tempfile::NamedTempFile::with_prefix_in(&name, &self.folder)?;
            draft.write_all(&checksum(&name, &code))?;
            draft.write_all(&code)?;
            draft.persist(self.folder.join(&name))?;
            evict(&self.folder, MAX_BYTES)
        };
        if let Err(error) = write() {
            warn_unusable(&self.folder, &error);
        }
    }

    fn entry_name(&self, sha256: &str) -> String {
        format!("{PREFIX}{sha256}-{:016x}", self.compiler)
    }
}

/// The checksum includes the entry's name, so that a renamed entry is rejected.
fn checksum(name: &str, code: &[u8]) -> [u8; HASH_BYTES] {
    let hasher = Sha256::new().chain_update(name).chain_update(code);
    hasher.finalize().into()
}

/// Deletes the least recently used entries until the rest fit in `max_bytes`. Temporary files left by
/// killed processes count as entries.
fn evict(folder: &Path, max_bytes: u64) -> io::Result<()> {
    let mut entries = Vec::new();
    for entry in folder.read_dir()?.flatten() {
        if entry.file_name().to_str().is_some_and(is_entry_name)
            && let Ok(found) = entry.metadata()
            && found.is_file()
        {
            entries.push((found.modified()?, found.len(), entry.path()));
        }
    }
    entries.sort_unstable();
    let mut total = 0;
    for (_, bytes, path) in entries.into_iter().rev() {
        total += bytes;
        if total > max_bytes {
            // Another process may have been quicker.
            let _ = std::fs::remove_file(path);
        }
    }
    Ok(())
}

fn is_entry_name(name: &str) -> bool {
    let hash = name
        .strip_prefix(PREFIX)
        .and_then(|rest| rest.get(..2 * HASH_BYTES));
    hash.is_some_and(|hash| hash.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

fn warn_unusable(dir: &Path, error: &io::Error) {
    log::warn!(
        "plugins are compiled without a cache, since {} cannot be used: {error}; set `cache.dir` \
         to another folder, or `cache.enabled` to false",
        dir.display()
    );
}

/// The cache holds machine code that runs outside the sandbox's checks, so whoever can write to it
/// can take over the process.
fn make_private(dir: &Path) -> io::Result<()> {
    use std::os::unix::fs::{DirBuilderExt, MetadataExt};

    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    let found = dir.metadata()?;
    if found.uid() != rustix::process::geteuid().as_raw() {
        return Err(io::Error::other("it belongs to another user"));
    }
    if found.mode() & 0o022 != 0 {
        return Err(io::Error::other("other users can write to it"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn only_our_own_entries_are_evicted_and_the_oldest_first() {
        let folder = tempfile::tempdir().unwrap();
        let entry = |digit: &str| format!("{PREFIX}{}-0", digit.repeat(64));
        let names = [
            "spanloom-notes".into(),
            "f".repeat(64),
            entry("a"),
            entry("b"),
            entry("c"),
        ];
        for (name, second) in names.iter().zip(1..) {
            let mut file = File::create(folder.path().join(name)).unwrap();
            file.write_all(&[0; 10]).unwrap();
            let modified = SystemTime::UNIX_EPOCH + Duration::from_secs(second);
            file.set_modified(modified).unwrap();
        }
        evict(folder.path(), 25).unwrap();
        let left = names.map(|name| folder.path().join(name).exists());
        assert_eq!(left, [true, true, false, true, true]);
    }
}
