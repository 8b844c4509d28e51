//! Decides when a failed export is retried, and when it is dropped.
//!
//! An outage must lose nothing, but a request that the receiver will never accept must not be retried
//! forever. The failures look the same, so other requests are the evidence: a failure is a *strike* only
//! if another request has passed (been accepted or permanently rejected) since this one last failed. A
//! request with strikes is split in half until the faulty trace is isolated, and that trace is eventually
//! dropped.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::result::Failure;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_ASKED_PAUSE: Duration = Duration::from_secs(60);
/// The longest backoff during a flush or shutdown.
const HURRIED_PAUSE: Duration = Duration::from_millis(100);

/// How many strikes drop a trace, and the minimum time since the first strike. A timeout or a receiver
/// that reports being busy gets far more attempts than an ambiguous failure.
const AMBIGUOUS_STRIKES: u32 = 8;
const OTHER_STRIKES: u32 = 64;
const MIN_STRIKE_TIME: Duration = Duration::from_secs(10);

/// A pause that doubles with each failure.
#[derive(Default)]
struct Backoff {
    failures: u32,
    /// When the last failure came, and the pause after it.
    last: Option<(Instant, Duration)>,
}

/// The failure history of one request.
pub(super) struct RetryState {
    id: u64,
    backoff: Backoff,
    /// This field and the next two include the failures of the request that this one was split from.
    first_failure: Option<Instant>,
    last_failure: Option<Instant>,
    failures: u32,
    strikes: u32,
    first_strike: Option<Instant>,
}

/// The receiver's recent successes and failures, which determine the backoff shared by all requests.
#[derive(Default)]
pub(super) struct Health {
    backoff: Backoff,
    /// The backoff for overtaken requests: those that failed before a later request passed. Their
    /// failures do not indicate an outage, so they delay only each other.
    overtaken_backoff: Backoff,
    asked_until: Option<Instant>,
    /// The latest start time of any attempt that passed. See `pass`.
    last_pass: Option<Instant>,
    /// When a failed request last passed on a retry without being split. That shows that failures are
    /// transient, and resets earlier strikes.
    last_recovery: Option<Instant>,
}

/// The state at the start of an attempt.
#[derive(Clone, Copy)]
pub(super) struct AttemptStart {
    pub(super) began: Instant,
    /// Another request was sent, and passed, after this one last failed.
    passed_since: bool,
}

#[derive(Debug, PartialEq)]
pub(super) enum Next {
    Retry,
    Split,
    Drop,
}

impl Backoff {
    /// Attempts that were in flight together count as one failure.
    fn fail_once(&mut self, attempt: AttemptStart, now: Instant) {
        if self.last.is_none_or(|(failed, _)| attempt.began >= failed) {
            self.fail(now);
        }
    }

    fn fail(&mut self, now: Instant) {
        let pause = (FIRST_PAUSE * (1 << self.failures.min(16))).min(LONGEST_PAUSE);
        self.failures = self.failures.saturating_add(1);
        // Jitter keeps replicas from coming back at the same moment.
        self.last = Some((now, pause.mul_f64(0.5 + fastrand::f64() / 2.0)));
    }

    fn until(&self, hurried: bool) -> Option<Instant> {
        let (since, pause) = self.last?;
        Some(
            since
                + if hurried {
                    pause.min(HURRIED_PAUSE)
                } else {
                    pause
                },
        )
    }
}

impl RetryState {
    pub(super) fn new() -> Self {
        static IDS: AtomicU64 = AtomicU64::new(0);
        Self {
            id: IDS.fetch_add(1, Relaxed),
            backoff: Backoff::default(),
            first_failure: None,
            last_failure: None,
            failures: 0,
            strikes: 0,
            first_strike: None,
        }
    }

    pub(super) fn of_half(&self) -> Self {
        Self {
            first_failure: self.first_failure,
            last_failure: self.last_failure,
            failures: self.failures,
            ..Self::new()
        }
    }

    pub(super) fn id(&self) -> u64 {
        self.id
    }

    pub(super) fn is_suspect(&self) -> bool {
        self.failures >= 2
    }
}

impl Health {
    pub(super) fn is_failing(&self) -> bool {
        self.backoff.failures > 0
    }

    /// When the shared backoff ends. A flush does not shorten a delay that the receiver requested.
    pub(super) fn paused_until(&self, hurried: bool) -> Option<Instant> {
        self.backoff.until(hurried).max(self.asked_until)
    }

    /// When a waiting request may be retried. `None` if it has no backoff and can be sent immediately.
    pub(super) fn due(&self, request: &RetryState, hurried: bool) -> Option<Instant> {
        let own = request.backoff.until(hurried)?;
        let shared = (self.overtaken_backoff.until(hurried)).filter(|_| self.is_overtaken(request));
        shared.max(Some(own))
    }

    fn is_overtaken(&self, request: &RetryState) -> bool {
        self.has_passed_since(request.first_failure)
    }

    fn has_passed_since(&self, time: Option<Instant>) -> bool {
        time.is_some() && self.last_pass >= time
    }

    pub(super) fn begin(&self, request: &RetryState, now: Instant) -> AttemptStart {
        AttemptStart {
            began: now,
            passed_since: self.has_passed_since(request.last_failure),
        }
    }

    /// Records an attempt that passed, meaning any result other than `Failed`, even a permanent
    /// rejection. Returns whether it ends an outage.
    pub(super) fn pass(
        &mut self,
        request: &RetryState,
        attempt: AttemptStart,
        now: Instant,
    ) -> bool {
        self.last_pass = self.last_pass.max(Some(attempt.began));
        self.overtaken_backoff = Backoff::default();
        if request.backoff.failures > 0 {
            self.last_recovery = Some(now);
        }
        let is_news = (self.backoff.last).is_some_and(|(failed, _)| attempt.began >= failed);
        if is_news {
            self.backoff = Backoff::default();
        }
        is_news
    }

