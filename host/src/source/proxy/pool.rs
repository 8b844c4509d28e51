//! The connections to the upstream. A request never waits for another's: if none has room for it,
//! it gets a new one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::sync::OnceCell;

use super::connect::{Connection, Connector, Protocol};
use super::{http1, http2};
use crate::source::listen::server::ConnectionId;
use crate::support::sync::Mutex;
use crate::support::text;

/// How many streams a connection is expected to take, until the upstream has said.
const USUAL_MAX_STREAMS: usize = 100;
/// The window that every HTTP/2 connection begins with. Bodies that the upstream leaves unread use
/// it up for all streams, so those of different clients must fit in it together.
const INITIAL_WINDOW: u64 = 65_535;

pub(super) struct Pool {
    connector: Connector,
    idle_timeout: Duration,
    /// The oldest first.
    http1: Mutex<Vec<Idle>>,
    http2: Mutex<Vec<Arc<Multiplexed>>>,
    /// The upstream was offered both protocols, and chose this.
    chose_http1: AtomicBool,
    max_streams: AtomicUsize,
}

struct Idle {
    connection: http1::Connection,
    /// The end of its last response.
    since: Instant,
    /// How long it must stay open before it is used again.
    probation: Duration,
}

/// Whose requests may be on the same HTTP/2 connection as this one.
#[derive(Clone, Copy)]
pub(super) enum Sharing {
    /// With the size of its body.
    Anyone(u64),
    /// One whose body may be large shares only with the requests that came on the same connection.
    Client(ConnectionId),
}

pub(super) enum Checkout {
    Http1(http1::Connection),
    Http2(http2::Connection, Arc<StreamPermit>),
}

/// An HTTP/2 connection, from the moment when the first request asks for it.
struct Multiplexed {
    protocol: Protocol,
    /// There is none if the upstream chose HTTP/1.1.
    connection: OnceCell<Result<Option<http2::Connection>, String>>,
    usage: Mutex<Usage>,
}

struct Usage {
    streams: usize,
    /// The one client that has it while it has streams.
    owner: Option<ConnectionId>,
    /// The bytes in the bodies of shared requests that have no response yet.
    awaiting_response: u64,
    idle_since: Instant,
    retired: bool,
}

/// The right to one stream on a connection.
pub(super) struct StreamPermit {
    multiplexed: Arc<Multiplexed>,
    awaiting_response: AtomicU64,
    /// It is no longer counted among the connection's streams.
    given_up: bool,
}

/// Gives an HTTP/1.1 connection back when its response is dropped.
pub(super) struct Checkin {
    pool: Arc<Pool>,
    connection: Option<http1::Connection>,
    probation: Duration,
}

impl Sharing {
    fn owner(self) -> Option<ConnectionId> {
        match self {
            Self::Anyone(_) => None,
            Self::Client(id) => Some(id),
        }
    }

    fn bytes(self) -> u64 {
        match self {
            Self::Anyone(bytes) => bytes,
            Self::Client(_) => 0,
        }
    }
}

impl Pool {
    pub(super) fn new(connector: Connector, idle_timeout: Duration) -> Arc<Self> {
        Arc::new(Self {
            connector,
            idle_timeout,
            http1: Mutex::default(),
            http2: Mutex::default(),
            chose_http1: AtomicBool::new(false),
            max_streams: AtomicUsize::new(USUAL_MAX_STREAMS),
        })
    }

    /// After a pooled HTTP/1.1 connection turned out to be closed, others may be too: `fresh`
    /// passes them over. The error says why there is no connection.
    pub(super) async fn checkout(
        &self,
        protocol: Protocol,
        sharing: Sharing,
        fresh: bool,
    ) -> Result<Checkout, String> {
        let connect = async |protocol| {
            let connected = self.connector.connect(protocol).await;
            connected.map_err(|error| text::causes(&*error))
        };
        loop {
            let protocol = match protocol {
                Protocol::Negotiated if self.chose_http1.load(Relaxed) => Protocol::Http1,
                other => other,
            };
            if protocol == Protocol::Http1 {
                if let Some(connection) = (!fresh).then(|| self.idle_http1()).flatten() {
                    return Ok(Checkout::Http1(connection));
                }
                if let Connection::Http1(connection) = connect(protocol).await? {
                    return Ok(Checkout::Http1(connection));
                }
            }

            // Whichever of its requests comes first opens it, and the next if that one is cancelled.
            let (multiplexed, mut seat) = self.reserve(protocol, sharing);
            let mut http1 = None;
            let opened = multiplexed.connection.get_or_init(async || {
                Ok(match connect(protocol).await? {
                    Connection::Http2(connection) => Some(connection),
                    Connection::Http1(connection) => {
                        self.chose_http1.store(true, Relaxed);
                        http1 = Some(connection);
                        None
                    }
                })
            });
            if let Some(connection) = opened.await.as_ref()? {
                let max_streams = connection.max_streams().max(1);
                self.max_streams.store(max_streams, Relaxed);
                if seat.keep_within(max_streams) {
                    return Ok(Checkout::Http2(connection.clone(), Arc::new(seat)));
                }
            }
            if let Some(connection) = http1 {
                return Ok(Checkout::Http1(connection));
            }
        }
    }

