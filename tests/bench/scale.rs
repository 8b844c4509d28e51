//! How the processor time of a conversion grows with a trace.

use std::time::Duration;

use spanloom::Host;
use spanloom::convert::Converter;

use crate::process::{CACHE, Process};
use crate::subject::process_nanos;
use crate::{median, ratio};

#[path = "../e2e/support/shapes.rs"]
mod shapes;

const ROUNDS: usize = 15;

pub(crate) fn run() {
    let receiver = Process::server();
    let host = Host::builder()
        .set("cache.dir", CACHE)
        .output("otlp-http", format!("http://{}", receiver.address))
        .build()
        .unwrap();
    let convert = |file: &str| {
        let before = process_nanos();
        let mut converter = Converter::new(&host);
        converter.read(file.as_bytes()).unwrap();
        converter.finish().unwrap();
        host.flush(Duration::from_secs(60)).unwrap();
        process_nanos() - before
    };
    for (name, make) in shapes::ALL {
        let [small, large] =
            [make(1), make(10)].map(|file| median((0..ROUNDS).map(|_| convert(&file)).collect()));
        ratio(&format!("ten_times_{name}"), large, small);
    }
    assert!(host.stats().plugins.iter().all(|one| one.failures == 0));
}
