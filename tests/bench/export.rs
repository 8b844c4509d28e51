//! How many spans a second reach a receiver that is far away.

use std::time::{Duration, Instant};

use crate::tracers::{Call, SPANS, Sdk, Spanloom, Tracer};
use crate::{figure, ratio, server};

const TURN: Duration = Duration::from_secs(5);
/// Requests stay this far ahead of the receiver, which fits in the SDK's queue.
const BACKLOG_SPANS: usize = 8000;

pub(crate) fn run() {
    let (ours, sdk) = (Spanloom::new(&[]), Sdk::new(1.0));
    server::delay_exports(ours.receiver.address);
    server::delay_exports(sdk.receiver.address);
    let [ours, sdk] = [&ours as &dyn Tracer, &sdk].map(spans_per_second);
    figure("export_spanloom", ours, "spans/s");
    figure("export_sdk", sdk, "spans/s");
    ratio("export_vs_sdk", ours, sdk);
}

fn spans_per_second(tracer: &dyn Tracer) -> f64 {
    let (began, mut recorded, mut arrived) = (Instant::now(), 0, 0);
    let calls = Call::many();
    while began.elapsed() < TURN {
        while recorded < arrived + BACKLOG_SPANS {
            tracer.request(&calls[recorded % calls.len()]);
            recorded += SPANS;
        }
        std::thread::sleep(Duration::from_millis(10));
        arrived = tracer.counts().arrived;
    }
    let rate = arrived as f64 / began.elapsed().as_secs_f64();
    tracer.flush();
    assert_eq!(tracer.counts().arrived, recorded, "spans were dropped");
    rate
}