    /// The one that was used last, which the upstream is least likely to be closing.
    /// Only one of the caller's runtime, or each event would have to wake another thread.
    fn idle_http1(&self) -> Option<http1::Connection> {
        let runtime = Handle::current().id();
        let mut idle = self.http1.lock();
        let is_usable = |one: &Idle| {
            one.connection.runtime == runtime
                && one.connection.is_ready()
                && one.since.elapsed() >= one.probation
        };
        let at = idle.iter().rposition(is_usable)?;
        (idle[at].since.elapsed() < self.idle_timeout).then(|| idle.remove(at).connection)
    }

    fn reserve(&self, protocol: Protocol, sharing: Sharing) -> (Arc<Multiplexed>, StreamPermit) {
        let mut all = self.http2.lock();
        let found = all
            .iter()
            .find(|one| self.take_seat(one, protocol, sharing));
        let multiplexed = found.cloned().unwrap_or_else(|| {
            all.retain(|one| !one.usage.lock().retired);
            let new = Arc::new(Multiplexed {
                protocol,
                connection: OnceCell::new(),
                usage: Mutex::new(Usage {
                    streams: 1,
                    owner: sharing.owner(),
                    awaiting_response: sharing.bytes(),
                    idle_since: Instant::now(),
                    retired: false,
                }),
            });
            all.push(new.clone());
            new
        });
        let seat = StreamPermit {
            multiplexed: multiplexed.clone(),
            awaiting_response: sharing.bytes().into(),
            given_up: false,
        };
        (multiplexed, seat)
    }

    fn take_seat(&self, multiplexed: &Multiplexed, protocol: Protocol, sharing: Sharing) -> bool {
        let mut usage = multiplexed.usage.lock();
        if !self.is_wanted(&usage) || (usage.streams > 0 && usage.owner != sharing.owner()) {
            return false;
        }
        let max_streams = match multiplexed.connection.get() {
            None if multiplexed.protocol == protocol => self.max_streams.load(Relaxed),
            None => 0,
            Some(Ok(Some(connection))) if connection.is_open() => connection.max_streams(),
            Some(_) => {
                usage.retired = true;
                0
            }
        };
        let has_room = usage.streams < max_streams
            && usage.awaiting_response + sharing.bytes() <= INITIAL_WINDOW;
        if has_room {
            usage.streams += 1;
            usage.owner = sharing.owner();
            usage.awaiting_response += sharing.bytes();
        }
        has_room
    }

    fn is_wanted(&self, usage: &Usage) -> bool {
        !usage.retired && (usage.streams > 0 || usage.idle_since.elapsed() < self.idle_timeout)
    }

    pub(super) fn checkin_later(
        self: &Arc<Self>,
        connection: http1::Connection,
        probation: Duration,
    ) -> Checkin {
        Checkin {
            pool: self.clone(),
            connection: Some(connection),
            probation,
        }
    }

    /// A connection closes once the pool and its last stream have let go of it.
    pub(super) fn close_idle(&self) {
        self.http1.lock().retain(|idle| {
            !idle.connection.is_closed() && idle.since.elapsed() < self.idle_timeout
        });
        self.http2
            .lock()
            .retain(|one| self.is_wanted(&one.usage.lock()));
    }
}

impl StreamPermit {
    /// No more requests go to its connection.
    pub(super) fn retire(&self) {
        self.multiplexed.usage.lock().retired = true;
    }

    /// The response has begun, so the upstream has read as much of the body as it wants.
    pub(super) fn responded(&self) {
        self.multiplexed.usage.lock().awaiting_response -= self.awaiting_response.swap(0, Relaxed);
    }

    /// Gives it up if more were handed out than the upstream turns out to allow.
    fn keep_within(&mut self, max_streams: usize) -> bool {
        let mut usage = self.multiplexed.usage.lock();
        self.given_up = usage.streams > max_streams;
        usage.streams -= usize::from(self.given_up);
        !self.given_up
    }
}

impl Drop for StreamPermit {
    fn drop(&mut self) {
        let mut usage = self.multiplexed.usage.lock();
        usage.streams -= usize::from(!self.given_up);
        usage.awaiting_response -= *self.awaiting_response.get_mut();
        usage.idle_since = Instant::now();
    }
}

impl Drop for Checkin {
    /// A connection whose response was not read to its end never becomes ready, and closes.
    fn drop(&mut self) {
        if let Some(connection) = self
            .connection
            .take()
            .filter(|connection| !connection.is_closed())
        {
            self.pool.http1.lock().push(Idle {
                connection,
                since: Instant::now(),
                probation: self.probation,
            });
        }
    }
}
