//! The one host of an engine under `spanloom run`. It takes the spans that the engine's processes
//! have recorded, and gives those processes their settings.

use std::io::{self, BufReader};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::codec::engine::{Counts, Message, Origins};
use crate::pipeline::POLL;
use crate::pipeline::engine_folder::EngineFolder;
use crate::pipeline::gather::{EngineGathering, Released};
use crate::record::Recorder;
use crate::record::inference::leased_copy;
use crate::support::sync::Mutex;
use crate::support::thread;
use crate::{Error, Host};

const TICK: Duration = Duration::from_millis(50);
/// At the end, for the processes that outlive the command by a moment.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// For room in the workers' queue. Meanwhile the processes hold their traces.
const MAX_ROOM_WAIT: Duration = Duration::from_secs(2);
/// A buffer that has grown past this gives its memory back.
const MAX_KEPT_BYTES: usize = 1 << 20;

pub(crate) struct EngineHost {
    shared: Arc<Shared>,
    ticker: JoinHandle<()>,
}

struct Shared {
    recorder: Arc<Recorder>,
    gathering: Mutex<EngineGathering>,
    connections: AtomicUsize,
    is_stopping: AtomicBool,
}

impl EngineHost {
    pub(crate) fn start(host: &Host, folder: EngineFolder) -> Result<Self, Error> {
        let shared = Arc::new(Shared {
            recorder: host.tracer().0,
            gathering: Mutex::new(EngineGathering::new(host.config().collect.clone())),
            connections: AtomicUsize::new(0),
            is_stopping: AtomicBool::new(false),
        });
        let failed = |error| {
            Error::system(format!(
                "cannot use {}: {error}; set TMPDIR to another folder",
                folder.0.display()
            ))
        };
        let listener = folder.listen().map_err(failed)?;
        listener.set_nonblocking(true).map_err(failed)?;
        let mut published = String::new();
        publish(host, &folder, &mut published).map_err(failed)?;

        let (own, host) = (shared.clone(), host.clone());
        let ticker = thread::spawn("gather", move || {
            let mut next_number = 0;
            while !own.is_stopping.load(SeqCst) {
                // If this fails, the next round tries again.
                drop(publish(&host, &folder, &mut published));
                own.accept(&listener, &mut next_number);
                own.release(false);
                std::thread::park_timeout(TICK);
            }
            own.accept(&listener, &mut next_number);
        })?;
        Ok(Self { shared, ticker })
    }

    /// Reads what the processes have sent, and hands all of it to the workers.
    pub(crate) fn finish(self) {
        self.shared.is_stopping.store(true, SeqCst);
        self.ticker.thread().unpark();
        drop(self.ticker.join());
        let deadline = Instant::now() + LAST_WORDS;
        while self.shared.connections.load(SeqCst) > 0 && Instant::now() < deadline {
            self.shared.release(false);
            std::thread::sleep(POLL);
        }
        self.shared.release(true);
    }
}

fn publish(host: &Host, folder: &EngineFolder, published: &mut String) -> io::Result<()> {
    let settings = EngineFolder::settings(host.config(), &host.tracer().0.sampler)
        .map_err(io::Error::other)?;
    if settings != *published {
        folder.write_settings(&settings)?;
        *published = settings;
    }
    Ok(())
}

impl Shared {
    fn accept(self: &Arc<Self>, listener: &UnixListener, next_number: &mut u64) {
        while let Ok((socket, _)) = listener.accept() {
            let (own, number) = (self.clone(), *next_number);
            *next_number += 1;
            self.connections.fetch_add(1, SeqCst);
            let spawned = thread::spawn("engine", move || {
                own.recorder.intake.contain(|| own.read(socket, number));
                own.gathering.lock().note_gone(number);
                own.connections.fetch_sub(1, SeqCst);
            });
            if let Err(error) = spawned {
                self.connections.fetch_sub(1, SeqCst);
                log::warn!("a process of the engine is not traced: {error}");
            }
        }
    }

    /// Until the process closes its socket.
    fn read(&self, socket: UnixStream, number: u64) {
        let mut socket = BufReader::new(socket);
        let (mut frame, mut origins) = (Vec::new(), Origins::default());
        let keep = |data: &[u8]| {
            let mut lease = self.recorder.intake.tensor_budget.lease();
            lease.grow(data.len()).then(|| leased_copy(data, lease))
        };
        while let Ok(message) = Message::read(&mut socket, &mut frame) {
            match message {
                Message::Part(record) => {
                    let is_of_count = record.is_of_count;
                    if let Some(mut part) = record.into_trace(&mut origins, keep) {
                        self.gathering
                            .lock()
                            .add(part.take(), is_of_count, Instant::now());
                    }
                }
                Message::Status { held, counts } => {
                    self.gathering
                        .lock()
                        .note_held(number, held, Instant::now());
                    self.count(counts);
                }
            }
            if frame.capacity() > MAX_KEPT_BYTES {
                frame = Vec::new();
            }
            while self.gathering.lock().is_full() {
                std::thread::sleep(TICK);
            }
        }
    }

    fn count(&self, counts: Counts) {
        self.recorder
            .intake
            .counters
            .not_sampled
            .add(counts.not_sampled);
        for (pool, lost) in self.recorder.pools().zip(counts.lost) {
            pool.intake.counters.sampled.add(lost);
            pool.intake.counters.queue_full.add(lost);
        }
    }

    fn release(&self, is_last: bool) {
        let due = self.gathering.lock().take_due(is_last, Instant::now());
        let has_any = !due.is_empty();
        let mut deadline = Instant::now() + MAX_ROOM_WAIT;
        for released in due {
            self.recorder
                .intake
                .contain(|| self.submit(released, &mut deadline));
        }
        for pool in self.recorder.pools().filter(|_| has_any) {
            pool.intake.queue.wake();
        }
    }

    /// Waits for room until `deadline`, which moves on while the workers do.
    fn submit(&self, released: Released, deadline: &mut Instant) {
        let is_of_count = released.is_of_count;
        let Some(mut trace) = released.into_trace() else {
            return;
        };
        self.recorder
            .sampler
            .adopt(&mut trace.sampling, is_of_count);
        let measured = self
            .recorder
            .measured
            .as_ref()
            .filter(|_| trace.sampling.measured_only);
        let intake = &measured.unwrap_or(&self.recorder.traced).intake;
        let bytes = trace.footprint().min(intake.queue_budget.max());
        let has_room = || intake.queue.room() > 0 && intake.queue_budget.left() >= bytes;
        while !has_room() && Instant::now() < *deadline {
            intake.queue.wake();
            std::thread::sleep(POLL);
        }
        if has_room() {
            *deadline = Instant::now() + MAX_ROOM_WAIT;
        }
        intake.counters.sampled.increment();
        intake.submit_whole(trace, bytes);
    }
}
