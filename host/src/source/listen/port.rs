//! A port that is reserved before it is served.

use std::fmt::Display;
use std::net::SocketAddr;

use tokio::net::{TcpListener, TcpSocket};

use crate::Error;
use crate::config::Address;

const BACKLOG: u32 = 4096;

/// A socket that is bound but not listening, so it refuses connections until `open` is called. Clients and
/// load balancers must not reach a process that cannot serve them yet.
pub(crate) struct Port {
    socket: TcpSocket,
    address: SocketAddr,
    /// The flag or setting that gave the address, for error messages.
    source: &'static str,
}

impl Port {
    /// Fails if another process listens on `address`. Bind before opening the outputs, so that a conflict is
    /// found before any existing file is renamed.
    pub(crate) fn bind(address: &Address, source: &'static str) -> Result<Self, Error> {
        Self::bind_to(Self::resolve(address, source)?, source)
    }

    pub(crate) fn resolve(address: &Address, source: &str) -> Result<SocketAddr, Error> {
        (address.resolve()).map_err(|error| cannot_listen(address, source, &error))
    }

    pub(crate) fn bind_to(address: SocketAddr, source: &'static str) -> Result<Self, Error> {
        let bind = || {
            let socket = match address {
                SocketAddr::V4(_) => TcpSocket::new_v4(),
                SocketAddr::V6(_) => TcpSocket::new_v6(),
            }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address).map(|()| socket)
        };
        let socket = bind().map_err(|error| cannot_listen(address, source, &error))?;
        Ok(Self {
            address: socket.local_addr().unwrap_or(address),
            socket,
            source,
        })
    }

    pub(crate) fn bind_if(
        address: Option<&Address>,
        source: &'static str,
    ) -> Result<Option<Self>, Error> {
        address
            .map(|address| Self::bind(address, source))
            .transpose()
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    /// Starts listening. Call this inside the runtime that will accept the connections.
    pub(crate) fn open(self) -> Result<TcpListener, Error> {
        (self.socket.listen(BACKLOG))
            .map_err(|error| cannot_listen(self.address, self.source, &error))
    }
}

fn cannot_listen(address: impl Display, source: &str, error: &std::io::Error) -> Error {
    Error::config(format!(
        "cannot listen on {address}: {error}; choose another with {source}"
    ))
}
