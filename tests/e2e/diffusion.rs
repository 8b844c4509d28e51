//! Stages, the `diffusion` plugin, and requests for images.

use http::Request;
use serde_json::{Value, json};
use spanloom::inference::{DataType, TensorRole};
use spanloom::{SpanContext, Timestamp, stage};

use crate::recordings::encode;
use crate::support::process::Process;
use crate::support::spans::Span;
use crate::support::{Rig, answer, net, post, traceparent};

const IMAGES: &str = "/v1/images/generations";
const MODULE: &str = "diffusion";

/// A request from 100 to 1,100 ms, with stages that each name their parent's place in the list.
fn account(rig: &Rig, stages: &[(&str, Option<usize>, u64, u64)]) -> Vec<Span> {
    let at = |millis: u64| Timestamp::from_monotonic_nanos(millis * 1_000_000);
    let request = rig.host.tracer().request("request").at(at(100)).start();
    request
        .image_request()
        .model("m")
        .width(64)
        .height(32)
        .guidance(7.5);
    let mut handles = Vec::<spanloom::SpanHandle>::new();
    for &(name, parent, start, end) in stages {
        let span = parent
            .map_or(&*request, |parent| &handles[parent])
            .child(name)
            .at(at(start))
            .start();
        span.set_fact("stage.module", MODULE);
        let value = if name.ends_with(['1', '2']) {
            f32::NAN
        } else {
            f32::INFINITY
        };
        span.add_tensor(
            TensorRole::BackendOutput,
            "latents",
            DataType::Fp32,
            &[1],
            &value.to_le_bytes(),
        );
        handles.push(span.handle());
        span.end_at(at(end));
    }
    request.end_at(at(1100));
    rig.spans()
}

#[test]
fn the_request_says_where_the_time_went() {
    let spans = account(
        &Rig::new(&[("sampling.level", "timestamps,tensors")]),
        &[
            ("gpu_forward", None, 200, 1000),
            ("DenoisingStage", Some(0), 300, 800),
            ("denoising_step_0", Some(1), 300, 425),
            ("denoising_step_1", Some(1), 425, 800),
            ("DecodingStage", Some(0), 750, 950),
            ("My Refiner 7", None, 900, 2000),
        ],
    );
    let names: Vec<_> = spans.iter().map(|span| &*span.name).collect();
    assert_eq!(
        names,
        [
            "generate_content m",
            "gpu_forward",
            "denoising",
            "denoising_step",
            "denoising_step",
            "decoding",
            "My Refiner 7"
        ]
    );
    assert_eq!(
        spans[4].under("diffusion."),
        json!({"stage": "denoising", "step": 1})
    );
    let expected = json!({
        "request": true, "width": 64, "height": 32, "guidance_scale": 7.5,
        "stage_time.gpu_forward": 0.1, "stage_time.denoising": 0.5, "stage_time.decoding": 0.15,
        "stage_time.my_refiner": 0.15, "unattributed_time": 0.1,
        "steps.count": 2, "steps.mean_time": 0.25, "steps.max_time": 0.375, "steps.slowest": 1,
        "first_nan.stage": "denoising", "first_nan.step": 1, "first_nan.tensor": "latents",
    });
    assert_eq!(spans[0].under("diffusion."), expected);
}

#[test]
fn the_parts_add_up_however_stages_nest_and_overlap() {
    let (rig, mut random) = (Rig::new(&[]), fastrand::Rng::with_seed(6));
    for _ in 0..200 {
        let stage = |index: usize| {
            let (start, parent) = (random.u64(..1200), random.usize(..=index).checked_sub(1));
            (
                ["a", "b", "DecodingStage", "denoising_step_3"][random.usize(..4)],
                parent,
                start,
                start + random.u64(..600),
            )
        };
        let request = account(&rig, &(0..8).map(stage).collect::<Vec<_>>()).remove(0);
        let stages = request.under("diffusion.stage_time.");
        let parts = stages
            .as_object()
            .unwrap()
            .values()
            .chain([&request["diffusion.unattributed_time"]]);
        assert!(
            (parts.map(|part| part.as_f64().unwrap()).sum::<f64>() - 1.0).abs() < 1e-9,
            "{request:#?}"
        );
    }
}

