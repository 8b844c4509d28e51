//! Keeps compiled plugins on disk, so that the second start is quick.

use std::fs::DirBuilder;
use std::io;
use std::path::Path;

use wasmtime::{Cache, CacheConfig};

/// A cache that cannot be used costs time and nothing else, so that is only a warning.
pub(super) fn open(dir: &Path) -> Option<Cache> {
    let opened = make_private(dir).and_then(|()| {
        let mut config = CacheConfig::new();
        config.with_directory(std::path::absolute(dir)?);
        // By default a much-used entry is compressed again at a level that takes over 150 MB.
        config.with_optimized_compression_usage_counter_threshold(u64::MAX);
        Cache::new(config).map_err(|error| io::Error::other(format!("{error:#}")))
    });
    opened
        .inspect_err(|error| {
            log::warn!(
                "plugins are compiled without a cache, since {} cannot be used: {error}; set \
                 `cache.dir` to another folder, or `cache.enabled` to false",
                dir.display()
            );
        })
        .ok()
}

/// The cache holds machine code that runs outside the sandbox's checks, so whoever can write to it
/// can take over the process.
#[cfg(unix)]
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

#[cfg(not(unix))]
fn make_private(dir: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).create(dir)
}
