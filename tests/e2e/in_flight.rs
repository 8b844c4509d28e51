//! The requests in flight for each model, on spans and as a gauge.

use spanloom::llm::Operation;

use crate::support::net::{self, Wire, samples};
use crate::support::{Rig, eventually, tenants_chat};

fn gauge(rig: &Rig, model: &str) -> Option<u64> {
    let page = samples(&rig.host.prometheus_metrics());
    let name = format!("requests_in_flight{{model=\"{model}\"}}");
    page.into_iter()
        .find(|(key, _)| key.ends_with(&name))
        .map(|(_, count)| count)
}

#[tokio::test(flavor = "multi_thread")]
async fn the_proxy_counts_every_request_of_the_model_whatever_the_sampling() {
    for settings in [
        [("metrics.enabled", "false")],
        [("metrics.enabled", "true")],
        [("sampling.models.other.rate", "4")],
    ] {
        let rig = Rig::new(&[&settings[..], &[("sampling.rate", "4")]].concat());
        let (upstream, address) = net::listener().await;
        let proxy = rig.proxy(&format!("http://{address}")).await;
        let mut streams = Vec::new();
        for model in ["m"; 8].into_iter().chain(["other"]) {
            streams.push(Wire::open_stream(proxy, &upstream, model).await);
        }
        assert_eq!((gauge(&rig, "m"), gauge(&rig, "other")), (Some(8), Some(1)));
        let (client, server) = &mut streams[0];
        server.chunk("").await;
        client.read_to("0\r\n\r\n").await;
        assert_eq!(gauge(&rig, "m"), Some(7));
        drop(streams);
        eventually("none is in flight", || gauge(&rig, "m") == Some(0));

        let of_model = rig.spans().into_iter().filter(|span| span.name == "chat m");
        let mut counts: Vec<_> = of_model
            .map(|span| {
                span.attributes["request.others_in_flight"]
                    .as_u64()
                    .unwrap()
            })
            .collect();
        counts.sort_unstable();
        assert!(
            matches!(counts[..], [first, second] if second == first + 4),
            "{counts:?}"
        );
    }
}

#[test]
fn a_program_counts_the_requests_that_name_their_model() {
    let rig = Rig::new(&[("sampling.parent", "follow")]);
    let tracer = rig.host.tracer();
    let unsampled = crate::support::traceparent("00").parse().ok();
    let first = tracer.request("first").parent(unsampled).model("m").start();
    assert!(first.is_in_flight() && !first.is_recording());
    let second = tracer.request("second").model("m").start();
    second.llm_request(Operation::Chat).model("m");
    assert_eq!(gauge(&rig, "m"), Some(2));
    drop((first, second));
    assert_eq!(gauge(&rig, "m"), Some(0));
    assert_eq!(rig.span().attributes["request.others_in_flight"], 1);
}

#[test]
fn a_model_that_the_upstream_refused_is_no_label() {
    let rig = Rig::new(&[]);
    tenants_chat(&rig, "t", "made up", "hi", true);
    tenants_chat(&rig, "t", "served", "hi", false);
    assert_eq!(
        (gauge(&rig, "made up"), gauge(&rig, "served")),
        (None, Some(0))
    );
}
