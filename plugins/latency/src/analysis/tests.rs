//! Checks that the analysis finds planted causes, and finds nothing in pure noise.

use fastrand::Rng;

use super::*;
use crate::Stage;

/// The random parameters of a request. A test plants its cause by changing them.
struct Draw {
    tenant: u32,
    pod: u32,
    prompt: f64,
    is_cached: bool,
    answer: f64,
    load: u32,
    wait: f64,
    prefill: f64,
    per_token: f64,
    is_streamed: bool,
    weight: f64,
}

fn log_normal(random: &mut Rng, median: f64, sigma: f64) -> f64 {
    let normal = (0..12).map(|_| random.f64()).sum::<f64>() - 6.0;
    median * (sigma * normal).exp()
}

/// `plant` returns whether the request is traced.
fn explain(seed: u64, requests: u64, plant: impl Fn(&mut Draw, &mut Rng) -> bool) -> Explanation {
    let (mut analysis, random) = (Analysis::default(), &mut Rng::with_seed(seed));
    for number in 0..requests {
        let mut draw = Draw {
            tenant: random.u32(..10),
            pod: random.u32(..4),
            prompt: log_normal(random, 500.0, 0.8).round(),
            is_cached: random.f64() < 0.8,
            answer: log_normal(random, 100.0, 1.0).ceil(),
            load: random.u32(..8),
            wait: log_normal(random, 0.03, 0.5),
            prefill: log_normal(random, 0.1, 0.4),
            per_token: log_normal(random, 0.02, 0.2),
            is_streamed: true,
            weight: 1.0,
        };
        if plant(&mut draw, random) {
            analysis.add(&request(number, &draw));
        }
    }
    analysis.explain(0)
}

fn request(number: u64, draw: &Draw) -> Request {
    let stage = |(name, seconds): (&str, _)| Stage {
        name: name.into(),
        seconds,
        is_before_first_token: true,
    };
    let stages = [("wait", draw.wait), ("prefill", draw.prefill)].map(stage);
    let attributes = [
        ("tenant.id", format!("t{}", draw.tenant)),
        ("pod", format!("p{}", draw.pod)),
        ("session.id", (number / 4).to_string()),
        ("url.path", "/v1/chat/completions".into()),
    ];
    Request {
        model: Some("m".into()),
        start_unix_nanos: number * 100_000_000_000,
        duration: draw.wait + draw.prefill + draw.per_token * draw.answer,
        first_token: draw.is_streamed.then_some(draw.wait + draw.prefill),
        per_token: draw.is_streamed.then_some(draw.per_token),
        stages: if draw.is_streamed {
            stages.into()
        } else {
            Vec::new()
        },
        input_tokens: Some(draw.prompt),
        cached_tokens: Some(if draw.is_cached { draw.prompt } else { 0.0 }),
        output_tokens: Some(draw.answer),
        in_flight: Some(draw.load.into()),
        weight: Some(draw.weight),
        attributes: attributes.map(|(key, value)| (key.into(), value)).into(),
        owner: Some(0),
        ..Request::default()
    }
}

fn planted(requests: u64, plant: impl Fn(&mut Draw, &mut Rng)) -> Explanation {
    explain(1, requests, |draw, random| {
        plant(draw, random);
        true
    })
}

fn conditions(explanation: &Explanation) -> Vec<(Measure, Condition)> {
    let of_group = |group: &SlowGroup| {
        let own = group.causes.iter().filter(|cause| !cause.is_about_others);
        Vec::from_iter(own.filter_map(|cause| Some((group.measure, cause.condition.clone()?))))
    };
    explanation.groups.iter().flat_map(of_group).collect()
}

fn attribute(key: &str, value: &str) -> Condition {
    Condition::Attribute(key.into(), value.into())
}

#[test]
fn pure_noise_seldom_gives_a_finding() {
    for (requests, runs) in [(8, 200), (30, 200), (300, 100), (3000, 10)] {
        for is_streamed in [true, false] {
            let run = |seed| {
                explain(seed, requests, |draw, _| {
                    draw.is_streamed = is_streamed;
                    true
                })
            };
            let alarms: Vec<_> = (0..runs)
                .map(run)
                .filter(|found| !found.groups.is_empty())
                .collect();
            assert!(alarms.len() as u64 * 50 <= runs, "{requests}: {alarms:#?}");
        }
    }
    assert_eq!(
        planted(500, |_, _| ()).otherwise,
        "Nothing stands out among 500 requests."
    );
}

#[test]
fn a_tenants_first_token_and_a_pods_time_per_token_are_explained_apart() {
    for requests in [200, 2000, 50_000] {
        let found = planted(requests, |draw, _| {
            draw.prefill *= if draw.tenant == 3 { 6.0 } else { 1.0 };
            draw.per_token *= if draw.pod == 1 { 2.5 } else { 1.0 };
        });
        let expected = [
            (Measure::FirstToken, attribute("tenant.id", "t3")),
            (Measure::PerToken, attribute("pod", "p1")),
        ];
        assert_eq!(conditions(&found), expected, "{found:#?}");
        assert!(
            found.groups[0].causes[0]
                .text
                .contains("extra time in prefill")
        );
    }
}

