//! The plugins that ship inside the host. They are ordinary components, built from `plugins/` by
//! `.ci/builtins`.

use crate::config::Config;

pub(super) struct Builtin {
    pub(super) name: &'static str,
    pub(super) wasm: &'static [u8],
    pub(super) role: Role,
}

/// When a built-in is compiled.
#[derive(PartialEq)]
pub(super) enum Role {
    Always,
    /// Once it has a configuration.
    Configured,
    /// If an output uses it. It has no other hook.
    Formatter,
}

macro_rules! builtin {
    ($name:literal, $role:ident) => {
        Builtin {
            name: $name,
            wasm: include_bytes!(concat!("../../builtins/", $name, ".wasm")),
            role: Role::$role,
        }
    };
}

/// In the order in which they run.
pub(super) const BUILTINS: &[Builtin] = &[
    builtin!("genai", Always),
    builtin!("triton", Always),
    builtin!("diffusion", Always),
    builtin!("cost", Configured),
    builtin!("attributes", Configured),
    builtin!("waterfall", Formatter),
    builtin!("summary", Formatter),
    builtin!("usage", Formatter),
    builtin!("tensors", Formatter),
];

impl Builtin {
    pub(super) fn is_used(&self, config: &Config) -> bool {
        match self.role {
            Role::Always => true,
            Role::Configured => {
                (config.plugins.get(self.name)).is_some_and(|own| !own.config.is_empty())
            }
            Role::Formatter => {
                (config.outputs.iter()).any(|(name, output)| output.kind(name) == self.name)
            }
        }
    }
}
