//! A trace that outgrows `record.max_trace_size` is passed on in parts.

use std::collections::HashMap;

use serde_json::Value;
use spanloom::llm::Operation;
use spanloom::{Span, SpanHandle};

use crate::support::{PATIENCE, Rig, builder, eventually};

const CALLS: usize = 100;

fn rig(settings: &[(&str, &str)]) -> Rig {
    Rig::with(|folder| {
        builder(settings)
            .set("record.max_trace_size", "16KiB")
            .output("usage", folder.join("usage").display())
    })
}

/// An agent's span with the sum of the calls beneath it, of which the one numbered `failing` fails.
fn run_agent(rig: &Rig, failing: Option<usize>) {
    let agent = rig.host.tracer().request("agent").start();
    agent.set_attribute("tenant.id", "search");
    let turn = agent.child("turn").start();
    for number in 0..CALLS {
        let call = turn.child("call").start();
        call.llm_request(Operation::Chat).model("m");
        call.llm_usage().input_tokens(10).output_tokens(1);
        call.set_attribute("notes", "x".repeat(1000));
        if failing == Some(number) {
            call.record_error("timeout", "too slow");
        }
    }
    agent.set_attribute("gen_ai.operation.name", "invoke_agent");
    agent.set_attribute("gen_ai.usage.input_tokens", 10 * CALLS as i64);
}

#[track_caller]
fn assert_each_call_is_billed_once(rig: &Rig) {
    rig.host.flush(PATIENCE).unwrap();
    let log = rig.file("usage");
    let lines = Vec::from_iter(log.lines().map(|line| line.parse::<Value>().unwrap()));
    assert_eq!(lines.len(), CALLS, "{log}");
    for line in lines {
        assert!(
            line["input_tokens"] == 10 && line["tenant.id"] == "search",
            "{line}"
        );
    }
}

#[test]
fn every_call_under_a_long_agent_is_exported_and_billed_to_its_tenant() {
    let rig = rig(&[]);
    run_agent(&rig, None);
    assert_each_call_is_billed_once(&rig);
    let spans = rig.spans();
    assert_eq!(spans.len(), CALLS + 2);
    assert!(spans.iter().all(|span| span["spanloom.partial"].is_null()));
    let stats = rig.host.stats();
    assert_eq!((stats.partial, stats.open), (0, 0));

    let rig = self::rig(&[("sampling.rate", "0")]);
    run_agent(&rig, None);
    assert_each_call_is_billed_once(&rig);
    assert_eq!(rig.spans().len(), 0);
}

#[test]
fn no_part_is_exported_before_a_keep_rule_holds_and_every_part_after() {
    let settings = [("sampling.rate", "0"), ("sampling.keep.errors", "true")];
    for (failing, exported, marks) in [
        (None, 0..=0, 0),
        (Some(0), 102..=102, 0),
        (Some(50), 52..=62, 1),
    ] {
        let rig = rig(&settings);
        run_agent(&rig, failing);
        assert_each_call_is_billed_once(&rig);
        let spans = rig.spans();
        assert!(exported.contains(&spans.len()), "{}", spans.len());
        let marked = spans
            .iter()
            .filter(|span| span["spanloom.partial"] == "size");
        assert_eq!(marked.count(), marks);
    }
}

#[test]
fn spans_that_end_in_any_order_keep_their_parents_and_values() {
    let mut random = fastrand::Rng::with_seed(27);
    let rig = Rig::new(&[("record.max_trace_size", "32KiB")]);
    let root = rig.host.tracer().request("0").start();
    let id = |span: &SpanHandle| span.context().unwrap().span_id().to_string();
    let mut handles = vec![root.handle()];
    let mut parents = HashMap::new();
    let mut open = Vec::<(Span, i64)>::new();
    for number in 1..3000_i64 {
        // The parent may have ended, and been passed on.
        let parent = &handles[random.usize(..handles.len())];
        let span = parent.child(&number.to_string()).start();
        parents.insert(number.to_string(), id(parent));
        span.set_attribute("list", &[number, number][..]);
        span.add_link(root.context().unwrap());
        handles.push(span.handle());
        open.push((span, number));
        if open.len() > 20 {
            let (span, number) = open.swap_remove(random.usize(..open.len()));
            span.add_event_at("done", spanloom::Timestamp::now(), [("n", number.into())]);
            span.set_attribute("text", number.to_string());
        }
        handles[random.usize(..handles.len() / 2 + 1)].set_fact("late", &[0_i64][..]);
        if number % 500 == 0 {
            rig.host.flush(PATIENCE).unwrap();
        }
    }
    drop((open, root));
    let spans = rig.spans();
    assert_eq!(spans.len(), 3000);
    for span in spans.iter().filter(|span| span.name != "0") {
        let number: i64 = span.name.parse().unwrap();
        assert_eq!(span.raw["parentSpanId"], parents[&span.name]);
        assert_eq!(span["list"], serde_json::json!([number, number]));
        assert!(span["text"].is_null() || span["text"] == span.name);
        assert_eq!(span.events.len(), usize::from(!span["text"].is_null()));
    }
}

#[test]
fn an_old_trace_in_which_spans_still_end_is_passed_on_and_stays_open() {
    let rig = Rig::new(&[("record.max_trace_age", "1s")]);
    let agent = rig.host.tracer().request("agent").start();
    eventually("two parts have left", || {
        agent.child("call").start().end();
        rig.host.stats().sampled >= 3
    });
    assert!(!agent.is_trace_closed());
}
