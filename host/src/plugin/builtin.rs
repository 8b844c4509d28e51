//! The plugins that ship inside the host. They are ordinary components, built from `plugins/` by
//! `.ci/builtins`.

use self::Role::{Always, Configured, ForHttp, Formatter, OnDemand, Redactor};
use crate::config::{self, Config};

/// `cost` leaves some of its work to `list-prices`, which must therefore follow it in every chain.
pub(super) const COST: &str = "cost";
pub(super) const LIST_PRICES: &str = "list-prices";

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
    /// Once it has any setting or an output lists it, and otherwise when a trace first has a fact with
    /// one of these prefixes.
    OnDemand(&'static [&'static str]),
    /// Once it has any setting, or an output lists it. It sees every value, and runs after all others.
    Redactor,
    /// Once the host sees HTTP traffic, or the settings name it or an API.
    ForHttp,
    /// If an output uses it. It has no other hook.
    Formatter,
}

macro_rules! builtin {
    ($name:literal, $role:expr) => {
        Builtin {
            name: $name,
            wasm: include_bytes!(concat!("../../builtins/", $name, ".wasm")),
            role: $role,
        }
    };
}

pub(super) const REPORT: Builtin = builtin!("report", Formatter);

/// In the order in which they run.
pub(super) const BUILTINS: &[Builtin] = &[
    builtin!("apis", ForHttp),
    builtin!("genai", Always),
    builtin!("agents", ForHttp),
    builtin!("triton", Always),
    builtin!("diffusion", Always),
    builtin!(
        "cost",
        OnDemand(&["usage.cloud", "llm.usage.reported_cost"])
    ),
    builtin!("list-prices", OnDemand(&["usage.open_bill"])),
    builtin!("attributes", Configured),
    builtin!("redact", Redactor),
    builtin!("waterfall", Formatter),
    builtin!("summary", Formatter),
    REPORT,
    builtin!("perfetto", Formatter),
    builtin!("usage", Formatter),
    builtin!("tensors", Formatter),
];

impl Builtin {
    pub(super) fn is_used(&self, config: &Config, reads_http: bool) -> bool {
        match self.role {
            Role::ForHttp => {
                reads_http
                    || !config.http.routes.is_empty()
                    || config.plugins.contains_key(self.name)
            }
            Role::Always => true,
            Role::Configured => {
                (config.plugins.get(self.name)).is_some_and(|own| !own.config.is_empty())
            }
            Role::OnDemand(_) | Role::Redactor => {
                let lists_it =
                    |output: &config::Output| output.plugins.iter().any(|name| name == self.name);
                config.plugins.contains_key(self.name) || config.outputs.values().any(lists_it)
            }
            Role::Formatter => {
                (config.outputs.iter()).any(|(name, output)| output.kind(name) == self.name)
            }
        }
    }
}

pub(super) fn is_redactor(name: &str) -> bool {
    (BUILTINS.iter()).any(|builtin| builtin.name == name && builtin.role == Role::Redactor)
}
