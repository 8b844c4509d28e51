//! What a reader makes of an exchange.

use super::{Event, Failure};
use crate::bindings::spanloom::plugin::exchanges as raw;
use crate::bindings::spanloom::plugin::packed::{PackedValue, TextRange};
use crate::{Value, ValueRef};

/// The facts of a request's span, and how the request went.
pub struct Reading(pub(crate) raw::Reading);

/// What a fact can be set to. `None` sets nothing, since an unknown number must be absent and not 0.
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
    /// One that says nothing yet.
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

    /// Sets a fact. Of two with one key, the first counts.
    #[inline]
    pub fn set(&mut self, key: &str, value: impl FactValue) {
        self.add(key, value.as_value(), false);
    }

    /// Sets a fact that holds content.
    #[inline]
    pub fn set_content(&mut self, key: &str, value: impl FactValue) {
        self.add(key, value.as_value(), true);
    }

    /// Says that an event had output in it, and not only a role, usage or a keep-alive. The host
    /// takes the time of the first chunk and the gaps from these.
    pub fn mark_output(&mut self, event: &Event<'_>) {
        self.0.output_events.push(event.position);
    }

    /// Gives the host what it needs for the time per token.
    pub fn set_tokens_per_choice(&mut self, tokens: Option<u64>) {
        self.0.tokens_per_choice = tokens;
    }

    /// Says whether a stream came to its logical end. One that did not has failed.
    pub fn set_finished(&mut self, is_finished: bool) {
        self.0.finished = Some(is_finished);
    }

    /// Gives the error that the server reported. An error status needs none.
    pub fn fail(&mut self, failure: Failure) {
        self.0.failure = Some(failure);
    }

    /// Says that some content was left out.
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
