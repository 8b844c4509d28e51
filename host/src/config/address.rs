//! Where a listener is.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};

use serde::{Deserialize, Deserializer, Serialize, de};

/// `HOST:PORT`, or a port alone for loopback. A name is looked up only by a command that listens.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Address(String);

impl Address {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let port = text.rsplit(':').next().unwrap_or_default();
        match port.parse::<u16>() {
            Ok(_) => Ok(Self(text.into())),
            Err(_) => Err("write HOST:PORT, as in 127.0.0.1:4400, or a port alone".into()),
        }
    }

    pub(crate) fn resolve(&self) -> std::io::Result<SocketAddr> {
        match self.0.trim_start_matches(':').parse::<u16>() {
            Ok(port) => Ok((Ipv4Addr::LOCALHOST, port).into()),
            Err(_) => (self.0.to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6))
                .ok_or(std::io::ErrorKind::NotFound.into()),
        }
    }
}

impl From<u16> for Address {
    fn from(port: u16) -> Self {
        Self(format!("127.0.0.1:{port}"))
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl<'de> Deserialize<'de> for Address {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Self::parse(&super::units::written(input)?).map_err(de::Error::custom)
    }
}
