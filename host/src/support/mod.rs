//! Small parts that every stage of the pipeline uses.

pub(crate) mod budget;
pub(crate) mod counter;
pub(crate) mod credentials;
pub(crate) mod footprint;
pub(crate) mod fork;
#[cfg(any(feature = "admin", feature = "collect", feature = "proxy"))]
pub(crate) mod keep_alive;
pub(crate) mod nesting;
pub(crate) mod polled_queue;
pub(crate) mod sync;
pub(crate) mod syncer;
#[cfg(test)]
pub(crate) mod testing;
pub(crate) mod text;
pub(crate) mod thread;
pub(crate) mod throttle;
pub(crate) mod tls;
pub(crate) mod url;
