//! What the proxy takes to start, to stand by, and to hold streams open.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::process::{DELIVERED, Process};
use crate::server::{CHAT, STREAM};
use crate::{client, figure, median};

const STARTS: usize = 9;
const IDLE: Duration = Duration::from_secs(10);

pub(crate) fn run() {
    raise_descriptor_limit();
    let (upstream, receiver) = (Process::server(), Process::server());
    let output = format!("--output=otlp-http=http://{}", receiver.address);
    let serving = |flags: &[&str]| {
        let proxy = Process::proxy(upstream.address, &[&[&*output], flags].concat());
        client::Client::connect(proxy.address).call(CHAT.request().as_bytes());
        proxy
    };
    let start = |flags| {
        let began = Instant::now();
        let _proxy = serving(flags);
        began.elapsed().as_secs_f64() * 1e3
    };
    let starts = |flags| median((0..STARTS).map(|_| start(flags)).collect());
    figure("start_warm_cache", starts(&[]), "ms");
    figure(
        "start_no_cache",
        starts(&["--set=cache.enabled=false"]),
        "ms",
    );

    let mut proxy = serving(&[]);
    proxy.wait_for_metric(DELIVERED, 1);
    let before = proxy.cpu_seconds();
    std::thread::sleep(IDLE);
    let share = (proxy.cpu_seconds() - before) / IDLE.as_secs_f64();
    figure("idle_cpu", share * 1e6, "us/s");
    figure("idle_memory", proxy.resident_megabytes(), "MB");

    // Over HTTP/1.1, 10,000 streams would take the proxy past a common limit of 20,000 descriptors.
    for (count, version) in [(1_000, 1), (1_000, 2), (10_000, 2)] {
        let mut proxy = serving(&[]);
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let _open = runtime.block_on(open_streams(proxy.address, count, version == 2));
        proxy.wait_for_metric("spanloom_traces_open", count);
        let name = format!("memory_{count}_streams_http{version}");
        figure(&name, proxy.resident_megabytes(), "MB");
    }
}

/// The servers inherit it.
pub(crate) fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    setrlimit(Resource::Nofile, Rlimit { current, maximum }).unwrap();
}

/// Each stream has had its first chunk.
pub(crate) async fn open_streams(proxy: SocketAddr, count: usize, http2: bool) -> Vec<Incoming> {
    let client = (Client::builder(TokioExecutor::new()).http2_only(http2)).build_http();
    let open = |_| async {
        let mut response = client.request(STREAM.post(proxy)).await.unwrap();
        assert_eq!(response.status(), 200);
        response.frame().await.unwrap().unwrap();
        response.into_body()
    };
    let opening = stream::iter(0..count).map(open);
    opening.buffer_unordered(64).collect().await
}
