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
    additional_derives: [PartialEq, Clone],
    pub_export_macro: true,
    export_macro_name: "export_base",
});

macro_rules! hook {
    ($module:ident, $inline:tt, $export:tt) => {
        #[cfg(target_arch = "wasm32")]
        pub mod $module {
            wit_bindgen::generate!({
                path: "wit",
                inline: $inline,
                with: {
                    "spanloom:plugin/types@1.1.0": crate::bindings::spanloom::plugin::types,
                    "spanloom:plugin/packed@1.1.0": crate::bindings::spanloom::plugin::packed,
                    "spanloom:plugin/host@1.1.0": crate::bindings::spanloom::plugin::host,
                },
                pub_export_macro: true,
                export_macro_name: $export,
            });
        }
    };
}

hook!(
    enrich,
    "package sdk:enrich; world enrich { export spanloom:plugin/enrichment@1.1.0; }",
    "export_enrich"
);
hook!(
    name,
    "package sdk:name; world name { export spanloom:plugin/naming@1.1.0; }",
    "export_name"
);
hook!(
    format,
    "package sdk:format; world format { export spanloom:plugin/formatting@1.1.0; }",
    "export_format"
);
