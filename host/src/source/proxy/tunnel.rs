//! Copies bytes both ways on an upgraded connection, and feeds WebSocket traffic to a `SocketReader`.

use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::copy_bidirectional;
use tokio_util::io::{InspectReader, InspectWriter};

use crate::codec::Unread;
use crate::source::wire::socket::{Peer, SocketReader};
use crate::support::sync::Mutex;

/// Runs the tunnel, and closes both connections however it ends. If `reader` stops parsing, `warn` is called
/// with the reason.
pub(super) async fn run(
    client: OnUpgrade,
    upstream: OnUpgrade,
    reader: Option<SocketReader>,
    warn: impl Fn(Unread) + Sync,
) {
    let Ok((client, upstream)) = tokio::try_join!(client, upstream) else {
        return;
    };
    let (mut client, mut upstream) = (TokioIo::new(client), TokioIo::new(upstream));
    let Some(reader) = reader.map(Mutex::new) else {
        return drop(copy_bidirectional(&mut client, &mut upstream).await);
    };
    let (reader, warn) = (&reader, &warn);
    // Inspect writes instead of reads, so that bytes are forwarded before they are parsed.
    let inspect = |io, own: Peer, other: Peer| {
        let note_end = move |received: &[u8]| {
            if received.is_empty() {
                reader.lock().note_close(own);
            }
        };
        let read = move |sent: &[u8]| reader.lock().push(other, sent).unwrap_or_else(warn);
        InspectWriter::new(InspectReader::new(io, note_end), read)
    };
    let mut client = inspect(client, Peer::Client, Peer::Server);
    let mut upstream = inspect(upstream, Peer::Server, Peer::Client);
    drop(copy_bidirectional(&mut client, &mut upstream).await);
}
