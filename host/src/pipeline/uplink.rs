//! Sends the traces of an engine's process to the host of `spanloom run`.
//!
//! Workers write each trace to the host's socket. If the host is slow, the workers block, and their queue
//! fills and counts the traces that it drops. Request threads never block.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use super::Pipeline;
use super::engine_folder::EngineFolder;
use super::work_queue::WorkQueue;
use crate::Error;
use crate::codec::engine::{Counts, Message, TraceRecord};
use crate::model::Trace;
use crate::support::counter::Counter;
use crate::support::sync::Mutex;
use crate::support::thread;

/// How often ended spans are sent and the settings are reread. A kill loses at most one period's spans.
const PERIOD: Duration = Duration::from_millis(100);
/// A buffer that has grown past this gives its memory back.
const MAX_KEPT_BYTES: usize = 1 << 20;

pub(crate) struct Uplink {
    pub(crate) folder: EngineFolder,
    connection: Mutex<Connection>,
    /// Traces that could not be written: one counter for traced requests, one for measured-only requests.
    unsent: [Counter; 2],
}

#[derive(Default)]
struct Connection {
    socket: Option<UnixStream>,
    frame: Vec<u8>,
    has_warned: bool,
}

impl Uplink {
    pub(crate) fn new(folder: EngineFolder) -> Self {
        Self {
            folder,
            connection: Mutex::default(),
            unsent: Default::default(),
        }
    }

    pub(super) fn send_trace(&self, trace: &Trace, is_of_count: bool) {
        if !self.send(&Message::Part(TraceRecord::of(trace, is_of_count).into())) {
            self.unsent[usize::from(trace.sampling.measured_only)].increment();
        }
    }

    fn send(&self, message: &Message<'_>) -> bool {
        let mut connection = self.connection.lock();
        let result = connection.write(&self.folder, message);
        if let Err(error) = &result
            && !std::mem::replace(&mut connection.has_warned, true)
        {
            log::warn!(
                "the host of `spanloom run` cannot be reached, so spans are dropped: {error}"
            );
        }
        if connection.frame.capacity() > MAX_KEPT_BYTES {
            connection.frame = Vec::new();
        }
        result.is_ok()
    }
}

impl Connection {
    fn write(&mut self, folder: &EngineFolder, message: &Message<'_>) -> io::Result<()> {
        let mut socket = self.socket.take().map_or_else(|| folder.connect(), Ok)?;
        message.write(&mut self.frame)?;
        socket.write_all(&self.frame)?;
        self.socket = Some(socket);
        Ok(())
    }
}

/// Starts the thread that passes on the ended spans of open traces, and follows the host's settings.
/// `settings` is the text that the pipeline began with.
pub(crate) fn start(pipeline: Arc<Pipeline>, mut settings: String) -> Result<(), Error> {
    let run = move || {
        let Some(uplink) = &pipeline.uplink else {
            return;
        };
        let (mut reported, mut had_held) = (Counts::default(), false);
        while !pipeline.is_stopped() {
            std::thread::sleep(PERIOD);
            pipeline.recorder.intake.contain(|| {
                follow_settings(&pipeline, uplink, &mut settings);
                let pools = || pipeline.recorder.pools();
                pools().for_each(|pool| pool.pass_on_ended_spans());
                let held = Vec::from_iter(pools().flat_map(|pool| pool.held_spans()));
                for pool in pools().filter(|_| !held.is_empty()) {
                    pool.intake.queue.wake();
                }
                let total = counts(&pipeline, uplink);
                let has_news = std::mem::replace(&mut had_held, !held.is_empty())
                    || had_held
                    || total != reported;
                let counts = Counts {
                    not_sampled: total.not_sampled - reported.not_sampled,
                    lost: [0, 1].map(|queue| total.lost[queue] - reported.lost[queue]),
                };
                if has_news && uplink.send(&Message::Status { held, counts }) {
                    reported = total;
                }
            });
        }
    };
    thread::spawn("uplink", run).map(drop)
}

fn counts(pipeline: &Pipeline, uplink: &Uplink) -> Counts {
    let lost = [
        pipeline.traced.lost(),
        pipeline.measured.as_ref().map_or(0, WorkQueue::lost),
    ];
    Counts {
        not_sampled: pipeline.recorder.intake.counters.not_sampled.get(),
        lost: [0, 1].map(|queue| lost[queue] + uplink.unsent[queue].get()),
    }
}

fn follow_settings(pipeline: &Pipeline, uplink: &Uplink, known: &mut String) {
    if let Ok(text) = uplink.folder.settings_text()
        && text != *known
        && let Ok(config) = uplink
            .folder
            .read_settings()
            .and_then(|layers| layers.config())
        && pipeline.recorder.sampler.replace(&config.sampling).is_ok()
    {
        *known = text;
    }
}
