//! Background responses and batches, whose usage arrives with a later request. The usage is counted once,
//! however often the job is polled.

use std::time::Duration;

use spanloom_plugin::api::{Exchange, Reading};
use spanloom_plugin::store;

use crate::response::Response;
use crate::usage::Usage;

/// Providers keep the results of a job for up to 55 days.
const LIFETIME: Duration = Duration::from_secs(60 * 86_400);

/// If the request started a job, remembers the job, and makes sure that its usage is counted only once.
pub(crate) fn note_start(
    response: &mut Response<'_>,
    exchange: &Exchange<'_>,
    reading: &mut Reading,
) {
    let is_background = exchange.request.json().get("background").boolean() == Some(true);
    let Some(id) = response.id.as_ref().filter(|_| is_background) else {
        return;
    };
    reading.set("llm.response.is_job", true);
    if !response.is_finished() || response.usage() == Usage::default() {
        store::set(key("started", id), [], LIFETIME);
    } else if !is_first_count(id) {
        response.forget_usage();
    }
}

/// Returns `None` if the poll has no usage that still needs counting.
pub(crate) fn count_poll(
    response: &Response<'_>,
    exchange: &Exchange<'_>,
    reading: &mut Reading,
) -> Option<()> {
    // A 206 has only a part of the results.
    let id = exchange
        .parameter
        .filter(|_| exchange.status == Some(200))?;
    let is_job = || response.is_job || store::get(key("started", id)).is_some();
    let has_usage = response.is_finished() && response.usage() != Usage::default();
    // If the results were too large to read, report that, and leave the job uncounted.
    let is_too_large = matches!(
        exchange.response.problem(),
        Some("too_large" | "over_budget")
    );
    (is_job() && (has_usage && is_first_count(id) || is_too_large)).then_some(())?;
    reading.set("request.is_repeat", true);
    reading.set("llm.response.is_job", has_usage.then_some(true));
    reading.set("llm.response.id", id);
    // A poll does not name the requested model, so use the response's.
    reading.set("llm.request.model", response.model.as_deref());
    Some(())
}

fn is_first_count(id: &str) -> bool {
    store::insert(key("counted", id), [], LIFETIME)
}

fn key(state: &str, id: &str) -> Vec<u8> {
    [state.as_bytes(), &id.as_bytes()[..id.len().min(256)]].concat()
}
