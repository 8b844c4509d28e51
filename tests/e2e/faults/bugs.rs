//! A panic on one of the host's threads costs one trace.

use crate::support::process::passed_alone;
use crate::support::{PATIENCE, PROBE, Rig, builder};

/// The host calls this on its own threads, and from inside a plugin's call.
struct PanickingLog;

impl log::Log for PanickingLog {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        assert!(!record.args().to_string().contains("plugin probe"));
    }

    fn flush(&self) {}
}

#[test]
fn a_panic_on_a_worker_or_an_output_costs_one_trace_and_is_counted() {
    if passed_alone() {
        return;
    }
    log::set_logger(&PanickingLog).unwrap();
    log::set_max_level(log::LevelFilter::Warn);
    let rig = Rig::with(|folder| {
        builder(&[])
            .plugin(PROBE)
            .output("probe", folder.join("probe").display())
    });
    for model in ["first", "flood-log", "second", "format-refuse", "third"] {
        rig.chat(model);
    }
    rig.host.flush(PATIENCE).unwrap();

    let stats = rig.host.stats();
    assert_eq!(
        (stats.panics, stats.dropped, stats.queued),
        (1, [("panic", 1)].into(), 0)
    );
    assert_eq!(stats.outputs[0].dropped, [("formatter_failed", 1)].into());
    assert_eq!(rig.file("probe"), r#"["first","second","third"]"#);
    assert!(
        rig.spans()
            .iter()
            .all(|span| span["spanloom.failed_plugins"].is_null())
    );
}