#[test]
fn long_prompts_cache_misses_and_load_are_each_found() {
    let long = planted(1000, |draw, _| draw.prefill *= draw.prompt / 500.0);
    assert!(
        matches!(
            conditions(&long)[..],
            [(_, Condition::InputTokens(400.0..))]
        ),
        "{long:#?}"
    );
    let missed = planted(1000, |draw, _| {
        draw.prefill *= if draw.is_cached { 1.0 } else { 5.0 }
    });
    assert_eq!(
        conditions(&missed),
        [(Measure::FirstToken, Condition::CacheMiss)]
    );
    let loaded = planted(1000, |draw, _| {
        draw.wait += if draw.load >= 6 { 2.0 } else { 0.0 }
    });
    assert_eq!(
        conditions(&loaded),
        [(Measure::FirstToken, Condition::InFlight(6.0))]
    );
}

#[test]
fn a_second_cause_and_a_rare_one_are_found() {
    let found = planted(3000, |draw, random| {
        draw.tenant = if random.f64() < 0.01 { 99 } else { draw.tenant };
        draw.prefill *= if draw.tenant == 99 { 30.0 } else { 1.0 };
        draw.prefill *= if draw.pod == 2 { 4.0 } else { 1.0 };
    });
    let expected = [attribute("pod", "p2"), attribute("tenant.id", "t99")];
    assert_eq!(
        conditions(&found),
        expected.map(|one| (Measure::FirstToken, one))
    );
}

#[test]
fn a_stage_that_grew_is_found_without_any_trait() {
    let found = planted(1000, |draw, random| {
        draw.wait += if random.f64() < 0.03 { 3.0 } else { 0.0 }
    });
    assert_eq!(conditions(&found), []);
    assert!(
        found.groups[0].causes[0]
            .text
            .starts_with("They spent the extra time waiting")
    );
}

#[test]
fn long_answers_explain_nothing_and_hide_nothing() {
    for (is_streamed, measure) in [
        (true, Measure::PerToken),
        (false, Measure::DurationForLength),
    ] {
        let found = planted(2000, |draw, _| {
            draw.is_streamed = is_streamed;
            draw.answer *= if draw.tenant == 3 { 20.0 } else { 1.0 };
            draw.per_token *= if draw.pod == 1 { 2.5 } else { 1.0 };
        });
        assert_eq!(
            conditions(&found),
            [(measure, attribute("pod", "p1"))],
            "{found:#?}"
        );
    }
}

#[test]
fn a_sample_that_keeps_every_slow_request_is_weighed() {
    // One tenant's requests are all traced, so without weights it would dominate the fast requests.
    let found = explain(1, 100_000, |draw, random| {
        draw.wait += if random.f64() < 0.01 { 3.0 } else { 0.0 };
        let is_kept = draw.wait > 1.0 || draw.tenant == 0;
        draw.weight = if is_kept { 1.0 } else { 100.0 };
        is_kept || random.u32(..100) == 0
    });
    assert_eq!(conditions(&found), []);
    let text = &found.groups[0].text;
    assert!(
        ["0.9%", "1.0%", "1.1%"]
            .iter()
            .any(|share| text.contains(share)),
        "{text}"
    );
}

#[test]
fn a_few_long_answers_among_many_of_one_length_are_not_slow() {
    for other_length in [500.0, 1.0] {
        let found = planted(1000, |draw, _| {
            draw.is_streamed = false;
            draw.answer = if draw.tenant == 3 { other_length } else { 20.0 };
        });
        assert!(found.groups.is_empty(), "{found:#?}");
    }
}

/// In each round, tenant 1 holds both slots for 10 s, while three requests of tenant 0 wait.
fn rounds(count: u32, is_streamed: bool) -> Explanation {
    let mut analysis = Analysis::default();
    let quiet = (0..6).map(|number| (f64::from(number), 0, 0.01, 10.0));
    let long = [10.0, 10.1].map(|start| (start, 1, 0.01, 500.0));
    let waiting = [11.0, 11.1, 11.2].map(|start| (start, 0, 20.5 - start, 10.0));
    for round in 0..count {
        for (start, tenant, wait, answer) in quiet.clone().chain(long).chain(waiting) {
            let draw = Draw {
                tenant,
                pod: 0,
                prompt: 10.0,
                is_cached: true,
                answer,
                load: 0,
                wait,
                prefill: 0.1,
                per_token: 0.02,
                is_streamed,
                weight: 1.0,
            };
            analysis.add(&Request {
                start_unix_nanos: ((f64::from(round) * 100.0 + start) * 1e9) as u64,
                in_flight: None,
                ..request(0, &draw)
            });
        }
    }
    analysis.explain(0)
}

#[test]
fn the_load_follows_from_the_times_and_the_owner_of_the_slots_is_named() {
    let sentences = |found: Explanation| {
        let group = &found.groups[0];
        let causes = group.causes.iter().map(|cause| cause.text.clone());
        Vec::from_iter([group.text.clone()].into_iter().chain(causes))
    };
    let expected = [
        "In 30 of 110 requests, the first token was slow: 9.50 s, against 110.0 ms in the rest.",
        "They spent the extra time waiting for the engine to begin: 9.40 s, against 10.0 ms.",
        "100% of them began with 2 or more others in flight, against 0% of the rest.",
        "They waited behind other requests: those of tenant.id = t1 (100%).",
    ];
    assert_eq!(sentences(rounds(10, true)), expected);
    assert_eq!(sentences(rounds(3000, true))[1..], expected[1..]);
    assert_eq!(sentences(rounds(10, false))[1..], expected[2..]);
}
