//! Code shared by all listeners.

pub(crate) mod grpc;
pub(crate) mod health;
mod port;
#[cfg(feature = "cli")]
mod runtimes;
pub(crate) mod server;
mod tls;
mod token;

pub(crate) use port::Port;
#[cfg(feature = "cli")]
pub(crate) use runtimes::Runtimes;
pub(crate) use tls::Tls;
pub(crate) use token::Token;

/// Whether the listener may be reachable from other machines.
pub(crate) fn is_beyond_loopback(listener: &tokio::net::TcpListener) -> bool {
    !(listener.local_addr()).is_ok_and(|own| own.ip().is_loopback())
}
