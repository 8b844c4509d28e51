//! The recent traces, on `/traces` and from the library. `plugins/report/page/test` looks at the page.

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use spanloom::admin::Admin;
use tower::ServiceExt;

use crate::support::process::Process;
use crate::support::{PATIENCE, Rig, net, tenants_chat};

fn get(headers: &[(&str, &str)]) -> Request<Full<Bytes>> {
    let add = |request: http::request::Builder, &(name, value)| request.header(name, value);
    let request = headers.iter().fold(Request::get("/traces"), add);
    request.body(Full::default()).unwrap()
}

async fn ask(admin: &Admin, headers: &[(&str, &str)]) -> Response<String> {
    let (head, body) = admin
        .clone()
        .oneshot(get(headers))
        .await
        .unwrap()
        .into_parts();
    let bytes = body.collect().await.unwrap().to_bytes();
    Response::from_parts(head, String::from_utf8(bytes.into()).unwrap())
}

#[tokio::test]
async fn on_loopback_it_checks_the_host_and_with_a_token_it_checks_that() {
    let loopback = [
        ("localhost:1", 200),
        ("[::1]", 200),
        ("localhost.example", 403),
    ];
    let mut open = Process::start(&["ext-proc", "--listen=0", "--admin=0"], &[]);
    let address = open.address_after("admin routes are on http://");
    open.wait_for_log(&format!("see the recent traces at http://{address}/traces"));
    for (host, status) in loopback {
        let mut wire = net::Wire::connect(address).await;
        wire.write(&format!("GET /traces HTTP/1.1\r\nhost: {host}\r\n\r\n"))
            .await;
        assert!(
            wire.read_to("\r\n").await.contains(&status.to_string()),
            "{host}"
        );
    }

    let flags = [
        "ext-proc",
        "--listen=0",
        "--admin=0",
        "--set=admin.token_env=TOKEN",
    ];
    let mut guarded = Process::start(&flags, &[("TOKEN", "dummy")]);
    let address = guarded.address_after("admin routes are on http://");
    // These are `user:dummy` and `dummy:wrong`.
    for (credentials, status) in [
        ("Bearer dummy", 200),
        ("Basic dXNlcjpkdW1teQ==", 200),
        ("Basic ZHVtbXk6d3Jvbmc=", 401),
        ("", 401),
    ] {
        let response = net::send(address, get(&[("authorization", credentials)])).await;
        assert_eq!(response.status(), status, "{credentials}");
    }
}

#[tokio::test]
async fn mounted_without_a_guard_it_is_closed_and_nothing_is_kept() {
    let rig = Rig::new(&[]);
    let admin = Admin::new(&rig.host).unwrap();
    assert_eq!(ask(&admin, &[("host", "localhost")]).await.status(), 403);
    assert!(
        rig.host
            .report()
            .unwrap_err()
            .to_string()
            .contains("recent.enabled")
    );

    let off = Rig::new(&[("recent.enabled", "false")]);
    let admin = Admin::new(&off.host).unwrap().unguarded();
    assert_eq!(ask(&admin, &[]).await.status(), 404);
}

#[tokio::test(flavor = "multi_thread")]
async fn it_has_content_only_by_its_setting_and_is_made_only_when_traces_have_come() {
    for has_content in [false, true] {
        let rig = Rig::new(&[
            ("record.content", "true"),
            ("recent.content", &has_content.to_string()),
        ]);
        let admin = Admin::new(&rig.host).unwrap().unguarded();
        let empty = ask(&admin, &[]).await;
        let version = [("if-none-match", empty.headers()["etag"].to_str().unwrap())];
        assert_eq!(ask(&admin, &version).await.status(), 304);

        // The error repeats the prompt.
        tokio::task::block_in_place(|| tenants_chat(&rig, "t", "my-model", "canary", true));
        assert_eq!(rig.spans().len(), 1);
        for page in [
            ask(&admin, &version).await.into_body(),
            rig.host.report().unwrap(),
        ] {
            assert!(page.contains("chat my-model"));
            assert_eq!(page.contains("canary"), has_content);
        }
    }
}

#[test]
fn the_ring_keeps_the_latest_traces_within_its_size() {
    let rig = Rig::new(&[("recent.enabled", "true"), ("recent.max_size", "64KiB")]);
    (0..500).for_each(|number| rig.chat(&format!("model-{number}.")));
    rig.host.flush(PATIENCE).unwrap();
    let page = rig.host.report().unwrap();
    assert!(page.contains("model-499.") && page.contains("model-490."));
    assert!(!page.contains("model-400.") && page.contains(r#"{"forgotten":4"#));
}
