//! The way from a handle to its trace's log. Every setter of a request passes here.

use parking_lot::lock_api::{MappedMutexGuard, MutexGuard};

use super::latch::Flag;
use super::log::{Key, Log, Logged, Place, Step};
use super::span::Live;
use super::value::{Given, Scalar};
use super::{SpanHandle, Value};

impl SpanHandle {
    /// For the typed setters, whose keys need no copy.
    #[inline]
    pub(super) fn set_known_fact<'v>(&self, key: Key, value: impl Into<Value<'v>>) {
        if self.is_recording() {
            match value.into().0 {
                Given::Scalar(scalar) => self.set_known_scalar(key, scalar),
                Given::Text(text) => self.set_known_text(key, text),
                Given::Owned(owned) => self.set_fact(key, Value(Given::Owned(owned))),
            }
        }
    }

    fn set_known_scalar(&self, key: Key, scalar: Scalar) {
        self.write(|log, span| {
            if log.has_room(0) {
                log.push(span, Step::Known(key, Logged::Scalar(scalar)))
            }
        });
    }

    fn set_known_text(&self, key: Key, text: &str) {
        self.write(|log, span| {
            if let Some(text) = log.text_value(span, text) {
                log.push(span, Step::Known(key, text))
            }
        });
    }

    #[inline]
    pub(super) fn set<'v>(
        &self,
        place: Place,
        key: &str,
        value: impl Into<Value<'v>>,
        sensitive: bool,
    ) {
        if self.is_recording() {
            // The caller's conversion runs before the lock is taken.
            let to = (place, sensitive);
            match value.into().0 {
                Given::Scalar(scalar) => self.set_scalar(to, key, scalar),
                Given::Text(text) => self.set_text(to, key, text),
                Given::Owned(owned) => self.set_any(to, key, Value(Given::Owned(owned))),
            }
        }
    }

    // These two take their values in registers, which halves the cost of a call.
    #[inline(never)]
    fn set_scalar(&self, to: (Place, bool), key: &str, scalar: Scalar) {
        self.set_any(to, key, Value(Given::Scalar(scalar)));
    }

    #[inline(never)]
    fn set_text(&self, to: (Place, bool), key: &str, text: &str) {
        self.set_any(to, key, text.into());
    }

    #[inline(always)]
    fn set_any(&self, (place, sensitive): (Place, bool), key: &str, value: Value<'_>) {
        if let Some((mut log, span)) = self.log() {
            log.set(span, place, key, value, sensitive);
        }
    }

    #[inline]
    pub(super) fn recording(&self) -> Option<&Live> {
        self.live.as_ref().filter(|live| !live.skipped)
    }

    #[inline]
    pub(super) fn write<T>(&self, edit: impl FnOnce(&mut Log, u32) -> T) -> Option<T> {
        self.log().map(|(mut log, span)| edit(&mut log, span))
    }

    /// The trace's log and the span's index, while it is recorded.
    #[inline]
    fn log(&self) -> Option<(MappedMutexGuard<'_, Flag, Log>, u32)> {
        let live = self.recording()?;
        let state = live.slot.state.lock();
        (state.generation == live.generation)
            .then(|| (MutexGuard::map(state, |state| &mut state.log), live.index))
    }
}
