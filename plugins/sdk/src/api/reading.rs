//! A reader's result for one exchange.

use super::{Event, Failure};
use crate::bindings::spanloom::plugin::exchanges as raw;
use crate::bindings::spanloom::plugin::packed::{PackedValue, TextRange};
use crate::{Value, ValueRef};

/// The facts for a request's span, and the request's outcome.
pub struct Reading(pub(crate) raw::Reading);

/// A value for a fact. `None` sets nothing, since an unknown number must be absent rather than 0.
pub trait FactValue {
    /// The value, if there is one.
    fn as_value(&self) -> Option<ValueRef<'_>>;
}

macro_rules! fact_values {
    ($($source:ty => |$value:ident| $convert:expr;)*) => {$(
        impl FactValue for $source {
            fn as_value(&self) -> Option<ValueRef<'_>> {
                let $value = self;
                $convert
            }
        }
    )*};
}

fact_values! {
    &str => |text| Some(ValueRef::Text(text));
    String => |text| Some(ValueRef::Text(text));
    std::borrow::Cow<'_, str> => |text| Some(ValueRef::Text(text));
    bool => |boolean| Some(ValueRef::Boolean(*boolean));
    i64 => |number| Some(ValueRef::Int(*number));
    u64 => |number| Some(ValueRef::Int((*number).try_into().unwrap_or(i64::MAX)));
    f64 => |number| Some(ValueRef::Double(*number));
    Value => |value| Some(value.into());
}

impl<T: FactValue> FactValue for Option<T> {
    fn as_value(&self) -> Option<ValueRef<'_>> {
        self.as_ref()?.as_value()
    }
}

impl Default for Reading {
    fn default() -> Self {
        Self::new()
    }
}

impl Reading {
    /// Creates an empty reading.
    pub fn new() -> Self {
        Self(raw::Reading {
            facts: Vec::with_capacity(16),
            text: String::with_capacity(512),
            failure: None,
            finished: None,
            output_events: Vec::new(),
            tokens_per_choice: None,
            is_truncated: false,
        })
    }

    /// Sets a fact. If a key is set twice, the first value wins.
    #[inline]
    pub fn set(&mut self, key: &str, value: impl FactValue) {
        self.add(key, value.as_value(), false);
    }

    /// Sets a fact that holds content.
    #[inline]
    pub fn set_content(&mut self, key: &str, value: impl FactValue) {
        self.add(key, value.as_value(), true);
    }

    /// Marks an event as carrying output, rather than only a role, usage or a keep-alive. The host uses these
    /// events to compute the time to first chunk and the gaps between chunks.
    pub fn mark_output(&mut self, event: &Event<'_>) {
        self.0.output_events.push(event.position);
    }

    /// Sets the output tokens per choice, from which the host computes the time per token.
    pub fn set_tokens_per_choice(&mut self, tokens: Option<u64>) {
        self.0.tokens_per_choice = tokens;
    }

    /// Records whether a stream reached its logical end. A stream that did not counts as failed.
    pub fn set_finished(&mut self, is_finished: bool) {
        self.0.finished = Some(is_finished);
    }

    /// Records the error that the server reported. Not needed for an HTTP error status alone.
    pub fn fail(&mut self, failure: Failure) {
        self.0.failure = Some(failure);
    }

    /// Records that some content was left out.
    pub fn mark_truncated(&mut self) {
        self.0.is_truncated = true;
    }

    #[inline(never)]
    fn add(&mut self, key: &str, value: Option<ValueRef<'_>>, sensitive: bool) {
        let value = match value {
            None => return,
            Some(ValueRef::Text(text)) => PackedValue::Text(self.text(text)),
            Some(ValueRef::Boolean(boolean)) => PackedValue::Boolean(boolean),
            Some(ValueRef::Int(number)) => PackedValue::Int(number),
            Some(ValueRef::Double(number)) => PackedValue::Double(number),
            Some(ValueRef::Compound(value)) => PackedValue::Unpacked(value.clone()),
        };
        let key = self.text(key);
        self.0.facts.push(raw::Fact {
            key,
            value,
            sensitive,
        });
    }

    fn text(&mut self, text: &str) -> TextRange {
        let start = self.0.text.len() as u32;
        self.0.text.push_str(text);
        let end = self.0.text.len() as u32;
        TextRange { start, end }
    }
}
