//! What `export!` expands to. Not part of the API.

/// Exports a type as this crate's plugin.
///
/// `export!(Type: Enrich, Name, Format)` lists the hooks that `Type` implements. The plugin takes its name
/// and version from the Cargo package. With `; prefixes = ["llm."]` after the hooks, [`Enrich`] and [`Name`]
/// are called only on traces that have a fact or attribute key with one of those prefixes.
///
/// [`Enrich`]: crate::Enrich
/// [`Name`]: crate::Name
#[macro_export]
macro_rules! export {
    ($plugin:ty : $($hook:ident),+ $(; prefixes = [$($prefix:expr),* $(,)?])?) => {
        // A native build checks the same bounds, and keeps the plugin from being dead code.
        const _: fn() = || {
            fn hooks<P: $($crate::$hook +)+ $crate::glue::DeserializeOwned>() {}
            hooks::<$plugin>();
        };

        #[cfg(target_arch = "wasm32")]
        #[allow(unsafe_code, reason = "the canonical ABI")]
        const _: () = {
            struct Registration;

            impl $crate::glue::Registered for Registration {
                type Plugin = $plugin;
                const NAME: &str = env!("CARGO_PKG_NAME");
                const VERSION: &str = env!("CARGO_PKG_VERSION");
                const PREFIXES: &[&str] = &[$($($prefix),*)?];

                fn needs(plugin: &$plugin) -> ::std::vec::Vec<$crate::Need> {
                    [$($crate::$hook::needs(plugin)),+].concat()
                }

                fn with<T>(call: impl FnOnce(&mut Option<$plugin>) -> T) -> T {
                    ::std::thread_local! {
                        static PLUGIN: ::std::cell::RefCell<Option<$plugin>> =
                            const { ::std::cell::RefCell::new(None) };
                    }
                    PLUGIN.with_borrow_mut(call)
                }
            }

            type Exports = $crate::glue::Exports<Registration>;
            $crate::glue::base::export_base!(Exports with_types_in $crate::glue::base);
            $($crate::glue::$hook::export!(Exports with_types_in $crate::glue::$hook);)+
        };
    };
}

pub use crate::key::StaticKey;
pub use serde::de::DeserializeOwned;
#[cfg(target_arch = "wasm32")]
pub use wasm::*;

/// Deserialises a plugin from its configuration. `{}` is retried as `null`, so that a unit struct accepts an
/// empty table.
pub fn configured<P: DeserializeOwned>(json: &str) -> Result<P, String> {
    serde_json::from_str(json)
        .or_else(|error| match json {
            "{}" => serde_json::from_str("null").or(Err(error)),
            _ => Err(error),
        })
        .map_err(|error| {
            // Strip the line and column: they refer to JSON that the user never wrote.
            let text = error.to_string();
            text.rsplit_once(" at line ")
                .map_or(text.clone(), |(cause, _)| cause.to_owned())
        })
}

#[cfg(target_arch = "wasm32")]
#[allow(
    missing_docs,
    non_snake_case,
    reason = "modules are found by trait name"
)]
mod wasm {
    use std::marker::PhantomData;

    use crate::bindings::enrich::exports::spanloom::plugin::enrichment;
    use crate::bindings::exports::spanloom::plugin::plugin;
    use crate::bindings::format::exports::spanloom::plugin::formatting;
    use crate::bindings::name::exports::spanloom::plugin::naming;
    use crate::bindings::read::exports::spanloom::plugin::reading;
    use crate::bindings::spanloom::plugin::declarations;
    use crate::{Output, Trace, TraceMut, raw};

    pub mod base {
        pub use crate::bindings::{export_base, exports};
    }
    pub mod Enrich {
        pub use crate::bindings::enrich::{export_enrich as export, exports};
    }
    pub mod Name {
        pub use crate::bindings::name::{export_name as export, exports};
    }
    pub mod Format {
        pub use crate::bindings::format::{export_format as export, exports};
    }

    pub mod Read {
        pub use crate::bindings::read::{export_read as export, exports};
    }

    pub trait Registered {
        type Plugin: super::DeserializeOwned;
        const NAME: &str;
        const VERSION: &str;
        const PREFIXES: &[&str];

        fn needs(plugin: &Self::Plugin) -> Vec<crate::Need>;
        fn with<T>(call: impl FnOnce(&mut Option<Self::Plugin>) -> T) -> T;
    }

    pub struct Exports<R>(PhantomData<R>);

    fn call<R: Registered, T>(
        hook: impl FnOnce(&mut R::Plugin) -> crate::Result<T>,
    ) -> Result<T, String> {
        R::with(|plugin| hook(plugin.as_mut().ok_or("not configured")?))
            .map_err(|error| error.to_string())
    }

    impl<R: Registered> plugin::Guest for Exports<R> {
        fn describe() -> plugin::Description {
            plugin::Description {
                name: R::NAME.into(),
                version: R::VERSION.into(),
                prefixes: R::PREFIXES.iter().map(|&prefix| prefix.into()).collect(),
            }
        }

        fn configure(json: String) -> Result<(), String> {
            std::panic::set_hook(Box::new(|panic| crate::log::error(panic.to_string())));
            let plugin = super::configured(&json)?;
            R::needs(&plugin)
                .iter()
                .for_each(declarations::declare_need);
            R::with(|slot| *slot = Some(plugin));
            Ok(())
        }
    }

    impl<R: Registered<Plugin: crate::Enrich>> enrichment::Guest for Exports<R> {
        fn enrich(trace: &raw::Trace, edits: &raw::Edits) -> Result<(), String> {
            call::<R, _>(|plugin| crate::Enrich::enrich(plugin, TraceMut::new(trace, edits)))
        }
    }

    impl<R: Registered<Plugin: crate::Name>> naming::Guest for Exports<R> {
        fn name(trace: &raw::Trace) -> Result<Vec<(u32, String)>, String> {
            call::<R, _>(|plugin| Ok(crate::hooks::names(plugin, Trace::new(trace))))
        }
    }

    impl<R: Registered<Plugin: crate::Read>> reading::Guest for Exports<R> {
        fn apis() -> Vec<reading::Api> {
            call::<R, _>(|plugin| Ok(crate::Read::apis(plugin))).unwrap_or_default()
        }

        fn read(exchange: reading::Exchange) -> Result<Option<reading::Reading>, String> {
            let exchange = crate::api::Exchange::new(&exchange);
            call::<R, _>(|plugin| Ok(crate::Read::read(plugin, &exchange)?.map(|own| own.0)))
        }
    }

    impl<R: Registered<Plugin: crate::Format>> formatting::Guest for Exports<R> {
        fn frame() -> formatting::Framing {
            if call::<R, _>(|plugin| Ok(crate::Format::indexed_files(plugin))) == Ok(true) {
                declarations::use_indexed_files();
            }
            if call::<R, _>(|plugin| Ok(crate::Format::appends(plugin))) == Ok(true) {
                declarations::append_to_file();
            }
            let framing =
                call::<R, _>(|plugin| Ok(crate::Format::framing(plugin))).unwrap_or_default();
            formatting::Framing {
                prefix: framing.prefix,
                separator: framing.separator,
                suffix: framing.suffix,
            }
        }

        fn format(trace: &raw::Trace, output: &raw::Output) -> Result<(), String> {
            let out = &mut Output::new(output);
            call::<R, _>(|plugin| crate::Format::format(plugin, Trace::new(trace), out))
        }

        fn finish(output: &raw::Output) -> Result<(), String> {
            call::<R, _>(|plugin| crate::Format::finish(plugin, &mut Output::new(output)))
        }
    }
}