#[test]
fn nothing_is_summed_for_a_partial_trace() {
    let rig = Rig::new(&[]);
    let request = rig.host.tracer().request("request").start();
    request.stage(MODULE, "DecodingStage", 1).end();
    rig.host.shutdown(crate::support::PATIENCE).unwrap();
    let [request, stage] = rig.spans().try_into().unwrap();
    assert_eq!(
        (request.under("diffusion."), &*stage.name),
        (json!({"partial": true}), "decoding")
    );
}

fn stages(rig: &Rig, parent: Option<SpanContext>) -> Vec<String> {
    let request = rig.host.tracer().request("request").parent(parent).start();
    request.stage(MODULE, "scheduler_dispatch", 1).end();
    request
        .stage(MODULE, "gpu_forward", 2)
        .stage("other", "inner", 1)
        .end();
    request.end();
    rig.spans().into_iter().map(|span| span.name).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn the_level_and_the_modules_choose_the_stages() {
    let rig = Rig::new(&[]);
    let (listener, admin) = net::listener().await;
    tokio::spawn(
        spanloom::admin::Admin::new(&rig.host)
            .unwrap()
            .serve(listener, std::future::pending()),
    );
    let set = |query: &str| {
        net::send(
            admin,
            Request::get(format!("/set_trace_level{query}"))
                .body("".into())
                .unwrap(),
        )
    };
    assert_eq!(
        stages(&rig, None),
        ["request", "scheduler_dispatch", "gpu_forward", "inner"]
    );
    assert_eq!(set("?level=1").await.body(), r#"{"level":1}"#);
    assert_eq!(
        stages(&rig, None),
        ["request", "scheduler_dispatch", "inner"]
    );
    assert_eq!(set("?level=-1").await.status(), 400);
    rig.host.set_detail(0);
    assert_eq!(
        (stages(&rig, None), set("").await.into_body()),
        (vec![], r#"{"level":0}"#.into())
    );
    assert_eq!(
        stages(&Rig::new(&[("sampling.modules", "['other']")]), None),
        ["request", "inner"]
    );
}

#[test]
fn a_handoff_carries_the_level_and_the_last_stage_through_a_host_that_is_off() {
    let (first, off, last) = (
        Rig::new(&[("sampling.detail", "1")]),
        Rig::new(&[("sampling.level", "off")]),
        Rig::new(&[]),
    );
    let request = first
        .host
        .tracer()
        .request("first")
        .parent(SpanContext::parse(&traceparent("01"), Some("a=1")))
        .start();
    request
        .stage(MODULE, "before", 1)
        .stage(MODULE, "nested", 1)
        .end();
    let sent = request.handoff().unwrap().to_string();
    request.end();
    let relayed = off
        .host
        .tracer()
        .request("relay")
        .parent(sent.parse::<SpanContext>().unwrap())
        .start()
        .handoff()
        .unwrap();
    assert_eq!(
        stages(&last, Some(relayed)),
        ["request", "scheduler_dispatch", "inner"]
    );

    let (before, after) = (
        first.spans(),
        crate::support::spans::from_json_lines(&last.file("spans.jsonl")),
    );
    assert!(after[0].is_child_of(&before[0]) && after[0].raw["traceState"] == "a=1");
    let linked = |span: &Span| span.raw["links"][0]["spanId"].clone();
    assert_eq!(
        [linked(&before[2]), linked(&after[1]), linked(&after[2])],
        [
            Value::Null,
            before[1].raw["spanId"].clone(),
            after[1].raw["spanId"].clone()
        ]
    );
    assert!("nonsense".parse::<SpanContext>().is_err());
}

#[test]
fn a_scope_ends_with_its_error_or_its_panic_and_has_its_threads_label() {
    let rig = Rig::new(&[]);
    let request = rig.host.tracer().request("request").start();
    let worker = std::thread::spawn(move || {
        stage::label_thread("worker", &[("tp", 1)]);
        assert!(
            request
                .in_stage(MODULE, "fails", 1, |_| "prompt".parse::<u8>())
                .is_err()
        );
        request.in_stage(MODULE, "panics", 1, |_| -> Result<(), u8> {
            std::panic::resume_unwind(Box::new(()))
        })
    });
    assert!(worker.join().is_err());
    let [_, fails, panics] = rig.spans().try_into().unwrap();
    assert!(fails.error().unwrap().ends_with("ParseIntError") && panics.error() == Some("panic"));
    assert_eq!(
        fails.under("thread."),
        json!({"name": "worker", "rank.tp": 1})
    );
}

#[test]
fn a_request_for_images_has_the_servers_times_and_never_its_images() {
    let rig = Rig::new(&[
        ("record.content", "true"),
        ("outputs.otlp-json.facts", "true"),
        ("http.max_body_size", "1MiB"),
    ]);
    let asked = json!({"model": "m", "prompt": "a fox", "size": "640x480", "n": 2, "num_inference_steps": 20, "guidance_scale": 4, "seed": 1});
    let images = json!([{"b64_json": "PIXELS"}, {"b64_json": "PIXELS".repeat(100_000)}]);
    let body = json!({"id": "i", "data": images, "inference_time_s": 0.5, "peak_memory_mb": 100})
        .to_string();
    for encoding in [0, 9] {
        let (bytes, encoding) = encode(body.as_bytes(), encoding);
        let mut answer = answer(200, "application/json", bytes);
        answer
            .headers_mut()
            .insert("content-encoding", encoding.parse().unwrap());
        answer.headers_mut().insert(
            "server-timing",
            "denoise;dur=0.002, post_denoise;dur=0.001, total;dur=250"
                .parse()
                .unwrap(),
        );
        let span = rig.exchange(post(IMAGES, asked.to_string()), answer);
        let mut found = span.under("diffusion.");
        let rest = found
            .as_object_mut()
            .unwrap()
            .remove("unattributed_time")
            .unwrap()
            .as_f64()
            .unwrap();
        assert!((rest + 3e-6 - (span.end - span.start) as f64 / 1e9).abs() < 1e-9);
        let expected = json!({
            "request": true, "prompt": "a fox", "width": 640, "height": 480, "image_count": 2, "requested_steps": 20,
            "guidance_scale": 4.0, "inference_time": 0.5, "server_time": 0.25, "peak_memory_mb": 100.0,
            "stage_time.denoise": 2e-6, "stage_time.post_denoise": 1e-6,
        });
        assert_eq!(
            (&*span.name, found, &span["gen_ai.output.type"]),
            ("generate_content m", expected, &json!("image"))
        );
    }
    assert!(!rig.file("spans.jsonl").contains("PIXELS"));
    let refused = rig.exchange(
        post(IMAGES, "{}"),
        answer(400, "application/json", r#"{"error":{"type":"bad_size"}}"#),
    );
    assert_eq!(refused.error(), Some("bad_size"));
}

#[tokio::test(flavor = "multi_thread")]
#[cfg(target_os = "linux")]
async fn an_answer_of_fifty_megabytes_is_not_held() {
    let (listener, upstream) = net::listener().await;
    tokio::spawn(net::serve(
        listener,
        None,
        async |request: Request<hyper::body::Incoming>| {
            let size: usize = request.uri().query().unwrap().parse().unwrap();
            let body = format!(
                r#"{{"data":[{{"b64_json":"{}"}}],"inference_time_s":2}}"#,
                "A".repeat(size)
            );
            http::Response::new(http_body_util::Full::<bytes::Bytes>::from(body))
        },
    ));
    let (mut process, proxy) = Process::proxy(
        upstream,
        &["--output=otlp-json=-", "--set=http.max_body_size=100MB"],
        &[],
    );
    net::send(proxy, post(&format!("{IMAGES}?1"), "{}")).await;
    let before = process.peak_kibibytes();
    assert!(
        net::send(proxy, post(&format!("{IMAGES}?50000000"), "{}"))
            .await
            .body()
            .len()
            > 50_000_000
    );
    assert!(process.peak_kibibytes() < before + 20_000);
    assert_eq!(
        crate::support::spans::from_json_lines(&process.stop().stdout)[1]["diffusion.inference_time"],
        2.0
    );
}