    pub(super) fn fail(
        &mut self,
        request: &mut RetryState,
        attempt: AttemptStart,
        failure: Failure,
        can_split: bool,
        now: Instant,
    ) -> Next {
        if let Failure::Unavailable(Some(pause)) = failure {
            self.asked_until = self
                .asked_until
                .max(Some(now + pause.min(LONGEST_ASKED_PAUSE)));
        }
        match self.is_overtaken(request) {
            true => self.overtaken_backoff.fail_once(attempt, now),
            false => self.backoff.fail_once(attempt, now),
        }

        request.backoff.fail(now);
        request.failures = request.failures.saturating_add(1);
        request.first_failure.get_or_insert(now);
        request.last_failure = Some(now);
        if self.last_recovery > request.first_strike {
            (request.strikes, request.first_strike) = (0, None);
        }
        let is_ambiguous = failure == Failure::Ambiguous;
        if attempt.passed_since {
            request.strikes += 1;
            request.first_strike.get_or_insert(now);
        }

        let limit = if is_ambiguous {
            AMBIGUOUS_STRIKES
        } else {
            OTHER_STRIKES
        };
        let is_old = (request.first_strike).is_some_and(|first| now - first >= MIN_STRIKE_TIME);
        match can_split {
            // If every batch is too large, only a smaller request can show that the receiver is up.
            true if request.strikes >= 2 || (is_ambiguous && request.is_suspect()) => Next::Split,
            false if request.strikes >= limit && is_old => Next::Drop,
            _ => Next::Retry,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A receiver's health, and a clock that advances two seconds with each attempt.
    struct Scene(Health, Instant);

    impl Scene {
        fn new() -> Self {
            Self(Health::default(), Instant::now())
        }

        fn attempt(&mut self, request: &mut RetryState, failure: Option<Failure>) -> Option<Next> {
            let attempt = self.0.begin(request, self.1);
            self.1 += Duration::from_secs(2);
            if failure.is_none() {
                self.0.pass(request, attempt, self.1);
            }
            failure.map(|failure| self.0.fail(request, attempt, failure, false, self.1))
        }
    }

    #[test]
    fn an_outage_drops_nothing_however_long_it_is() {
        for failure in [
            Failure::Ambiguous,
            Failure::TimedOut,
            Failure::Unavailable(None),
        ] {
            let (mut scene, mut first, late) = (Scene::new(), RetryState::new(), RetryState::new());
            // A request that was in flight when the outage began still succeeds.
            let in_flight = scene.0.begin(&late, scene.1);
            scene.attempt(&mut first, Some(failure));
            scene.0.pass(&late, in_flight, scene.1);
            for _ in 0..1000 {
                assert_eq!(scene.attempt(&mut first, Some(failure)), Some(Next::Retry));
            }
        }
    }

    #[test]
    fn an_outage_with_one_pass_in_it_drops_nothing_and_is_tried_sparingly() {
        let (mut scene, mut requests) = (Scene::new(), [RetryState::new(), RetryState::new()]);
        for request in &mut requests {
            scene.attempt(request, Some(Failure::Ambiguous));
        }
        scene.attempt(&mut RetryState::new(), None);
        let [tried, other] = &mut requests;
        for _ in 0..1000 {
            let next = scene.attempt(tried, Some(Failure::Ambiguous));
            assert_eq!(next, Some(Next::Retry));
        }
        assert!(scene.0.due(other, false) >= Some(scene.1 + LONGEST_PAUSE / 2));
    }

    #[test]
    fn many_traces_that_fail_in_a_row_while_others_pass_pause_no_new_batch() {
        let mut scene = Scene::new();
        let mut bad: Vec<_> = (0..50).map(|_| RetryState::new()).collect();
        for round in 0..3 {
            for request in &mut bad {
                scene.attempt(request, Some(Failure::Ambiguous));
            }
            assert_eq!(scene.0.paused_until(false).is_some(), round == 0);
            scene.attempt(&mut RetryState::new(), None);
        }
    }

    #[test]
    fn a_trace_that_fails_while_others_pass_is_dropped_and_pauses_nobody() {
        for (failure, expected) in [(Failure::Ambiguous, 9), (Failure::Unavailable(None), 65)] {
            let (mut scene, mut bad, mut tries) = (Scene::new(), RetryState::new(), 1);
            while scene.attempt(&mut bad, Some(failure)) == Some(Next::Retry) {
                assert_eq!(scene.0.is_failing(), tries == 1);
                scene.attempt(&mut RetryState::new(), None);
                tries += 1;
            }
            assert_eq!(tries, expected);
        }
    }

    #[test]
    fn an_overloaded_receiver_that_takes_a_request_now_and_then_drops_nothing() {
        let (mut scene, mut random) = (Scene::new(), fastrand::Rng::with_seed(1));
        let mut waiting: Vec<_> = (0..2000).map(|_| RetryState::new()).collect();
        while !waiting.is_empty() {
            let at = random.usize(waiting.len().saturating_sub(8)..waiting.len());
            let failure = (random.f64() < 0.7).then_some(Failure::Ambiguous);
            match scene.attempt(&mut waiting[at], failure) {
                None => drop(waiting.remove(at)),
                Some(next) => assert_eq!(next, Next::Retry),
            }
        }
    }
}
