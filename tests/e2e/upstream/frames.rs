//! An HTTP/2 peer for tests that say every frame.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::soon;

pub(super) const DATA: u8 = 0;
pub(super) const HEADERS: u8 = 1;
pub(super) const RST_STREAM: u8 = 3;
pub(super) const SETTINGS: u8 = 4;
pub(super) const PING: u8 = 6;
pub(super) const GOAWAY: u8 = 7;
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

pub(super) struct Peer(TcpStream);

impl Peer {
    pub(super) async fn accept(listener: &TcpListener) -> Self {
        let mut peer = Self(soon(listener.accept()).await.unwrap().0);
        peer.0.read_exact(&mut [0; PREFACE.len()]).await.unwrap();
        peer.write(SETTINGS, 0, 0, &[]).await;
        peer
    }

    pub(super) async fn connect(to: std::net::SocketAddr) -> Self {
        let mut peer = Self(TcpStream::connect(to).await.unwrap());
        peer.0.write_all(PREFACE).await.unwrap();
        peer.write(SETTINGS, 0, 0, &[]).await;
        peer
    }

    pub(super) async fn write(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
        let length = (payload.len() as u32).to_be_bytes();
        let frame = [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat();
        self.0.write_all(&frame).await.unwrap();
    }

    /// Closes in good order. Closing with unread input would send a reset.
    pub(super) async fn close(mut self) {
        self.0.shutdown().await.unwrap();
        drop(soon(self.0.read_to_end(&mut Vec::new())).await);
    }

    /// The payload of the next frame of this kind. There is none once the connection is closed.
    pub(super) async fn next(&mut self, kind: u8) -> Option<Vec<u8>> {
        loop {
            let mut head = [0; 9];
            soon(self.0.read_exact(&mut head)).await.ok()?;
            let mut payload = vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize];
            self.0.read_exact(&mut payload).await.ok()?;
            if head[3] == kind {
                return Some(payload);
            }
        }
    }
}
