//! What every listener has in common.

mod port;

pub(crate) use port::Port;
