//! The thread that prepares contexts, waits for events, and at last frees what is safe to free.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use cudarc::driver::sys::CUdevice;

use super::driver::{Context, Driver, Event, Failure, Stream};
use super::resources::Resources;
use super::shared::{Owner, Shared};
use super::why;
use crate::support::thread;
use crate::support::throttle::Throttle;
use crate::{Error, config};

/// Events are polled, since waiting for one would hold up all the others.
const POLL: Duration = Duration::from_micros(500);
/// For this long after work, messages are polled too. Waking the waiter would cost a request's
/// thread a system call.
const LINGER: Duration = Duration::from_secs(1);
const LINGERING_POLL: Duration = Duration::from_millis(2);
const SET_ASIDE_POLL: Duration = Duration::from_millis(50);
const IDLE_POLL: Duration = Duration::from_secs(1);

/// A request to the waiter. The channel needs no bound: each `Wait` holds one of a context's limited
/// events, and a context is registered before its preparation is requested.
pub(super) enum Message {
    Wait(InFlight),
    PrepareDevice(u32, Option<Sender<Result<(), String>>>),
    PrepareContext(Context, Owner),
    NoDriver(String),
    Flush(Sender<()>),
    /// The sender is dropped when all is done.
    Shutdown(Duration, Option<Sender<()>>),
}

/// Work on a stream that ends with an event, and that a trace waits for.
pub(super) trait Work: Send {
    fn resources(&self) -> &Resources;

    fn event(&self) -> &Event;

    /// Records `problem` on the trace and stops holding the trace open. The work's resources stay reserved.
    fn give_up(&mut self, shared: &Shared, problem: &'static str);

    /// Gives the trace its result, if it still waits, and gives back what the work used.
    ///
    /// # Safety
    ///
    /// The event has completed. Its context is current.
    unsafe fn finish(self: Box<Self>, shared: &Shared);
}

pub(super) struct InFlight {
    work: Box<dyn Work>,
    stream: Stream,
    queued: Instant,
    is_set_aside: bool,
}

/// What keeps a context alive: a primary one's device, or the caller's own handle.
struct Retained {
    context: Context,
    primary_of: Option<CUdevice>,
    _owner: Owner,
}

struct Waiter {
    shared: Arc<Shared>,
    /// Set once this thread has used the driver.
    driver: Option<Driver>,
    /// Oldest first.
    in_flight: Vec<InFlight>,
    /// Pending flushes. Each completes when the work queued before it has finished.
    flushes: Vec<(Instant, Sender<()>)>,
    retained: Vec<Retained>,
    warnings: Throttle,
}

pub(super) fn start(settings: config::Gpu) -> Result<Arc<Shared>, Error> {
    let (messages, inbox) = crossbeam_channel::unbounded();
    let shared = Shared::new(settings, messages);
    let waiter = Waiter {
        shared: shared.clone(),
        driver: None,
        in_flight: Vec::new(),
        flushes: Vec::new(),
        retained: Vec::new(),
        warnings: Throttle::new(3),
    };
    thread::spawn("gpu", move || waiter.run(&inbox))?;
    Ok(shared)
}

impl InFlight {
    pub(super) fn new(work: Box<dyn Work>, stream: Stream) -> Self {
        Self {
            work,
            stream,
            queued: Instant::now(),
            is_set_aside: false,
        }
    }

    /// Finishes the work if it has run, and gives it up if it is overdue.
    fn poll(mut self, shared: &Shared, is_overdue: bool) -> Option<Self> {
        let &Resources {
            driver, context, ..
        } = self.work.resources();
        let query = |current| Ok((driver.is_complete(self.work.event())?, current));
        let problem = match driver.enter(context).and_then(query) {
            Ok((true, _current)) => {
                match self.is_set_aside {
                    true => shared.stats.lock().set_aside -= 1,
                    false => shared.stats.lock().in_flight -= 1,
                }
                // SAFETY: the event has completed.
                unsafe { self.work.finish(shared) };
                return None;
            }
            Ok((false, _)) => is_overdue.then_some(why::TIMEOUT),
            Err(failure) => Some(shared.note(failure)),
        };
        if let Some(problem) = problem.filter(|_| !self.is_set_aside) {
            self.is_set_aside = true;
            let mut stats = shared.stats.lock();
            stats.in_flight -= 1;
            stats.set_aside += 1;
            drop(stats);
            self.work.give_up(shared, problem);
        }
        Some(self)
    }
}

impl Waiter {
    fn run(mut self, inbox: &Receiver<Message>) {
        let timeout = self.shared.settings.copy_timeout.0;
        let mut last_work: Option<Instant> = None;
        let (patience, _ended) = 'running: loop {
            let mut first = None;
            if self.is_awaited() {
                std::thread::sleep(POLL);
            } else if last_work.is_some_and(|time| time.elapsed() < LINGER) {
                std::thread::sleep(LINGERING_POLL);
            } else if self.in_flight.is_empty() {
                first = inbox.recv_timeout(IDLE_POLL).ok();
            } else {
                first = inbox.recv_timeout(SET_ASIDE_POLL).ok();
            }
            for message in first.into_iter().chain(inbox.try_iter()) {
                match message {
                    Message::Wait(in_flight) => {
                        last_work = Some(in_flight.queued);
                        self.in_flight.push(in_flight);
                    }
                    Message::PrepareDevice(ordinal, reply) => {
                        match (self.prepare_device(ordinal), reply) {
                            (result, Some(reply)) => drop(reply.send(result)),
                            (Err(cause), None) if self.driver.is_some() => {
                                log::warn!("GPU {ordinal} cannot be prepared for capture: {cause}");
                            }
                            (_, None) => {}
                        }
                    }
                    Message::PrepareContext(context, owner) => self.prepare_context(context, owner),
                    Message::NoDriver(cause) => {
                        log::warn!("GPU tensors are recorded without their data: {cause}");
                    }
                    Message::Flush(reply) => self.flushes.push((Instant::now(), reply)),
                    Message::Shutdown(patience, ended) => break 'running (patience, ended),
                }
            }
            self.poll(timeout);
        };
        let began = Instant::now();
        while self.is_awaited() && began.elapsed() < patience {
            self.poll(timeout);
            std::thread::sleep(POLL);
        }
        self.poll(Duration::ZERO);
        self.close();
    }

