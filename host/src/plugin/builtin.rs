//! The plugins that ship inside the host. They are ordinary components, built from `plugins/` by
//! `.ci/builtins`.

pub(super) struct Builtin {
    pub(super) name: &'static str,
    pub(super) wasm: &'static [u8],
    /// It has no other hook than formatting, so it is compiled only if an output uses it.
    pub(super) only_formats: bool,
}

macro_rules! builtin {
    ($name:literal, only_formats: $only_formats:literal) => {
        Builtin {
            name: $name,
            wasm: include_bytes!(concat!("../../builtins/", $name, ".wasm")),
            only_formats: $only_formats,
        }
    };
}

/// In the order in which they run.
pub(super) const BUILTINS: &[Builtin] = &[
    builtin!("genai", only_formats: false),
    builtin!("triton", only_formats: false),
    builtin!("diffusion", only_formats: false),
    builtin!("waterfall", only_formats: true),
    builtin!("summary", only_formats: true),
];
