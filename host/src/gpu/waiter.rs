//! The thread that prepares pools, waits for copies, and at last frees what is safe to free.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use parking_lot::Mutex;

use super::driver::{Context, Driver, Failure};
use super::pool::{Buffer, Pool};
use super::{GpuStats, Owner, why};
use crate::record::inference::Awaited;
use crate::support::thread;
use crate::support::throttle::Throttle;
use crate::{Error, config};

const MAX_CONTEXTS: usize = 32;
/// Events are polled, since waiting for one would hold up all the others.
const POLL: Duration = Duration::from_micros(500);
const SLOW_POLL: Duration = Duration::from_millis(50);

/// The channel needs no bound of its own: a copy holds one of a pool's events, and a context is
/// claimed before it is asked for.
pub(super) enum Message {
    Copy(Copy),
    PrepareDevice(u32, Sender<Result<(), String>>),
    PrepareContext(Context, Owner),
    /// The sender is dropped when all is done.
    Shutdown(Duration, Sender<()>),
}

pub(super) struct Copy {
    buffer: Buffer,
    /// Absent once it has timed out.
    awaited: Option<Awaited>,
    queued: Instant,
}

pub(super) struct Shared {
    pub(super) driver: Result<Driver, String>,
    pub(super) stats: Mutex<GpuStats>,
    /// Each context's pool, or why it has none.
    pools: Mutex<HashMap<Context, Result<Arc<Pool>, &'static str>>>,
    /// Request threads do not log, so they leave their last failure here.
    failure: Mutex<Option<Failure>>,
}

struct Waiter {
    shared: Arc<Shared>,
    settings: config::Gpu,
    copies: Vec<Copy>,
    /// What keeps each context alive: a primary one's device, or the caller's own handle.
    owners: Vec<(Context, Option<i32>, Owner)>,
    warnings: Throttle,
}

pub(super) fn start(settings: config::Gpu) -> Result<(Arc<Shared>, Sender<Message>), Error> {
    let driver = Driver::load();
    if let Err(cause) = &driver {
        log::warn!("GPU tensors are recorded without their data: {cause}");
    }
    let shared = Arc::new(Shared {
        driver,
        stats: Mutex::default(),
        pools: Mutex::default(),
        failure: Mutex::default(),
    });
    let (messages, inbox) = crossbeam_channel::unbounded();
    let waiter = Waiter {
        shared: shared.clone(),
        settings,
        copies: Vec::new(),
        owners: Vec::new(),
        warnings: Throttle::new(3),
    };
    thread::spawn("gpu", move || waiter.run(&inbox))?;
    Ok((shared, messages))
}

impl Copy {
    pub(super) fn new(buffer: Buffer, awaited: Awaited) -> Self {
        Self {
            buffer,
            awaited: Some(awaited),
            queued: Instant::now(),
        }
    }
}

impl Shared {
    /// Nothing, if the context is new. The caller must then ask for its pool.
    pub(super) fn pool_or_claim(
        &self,
        context: Context,
    ) -> Result<Option<Arc<Pool>>, &'static str> {
        let mut pools = self.pools.lock();
        match pools.get(&context) {
            Some(pool) => pool.clone().map(Some),
            None if pools.len() >= MAX_CONTEXTS => Err(why::NOT_PREPARED),
            None => {
                pools.insert(context, Err(why::NOT_PREPARED));
                Ok(None)
            }
        }
    }

    pub(super) fn note(&self, failure: Failure) -> &'static str {
        *self.failure.lock() = Some(failure);
        why::DRIVER_ERROR
    }

    /// Gives a tensor its data or its problem, and counts that.
    pub(super) fn resolve(&self, awaited: &Awaited, data: Result<&[u8], &'static str>) {
        match awaited.fill(data) {
            Ok(()) => self.stats.lock().captured += 1,
            Err(why) => *self.stats.lock().missed.entry(why).or_default() += 1,
        }
    }
}

