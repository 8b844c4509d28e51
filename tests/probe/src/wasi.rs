//! As much of WASI 0.2 as it takes to look around, declared as any toolchain's output imports it.

#![allow(
    missing_docs,
    unsafe_code,
    unreachable_pub,
    clippy::undocumented_unsafe_blocks,
    clippy::allow_attributes_without_reason,
    reason = "generated code"
)]

wit_bindgen::generate!({
    inline: "
        package probe:wasi;
        package wasi:io@0.2.0 {
            interface error { resource error; }
            interface poll { resource pollable { block: func(); } }
            interface streams {
                use error.{error};
                variant stream-error { last-operation-failed(error), closed }
                resource output-stream {
                    blocking-write-and-flush: func(contents: list<u8>) -> result<_, stream-error>;
                }
            }
        }
        package wasi:clocks@0.2.0 {
            interface monotonic-clock {
                use wasi:io/poll@0.2.0.{pollable};
                now: func() -> u64;
                subscribe-duration: func(when: u64) -> pollable;
            }
        }
        package wasi:random@0.2.0 {
            interface random { get-random-u64: func() -> u64; }
        }
        package wasi:filesystem@0.2.0 {
            interface types { resource descriptor; }
            interface preopens {
                use types.{descriptor};
                get-directories: func() -> list<tuple<descriptor, string>>;
            }
        }
        package wasi:cli@0.2.0 {
            interface environment { get-environment: func() -> list<tuple<string, string>>; }
            interface stdout {
                use wasi:io/streams@0.2.0.{output-stream};
                get-stdout: func() -> output-stream;
            }
        }
        world looks-around {
            import wasi:clocks/monotonic-clock@0.2.0;
            import wasi:random/random@0.2.0;
            import wasi:filesystem/preopens@0.2.0;
            import wasi:cli/environment@0.2.0;
            import wasi:cli/stdout@0.2.0;
        }
    ",
    generate_all,
});

use wasi::clocks::monotonic_clock;

pub(crate) fn sleep(millis: u64) {
    monotonic_clock::subscribe_duration(millis * 1_000_000).block();
}

pub(crate) fn print(text: &str) {
    drop(wasi::cli::stdout::get_stdout().blocking_write_and_flush(text.as_bytes()));
}

/// Handles that are never given back.
pub(crate) fn hoard() {
    loop {
        std::mem::forget(wasi::cli::stdout::get_stdout());
    }
}

pub(crate) fn look_around() -> String {
    let before = monotonic_clock::now();
    sleep(5);
    let random = wasi::random::random::get_random_u64;
    format!(
        "slept: {}, random: {}, variables: {}, folders: {}",
        monotonic_clock::now() - before >= 5_000_000,
        random() != random(),
        wasi::cli::environment::get_environment().len(),
        wasi::filesystem::preopens::get_directories().len(),
    )
}
