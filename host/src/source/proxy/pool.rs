//! The pool of upstream connections. Requests never queue behind each other: if no connection has spare
//! capacity, the pool opens a new one.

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

/// The assumed stream limit per connection, until the upstream's SETTINGS give the real one.
const USUAL_MAX_STREAMS: usize = 100;
/// The initial flow-control window of an HTTP/2 connection. Bodies that the upstream leaves unread consume it
/// for all streams, so the bodies of different clients must fit in it together.
const INITIAL_WINDOW: u64 = 65_535;

pub(super) struct Pool {
    connector: Connector,
    idle_timeout: Duration,
    /// Idle HTTP/1.1 connections, oldest first.
    http1: Mutex<Vec<Idle>>,
    http2: Mutex<Vec<Arc<Multiplexed>>>,
    /// The upstream was offered both protocols through ALPN, and chose HTTP/1.1.
    chose_http1: AtomicBool,
    max_streams: AtomicUsize,
}

struct Idle {
    connection: http1::Connection,
    /// When the connection's last response ended.
    since: Instant,
    /// How long the connection must stay open and idle before it is reused.
    probation: Duration,
}

/// Which other requests may share an HTTP/2 connection with a request.
#[derive(Clone, Copy)]
pub(super) enum Sharing {
    /// Requests from any client. Holds the maximum size of this request's body.
    Anyone(u64),
    /// Only requests from the same client connection. Used when the body may be large.
    Client(ConnectionId),
}

pub(super) enum Checkout {
    Http1(http1::Connection),
    Http2(http2::Connection, Arc<StreamPermit>),
}

/// A pooled HTTP/2 connection. The entry exists before the connection is open, so that concurrent requests
/// can reserve streams on it.
struct Multiplexed {
    protocol: Protocol,
    /// Holds `Ok(None)` if the upstream chose HTTP/1.1.
    connection: OnceCell<Result<Option<http2::Connection>, String>>,
    usage: Mutex<Usage>,
}

struct Usage {
    streams: usize,
    /// The client with exclusive use of the connection, for as long as it has streams.
    owner: Option<ConnectionId>,
    /// The total body size of the `Sharing::Anyone` requests that have no response yet.
    awaiting_response: u64,
    idle_since: Instant,
    retired: bool,
}

/// Reserves one stream on an HTTP/2 connection until it is dropped.
pub(super) struct StreamPermit {
    multiplexed: Arc<Multiplexed>,
    awaiting_response: AtomicU64,
    /// The permit no longer counts towards `Usage::streams`.
    given_up: bool,
}

/// Returns an HTTP/1.1 connection to the pool when its response is dropped.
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

    /// Returns a pooled or new connection, or the reason why connecting failed. `fresh` skips the idle
    /// HTTP/1.1 connections: if one turned out to be closed, others may be too.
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

            // The first request opens the connection. If it is cancelled, the next one takes over.
            let (multiplexed, mut permit) = self.reserve(protocol, sharing);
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
                if permit.keep_within(max_streams) {
                    return Ok(Checkout::Http2(connection.clone(), Arc::new(permit)));
                }
            }
            if let Some(connection) = http1 {
                return Ok(Checkout::Http1(connection));
            }
        }
    }

    /// Takes the most recently used idle connection, which the upstream is least likely to be closing. It
    /// must belong to the caller's runtime, or every event would have to wake another thread.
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
            .find(|one| self.take_permit(one, protocol, sharing));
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
        let permit = StreamPermit {
            multiplexed: multiplexed.clone(),
            awaiting_response: sharing.bytes().into(),
            given_up: false,
        };
        (multiplexed, permit)
    }

    fn take_permit(&self, multiplexed: &Multiplexed, protocol: Protocol, sharing: Sharing) -> bool {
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

    /// Removes expired, closed and retired connections. A removed connection closes once its last stream
    /// ends.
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
    /// Stops the pool from assigning new requests to this permit's connection.
    pub(super) fn retire(&self) {
        self.multiplexed.usage.lock().retired = true;
    }

    /// Stops counting the request body against the shared window. Once the response has begun, the upstream
    /// has read as much of the body as it wants.
    pub(super) fn responded(&self) {
        self.multiplexed.usage.lock().awaiting_response -= self.awaiting_response.swap(0, Relaxed);
    }

    /// Releases the permit and returns `false` if the connection has more permits than `max_streams`, the
    /// upstream's actual limit.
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