impl Waiter {
    fn run(mut self, inbox: &Receiver<Message>) {
        if let Ok(Err(failure)) = self.shared.driver.as_ref().map(Driver::relax_this_thread) {
            self.shared.note(failure);
        }
        let mut polled = Instant::now();
        let (patience, _ended) = loop {
            let pause = match self.copies.iter().any(|copy| copy.awaited.is_some()) {
                true => POLL,
                false if self.copies.is_empty() => Duration::from_secs(1),
                false => SLOW_POLL,
            };
            match inbox.recv_timeout(pause) {
                Ok(Message::Copy(copy)) => self.copies.push(copy),
                Ok(Message::PrepareDevice(ordinal, reply)) => {
                    drop(reply.send(self.prepare_device(ordinal)))
                }
                Ok(Message::PrepareContext(context, owner)) => {
                    self.owners.push((context, None, owner));
                    if let Err(failure) = self.prepare(context) {
                        self.shared.note(failure);
                    }
                }
                Ok(Message::Shutdown(patience, ended)) => break (patience, Some(ended)),
                Err(RecvTimeoutError::Disconnected) => break (self.settings.copy_timeout.0, None),
                Err(RecvTimeoutError::Timeout) => {}
            }
            if polled.elapsed() >= POLL {
                self.poll(self.settings.copy_timeout.0);
                polled = Instant::now();
            }
        };
        let began = Instant::now();
        while self.copies.iter().any(|copy| copy.awaited.is_some()) && began.elapsed() < patience {
            self.poll(self.settings.copy_timeout.0);
            std::thread::sleep(POLL);
        }
        self.poll(Duration::ZERO);
        self.close();
    }

    fn prepare_device(&mut self, ordinal: u32) -> Result<(), String> {
        let (device, context) = self
            .shared
            .driver
            .as_ref()?
            .retain_primary(ordinal)
            .map_err(|f| f.to_string())?;
        self.owners.push((context, Some(device), None));
        self.prepare(context).map_err(|failure| failure.to_string())
    }

    fn prepare(&self, context: Context) -> Result<(), Failure> {
        let Ok(driver) = &self.shared.driver else {
            return Ok(());
        };
        if self
            .shared
            .pools
            .lock()
            .get(&context)
            .is_some_and(Result::is_ok)
        {
            return Ok(());
        }
        let pool = Pool::new(driver, context, self.settings.pool_size.0);
        self.shared.stats.lock().pinned_bytes += pool.as_ref().map_or(0, |pool| pool.size as u64);
        self.shared
            .pools
            .lock()
            .insert(context, pool.clone().or(Err(why::DRIVER_ERROR)));
        pool.map(drop)
    }

    fn poll(&mut self, timeout: Duration) {
        let shared = &*self.shared;
        let Ok(driver) = &shared.driver else { return };
        for mut copy in std::mem::take(&mut self.copies) {
            let buffer = &copy.buffer;
            let done = driver
                .enter(buffer.pool.context)
                .and_then(|_current| driver.is_complete(buffer.event()));
            let outcome = match done {
                // SAFETY: the event was recorded after the copy, on the same stream.
                Ok(true) => Some(Ok(unsafe { buffer.contents() })),
                Ok(false) => (copy.queued.elapsed() >= timeout).then_some(Err(why::TIMEOUT)),
                Err(failure) => Some(Err(shared.note(failure))),
            };
            let (finished, mut stats) = (matches!(done, Ok(true)), shared.stats.lock());
            // Dropped last, so that the buffer is free again by the time its trace is queued.
            let awaited = copy.awaited.take_if(|_| outcome.is_some());
            match (outcome, &awaited) {
                (Some(outcome), Some(awaited)) => {
                    stats.in_flight -= 1;
                    stats.set_aside += u64::from(!finished);
                    drop(stats);
                    shared.resolve(awaited, outcome);
                }
                // One that was set aside has finished after all.
                _ => {
                    stats.set_aside -= u64::from(finished);
                }
            }
            match finished {
                // SAFETY: its copy has run.
                true => unsafe { copy.buffer.give_back() },
                false => self.copies.push(copy),
            }
        }
        if let Some(failure) = shared.failure.lock().take() {
            self.warnings.warn(format_args!(
                "GPU capture: {failure}; tensors are exported without their data"
            ));
        }
    }

    fn close(mut self) {
        let Ok(driver) = &self.shared.driver else {
            return;
        };
        let pools = std::mem::take(&mut *self.shared.pools.lock());
        for pool in pools.values().flatten() {
            match pool.close(driver) {
                Ok(true) => self.shared.stats.lock().pinned_bytes -= pool.size as u64,
                kept => {
                    let cause = kept.map_or_else(
                        |failure| failure.to_string(),
                        |_| "a copy into it may still run".into(),
                    );
                    log::warn!(
                        "GPU capture leaves {} bytes of pinned memory allocated: {cause}",
                        pool.size
                    );
                    // Destroying the context would free the memory under that copy.
                    self.owners
                        .extract_if(.., |owner| owner.0 == pool.context)
                        .for_each(std::mem::forget);
                }
            }
        }
        for device in self.owners.iter().filter_map(|owner| owner.1) {
            if let Err(failure) = driver.release_primary(device) {
                log::warn!("GPU capture: {failure}");
            }
        }
    }
}
