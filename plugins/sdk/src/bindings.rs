//! Generated bindings. Each hook has a world of its own, so that a plugin exports only the hooks
//! that it names.

#![allow(
    missing_docs,
    unsafe_code,
    unreachable_pub,
    clippy::undocumented_unsafe_blocks,
    clippy::allow_attributes_without_reason,
    reason = "generated code"
)]

wit_bindgen::generate!({
    world: "base",
    generate_unused_types: true,
    additional_derives: [PartialEq, Clone],
    pub_export_macro: true,
    export_macro_name: "export_base",
});

macro_rules! hook {
    ($module:ident, $inline:tt, $export:tt, $($used:tt: $path:ident),*) => {
        #[cfg(target_arch = "wasm32")]
        pub mod $module {
            wit_bindgen::generate!({
                path: "wit",
                inline: $inline,
                with: { $($used: crate::bindings::spanloom::plugin::$path),* },
                pub_export_macro: true,
                export_macro_name: $export,
            });
        }
    };
}

macro_rules! trace_hook {
    ($module:ident, $inline:tt, $export:tt) => {
        hook!($module, $inline, $export,
            "spanloom:plugin/types@1.2.0": types,
            "spanloom:plugin/packed@1.2.0": packed,
            "spanloom:plugin/host@1.2.0": host);
    };
}

trace_hook!(
    enrich,
    "package sdk:enrich; world enrich { export spanloom:plugin/enrichment@1.2.0; }",
    "export_enrich"
);
trace_hook!(
    name,
    "package sdk:name; world name { export spanloom:plugin/naming@1.2.0; }",
    "export_name"
);
trace_hook!(
    format,
    "package sdk:format; world format { export spanloom:plugin/formatting@1.2.0; }",
    "export_format"
);
hook!(
    read,
    "package sdk:read; world read { export spanloom:plugin/reading@1.2.0; }",
    "export_read",
    "spanloom:plugin/types@1.2.0": types,
    "spanloom:plugin/packed@1.2.0": packed,
    "spanloom:plugin/exchanges@1.2.0": exchanges
);
