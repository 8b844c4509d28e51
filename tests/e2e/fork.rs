//! A forked child. `tests/python` has children under load, workers and exits.

#![allow(unsafe_code, reason = "only the C library can fork")]

use crate::support::process::passed_alone;
use crate::support::{PATIENCE, Rig, spans};

#[test]
fn a_child_records_on_a_host_of_its_own_and_leaves_its_parents_alone() {
    if passed_alone() {
        return;
    }
    let rig = Rig::new(&[]);
    let tracer = rig.host.tracer();
    rig.chat("before");
    let open = tracer.request("open").start();

    // SAFETY: the child runs only the library, and leaves without unwinding.
    let child = unsafe { libc::fork() };
    if child == 0 {
        open.set_attribute("in child", true);
        let is_inert = open.is_trace_closed() && !open.child("lost").start().is_recording();
        tracer.request("child").parent(open.handoff()).start().end();
        drop(open);
        // The last handle shuts the child's host down. The folder is the parent's to remove.
        let Rig { host, folder, .. } = rig;
        std::mem::forget(folder);
        drop(host);
        // SAFETY: it has no conditions.
        unsafe { libc::_exit(i32::from(!is_inert)) };
    }
    let mut status = -1;
    // SAFETY: `status` is a local.
    unsafe { libc::waitpid(child, &mut status, 0) };
    assert_eq!(status, 0);

    tracer.request("after").start().end();
    open.end();
    rig.host.flush(PATIENCE).unwrap();
    let own = rig.spans();
    assert_eq!(
        Vec::from_iter(own.iter().map(|span| &*span.name)),
        ["chat before", "after", "open"]
    );
    assert!(own[2]["in child"].is_null());
    let childs = spans::from_json_lines(&rig.file(&format!("spans.{child}.jsonl")));
    assert!(childs.len() == 1 && childs[0].is_child_of(&own[2]));
    assert_ne!(childs[0].raw["spanId"], own[1].raw["spanId"]);
    assert_eq!(childs[0].resource["process.pid"], child);
}
