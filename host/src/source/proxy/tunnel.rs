//! Passes the bytes of an upgraded connection both ways, and shows those of a WebSocket to its reader.

use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::copy_bidirectional;
use tokio_util::io::{InspectReader, InspectWriter};

use crate::codec::Unread;
use crate::source::wire::socket::{Peer, SocketReader};
use crate::support::sync::Mutex;

/// However it ends, both ends see their connection close. `warn` is told why the reading has stopped.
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
    // Bytes are read as they are written to the other side, so they have been passed on first.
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
