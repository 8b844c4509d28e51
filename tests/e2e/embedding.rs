//! The host as a guest in someone else's process.

use spanloom::llm::Operation;
use spanloom::{Host, SpanContext, Tracer};

use crate::support::allocator::allocations;
use crate::support::collector::Collector;
use crate::support::{PATIENCE, PROBE, Rig, builder, chat, eventually, net, traceparent};

fn allocations_of_a_request(tracer: &Tracer, parent: Option<SpanContext>) -> u64 {
    let before = allocations();
    let span = tracer.request("request").parent(parent).model("m").start();
    span.llm_request(Operation::Chat)
        .model("m")
        .temperature(0.5);
    span.child("child").start().add_event("event");
    span.set_attribute("key", "value");
    span.llm_usage().input_tokens(1);
    span.end();
    allocations() - before
}

#[test]
fn a_request_allocates_nothing_unsampled_and_nothing_once_the_pool_is_warm() {
    let rig = Rig::new(&[("sampling.rate", "0")]);
    let tracer = rig.host.tracer();
    let parent = |flags| SpanContext::parse(&traceparent(flags), Some("a=1"));
    assert!(allocations_of_a_request(&tracer, parent("01")) > 0);
    assert_eq!(rig.spans().len(), 2);
    for parent in [None, parent("00"), parent("01")] {
        assert_eq!(allocations_of_a_request(&tracer, parent), 0);
    }
    assert_eq!(rig.spans().len(), 2);
}

#[cfg(target_os = "linux")]
#[test]
fn a_request_makes_no_system_call_whether_the_host_is_busy_or_asleep() {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

    if crate::support::process::passed_alone() {
        return;
    }
    const BURSTS: [usize; 5] = [50, 1, 1, 50, 1];
    static ALLOWED: AtomicUsize = AtomicUsize::new(0);
    static DONE: AtomicUsize = AtomicUsize::new(0);

    let rig = Rig::new(&[]);
    let tracer = rig.host.tracer();
    // The pool grows to this, which may take memory from the system.
    drop(Vec::from_iter((0..50).map(|_| tracer.request("").start())));
    rig.spans();
    // It cannot end without a system call, so it ends with the process.
    std::thread::spawn(move || {
        // The allocator sets up a thread's arena when it is first used.
        drop(std::hint::black_box(vec![0u8; 1 << 16]));
        // Where there is no vDSO, reading the clock is a system call for everyone.
        let allowed = [(libc::SYS_clock_gettime, Vec::new())].into();
        let architecture = std::env::consts::ARCH.try_into().unwrap();
        let (kill, allow) = (SeccompAction::KillProcess, SeccompAction::Allow);
        let filter = SeccompFilter::new(allowed, kill, allow, architecture).unwrap();
        seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
        loop {
            if DONE.load(SeqCst) < ALLOWED.load(SeqCst) {
                allocations_of_a_request(&tracer, None);
                DONE.fetch_add(1, SeqCst);
            }
            std::hint::spin_loop();
        }
    });
    for burst in BURSTS {
        std::thread::sleep(std::time::Duration::from_millis(100));
        let requests = ALLOWED.fetch_add(burst, SeqCst) + burst;
        eventually("they are recorded", || DONE.load(SeqCst) == requests);
        assert_eq!(rig.spans().len(), 2 * burst);
    }
}

/// From start to drop, over both network protocols and with a plugin that imports WASI.
fn whole_life(collector: &Collector) {
    let host = builder(&[])
        .plugin(PROBE)
        .output("otlp-grpc", collector.url())
        .output("otlp-http", collector.url())
        .build()
        .unwrap();
    chat(&host, "m");
    host.reload_plugins().unwrap();
    host.flush(PATIENCE).unwrap();
    chat(&host, "m");
    drop(host);
    assert_eq!(
        std::mem::take(&mut collector.received.lock().spans).len(),
        4
    );
}

#[test]
fn it_needs_no_runtime_and_works_inside_either_kind() {
    use tokio::runtime::{Builder, Runtime};

    let elsewhere = Runtime::new().unwrap();
    let collector = elsewhere.block_on(Collector::start(&[]));
    whole_life(&collector);
    // Without drivers, so that any use of the embedder's timers or sockets would panic.
    for mut runtime in [Builder::new_current_thread(), Builder::new_multi_thread()] {
        (runtime.build().unwrap()).block_on(async { whole_life(&collector) });
    }
}

#[test]
fn two_hosts_share_nothing() {
    let first = Rig::new(&[("resource.service.name", "first")]);
    let second = Rig::new(&[("plugins.genai.enabled", "false"), ("sampling.rate", "2")]);
    for _ in 0..4 {
        first.chat("m");
        second.chat("m");
    }
    let seen = |rig: &Rig| {
        let spans = rig.spans();
        (
            spans.len(),
            spans[0].name.clone(),
            spans[0].resource["service.name"].clone(),
        )
    };
    assert_eq!(seen(&first), (4, "chat m".into(), "first".into()));
    drop(first);
    (0..2).for_each(|_| second.chat("m"));
    assert_eq!(seen(&second), (3, "request".into(), "spanloom".into()));
}

/// Other tests would spoil what this one looks at, so it runs again in a process of its own.
#[cfg(target_os = "linux")]
#[test]
fn it_leaves_nothing_in_the_process_but_the_handlers_of_wasmtime() {
    if crate::support::process::passed_alone() {
        return;
    }
    let status = |field: &str, radix| {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let value = status
            .split_once(field)
            .unwrap()
            .1
            .split_whitespace()
            .next();
        u64::from_str_radix(value.unwrap(), radix).unwrap()
    };
    let (threads, caught, ignored) = (
        status("Threads:", 10),
        status("SigCgt:", 16),
        status("SigIgn:", 16),
    );

    let (_port, down) = net::closed_port();
    let folder = tempfile::tempdir().unwrap();
    let host = Host::builder()
        .set("cache.dir", folder.path().join("cache").display())
        .output("otlp-grpc", format!("http://{down}"))
        .output("waterfall", folder.path().join("out").display())
        .build()
        .unwrap();
    let processor = spanloom::otel_0_33::SpanProcessor::new(&host).unwrap();
    chat(&host, "m");
    eventually("a plugin runs", || host.stats().outputs[1].delivered == 1);
    drop((processor, host));
    eventually("its threads end", || status("Threads:", 10) == threads);

    let faults = [4, 7, 8, 11].map(|signal| 1 << (signal - 1));
    assert_eq!(
        status("SigCgt:", 16) & !caught & !faults.iter().sum::<u64>(),
        0
    );
    assert_eq!(status("SigIgn:", 16), ignored);
    assert_eq!(log::max_level(), log::LevelFilter::Off);
    assert!(rustls::crypto::CryptoProvider::get_default().is_none());
    rayon::ThreadPoolBuilder::new().build_global().unwrap();
}

/// Losing one of these would break callers as surely as losing a method.
const _: () = {
    const fn shared<T: Send + Sync + std::fmt::Debug + 'static>() {}
    shared::<Host>();
    shared::<Tracer>();
    shared::<spanloom::Span>();
    shared::<spanloom::SpanHandle>();
    shared::<SpanContext>();
    shared::<spanloom::Stats>();
    shared::<spanloom::Error>();
    shared::<spanloom::http::TraceLayer>();
    shared::<spanloom::admin::Admin>();
    shared::<spanloom::collect::Collector>();
    shared::<spanloom::proxy::Proxy>();
};
