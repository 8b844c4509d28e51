//! Writes from a span handle to its trace's buffer. Every setter goes through here.

use lock_api::{MappedMutexGuard, MutexGuard};

use super::buffer::{Op, Packed, StaticKey, Target, TraceBuffer};
use super::span::Recording;
use super::spin_lock::RawSpinLock;
use super::value::{Repr, Scalar};
use super::{SpanHandle, Value};

impl SpanHandle {
    /// For the typed setters, whose keys need no copy.
    #[inline]
    pub(super) fn set_known_fact<'v>(&self, key: StaticKey, value: impl Into<Value<'v>>) {
        if self.is_recording() {
            match value.into().0 {
                Repr::Scalar(scalar) => self.set_known_scalar(key, scalar),
                Repr::Text(text) => self.set_known_text(key, text),
                Repr::Owned(owned) => self.set_fact(key, Value(Repr::Owned(owned))),
            }
        }
    }

    fn set_known_scalar(&self, key: StaticKey, scalar: Scalar) {
        self.write(|buffer, span| {
            if buffer.has_room(0) {
                buffer.push(span, Op::Known(Packed(key), scalar.into()))
            }
        });
    }

    fn set_known_text(&self, key: StaticKey, text: &str) {
        self.write(|buffer, span| {
            if let Some(text) = buffer.text_value(span, text) {
                buffer.push(span, Op::Known(Packed(key), text))
            }
        });
    }

    #[inline]
    pub(super) fn set<'v>(
        &self,
        place: Target,
        key: &str,
        value: impl Into<Value<'v>>,
        sensitive: bool,
    ) {
        if self.is_recording() {
            // The caller's conversion runs before the lock is taken.
            let to = (place, sensitive);
            match value.into().0 {
                Repr::Scalar(scalar) => self.set_scalar(to, key, scalar),
                Repr::Text(text) => self.set_text(to, key, text),
                Repr::Owned(owned) => self.set_any(to, key, Value(Repr::Owned(owned))),
            }
        }
    }

    // These two take their values in registers, which halves the cost of a call.
    #[inline(never)]
    fn set_scalar(&self, to: (Target, bool), key: &str, scalar: Scalar) {
        self.set_any(to, key, Value(Repr::Scalar(scalar)));
    }

    #[inline(never)]
    fn set_text(&self, to: (Target, bool), key: &str, text: &str) {
        self.set_any(to, key, text.into());
    }

    #[inline(always)]
    fn set_any(&self, (place, sensitive): (Target, bool), key: &str, value: Value<'_>) {
        if let Some((mut buffer, span)) = self.buffer() {
            buffer.set(span, place, key, value, sensitive);
        }
    }

    #[inline]
    pub(super) fn live(&self) -> Option<&Recording> {
        self.live.as_ref().filter(|live| live.process.is_current())
    }

    #[inline]
    pub(super) fn recording(&self) -> Option<&Recording> {
        self.live().filter(|live| !live.skipped)
    }

    #[inline]
    pub(super) fn write<T>(&self, edit: impl FnOnce(&mut TraceBuffer, u32) -> T) -> Option<T> {
        self.buffer()
            .map(|(mut buffer, span)| edit(&mut buffer, span))
    }

    /// The trace's buffer and the span's index, while it is recorded.
    #[inline]
    fn buffer(&self) -> Option<(MappedMutexGuard<'_, RawSpinLock, TraceBuffer>, u32)> {
        let live = self.recording()?;
        let state = live.slot.state.lock();
        (state.generation == live.generation).then(|| {
            (
                MutexGuard::map(state, |state| &mut state.buffer),
                live.index,
            )
        })
    }
}
