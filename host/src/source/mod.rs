//! Where traces come from, apart from a program's own calls. Each source is a thin adapter.

// Imports point up this list.
#[cfg(any(feature = "admin", feature = "collect", feature = "proxy"))]
pub(crate) mod listen;
#[cfg(feature = "http")]
mod wire;

#[cfg(feature = "collect")]
pub mod collect;
pub mod convert;
#[cfg(feature = "cuda")]
pub mod gpu;
#[cfg(feature = "http")]
pub mod http;
#[cfg(feature = "otel-0_33")]
pub mod otel_0_33;

#[cfg(feature = "cli")]
pub(crate) mod engine;
#[cfg(feature = "cli")]
pub(crate) mod ext_proc;
#[cfg(feature = "proxy")]
pub mod proxy;
