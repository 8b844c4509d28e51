//! The manual's Rust, with what each snippet takes for given. It is compiled, and never run.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::routing::post;
use cudarc::driver::{CudaSlice, CudaStream};
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::SdkTracerProvider;
use spanloom::admin::Admin;
use spanloom::gpu::GpuCapture;
use spanloom::http::TraceLayer;
use spanloom::inference::TensorRole;
use spanloom::llm::Operation;
use spanloom::{Host, Span, SpanContext, Tracer};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::prelude::*;

type Done = Result<(), Box<dyn std::error::Error>>;

fn library(traceparent: &str) -> Done {
    let host = spanloom::Host::builder().output("otlp-grpc", "http://127.0.0.1:4317").build()?;
    let tracer = host.tracer();

    let span = tracer.request("request").parent(SpanContext::parse(traceparent, None)).start();
    span.llm_request(Operation::Chat).model("smollm2").max_tokens(40);
    span.child("tokenize").start().end();
    span.llm_usage().input_tokens(41).output_tokens(8);
    span.end();

    host.shutdown(Duration::from_secs(5))?;
    Ok(())
}

async fn gateway(chat: fn() -> std::future::Ready<()>, listener: tokio::net::TcpListener, stop: std::future::Ready<()>) -> Done {
    let host = spanloom::Host::builder().output("otlp-grpc", "http://127.0.0.1:4317").build()?;
    let app = Router::new()
        .route("/v1/chat/completions", post(chat))
        .layer(TraceLayer::new(&host))
        .nest_service("/admin", Admin::new(&host)?);
    axum::serve(listener, app).with_graceful_shutdown(stop).await?;
    host.shutdown(Duration::from_secs(5))?;
    Ok(())
}

fn with_the_sdk(host: Host, app: Router) -> Done {
    let provider = SdkTracerProvider::builder()
        .with_span_processor(spanloom::otel_0_33::SpanProcessor::new(&host)?)
        .build();
    tracing_subscriber::registry()
        .with(LevelFilter::INFO) // Below this, each HTTP/2 connection is a span.
        .with(tracing_opentelemetry::layer().with_tracer(provider.tracer("gateway")))
        .init();
    let app = app.layer(TraceLayer::new(&host).under_current_span());
    Ok(())
}

fn stages(request: Span, tracer: Tracer, message: &str, send: fn(Option<String>) -> Done) -> Done {
    request.in_stage("diffusion", "scheduler_dispatch", 1, |_| {
        send(request.handoff().map(|context| context.to_string()))
    })?;

    // In the worker's process:
    spanloom::stage::label_thread("worker", &[("tp", 0)]);
    let work = tracer.request("worker").parent(message.parse::<SpanContext>().ok()).start();
    let forward = work.stage("diffusion", "gpu_forward", 2);
    Ok(())
}

fn gpu(host: Host, span: Span, stream: Arc<CudaStream>, mut logits: CudaSlice<f32>, queue_the_model: fn(&CudaStream, &mut CudaSlice<f32>) -> Done) -> Done {
    let gpu = GpuCapture::new(&host)?;
    gpu.prepare(0)?;

    // In a request:
    let timer = gpu.time_stream(&span, &stream);
    queue_the_model(&stream, &mut logits)?;
    timer.end();
    gpu.add_slice(&span, TensorRole::BackendOutput, "logits", &[1, 1024], &logits.as_view(), &stream);

    // Before the host's shutdown:
    let stats = gpu.shutdown(Duration::from_secs(5));
    Ok(())
}