    fn is_awaited(&self) -> bool {
        self.in_flight
            .iter()
            .any(|in_flight| !in_flight.is_set_aside)
    }

    fn driver(&mut self) -> Result<Driver, String> {
        let driver = self.shared.driver()?;
        if self.driver.replace(driver).is_none()
            && let Err(failure) = driver.relax_this_thread()
        {
            self.shared.note(failure);
        }
        Ok(driver)
    }

    fn prepare_device(&mut self, ordinal: u32) -> Result<(), String> {
        let prepared = self.prepare_primary(ordinal);
        let problem = self.driver.map_or(why::NO_DRIVER, |_| why::DRIVER_ERROR);
        (self.shared.primaries.lock()).insert(ordinal, prepared.clone().or(Err(problem)));
        prepared.map(drop)
    }

    fn prepare_primary(&mut self, ordinal: u32) -> Result<Context, String> {
        let driver = self.driver()?;
        let (device, context) =
            (driver.retain_primary(ordinal)).map_err(|failure| failure.to_string())?;
        self.retained.push(Retained {
            context,
            primary_of: Some(device),
            _owner: None,
        });
        (self.prepare(driver, context)).map_err(|failure| failure.to_string())?;
        Ok(context)
    }

    fn prepare_context(&mut self, context: Context, owner: Owner) {
        self.retained.push(Retained {
            context,
            primary_of: None,
            _owner: owner,
        });
        if let Ok(driver) = self.driver()
            && let Err(failure) = self.prepare(driver, context)
        {
            self.shared.note(failure);
        }
    }

    fn prepare(&self, driver: Driver, context: Context) -> Result<(), Failure> {
        let shared = &self.shared;
        if shared
            .contexts
            .lock()
            .get(&context)
            .is_some_and(Result::is_ok)
        {
            return Ok(());
        }
        let made = Resources::new(driver, context, shared.settings.pool_size.0);
        if let Ok(resources) = &made {
            shared.stats.lock().pinned_bytes += resources.pool.pinned_bytes as u64;
        }
        let entry = made.clone().or(Err(why::DRIVER_ERROR));
        shared.contexts.lock().insert(context, entry);
        made.map(drop)
    }

    fn poll(&mut self, timeout: Duration) {
        // Skip work queued behind unfinished work on the same stream. It cannot have finished, and each
        // query takes a driver lock that the engine needs.
        let mut busy = Vec::new();
        for in_flight in std::mem::take(&mut self.in_flight) {
            let stream = (in_flight.work.resources().context, in_flight.stream);
            let is_overdue = in_flight.queued.elapsed() >= timeout;
            if busy.contains(&stream) && !is_overdue {
                self.in_flight.push(in_flight);
            } else if let Some(in_flight) = in_flight.poll(&self.shared, is_overdue) {
                if !in_flight.is_set_aside && !in_flight.stream.is_per_thread() {
                    busy.push(stream);
                }
                self.in_flight.push(in_flight);
            }
        }
        let awaited = self.in_flight.iter().filter(|work| !work.is_set_aside);
        let oldest = awaited.map(|work| work.queued).min();
        let is_done = |(asked, _): &mut (Instant, _)| oldest.is_none_or(|oldest| oldest > *asked);
        for (_, reply) in self.flushes.extract_if(.., is_done) {
            // The caller may have timed out.
            _ = reply.send(());
        }
        let failure = self.shared.failure.lock().take();
        if let Some(failure) = failure {
            self.warnings.warn(format_args!(
                "GPU capture: {failure}; tensors may lack their data, and spans their device time"
            ));
        }
    }

    fn close(mut self) {
        std::mem::forget(std::mem::take(&mut self.in_flight));
        let contexts = std::mem::take(&mut *self.shared.contexts.lock());
        for resources in contexts.into_values().flatten() {
            let context = resources.context;
            let bytes = resources.pool.pinned_bytes as u64;
            if let Err(cause) = resources.free() {
                log::warn!("GPU capture leaves {bytes} bytes of pinned memory allocated: {cause}");
                // Destroying the context would free the memory under that work.
                (self
                    .retained
                    .extract_if(.., |retained| retained.context == context))
                .for_each(std::mem::forget);
            } else {
                self.shared.stats.lock().pinned_bytes -= bytes;
            }
        }
        let Some(driver) = self.driver else { return };
        for device in self
            .retained
            .iter()
            .filter_map(|retained| retained.primary_of)
        {
            if let Err(failure) = driver.release_primary(device) {
                log::warn!("GPU capture: {failure}");
            }
        }
    }
}
