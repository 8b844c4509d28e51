//! The rules of a plugin's edits: its grants and its limits. Single and packed edits both come here.

use wasmtime::{Result, bail, format_err};

use super::bindings::types;
use super::bounds;
use super::call::{Call, CallTrace, Editing};
use super::context::PluginContext;
use crate::model::{
    Key, MAX_ENTRIES, Measurement, OVERHEAD, OwnedValue, Span, SpanId, Storable, Trace, TraceId,
};

/// The extra 256 entries let plugins add to a table that the program has already filled.
const MAX_EDITED_ENTRIES: usize = MAX_ENTRIES + 256;

pub(super) struct Editor<'a> {
    pub(super) call: &'a mut Call,
    pub(super) context: &'a PluginContext,
}

impl Editor<'_> {
    /// Charges an edit of `bytes` to the call's transfer limit, and returns the trace being edited.
    #[inline]
    fn editing(&mut self, bytes: usize) -> Result<&mut Editing> {
        self.call.spend(OVERHEAD + bytes)?;
        match &mut self.call.trace {
            CallTrace::Editable(editing) => Ok(editing),
            _ => bail!("this call cannot edit"),
        }
    }

    /// Like `editing`, and also checks that `span` exists.
    #[inline]
    fn trace_with(&mut self, span: u32, bytes: usize) -> Result<&mut Trace> {
        let trace = &mut self.editing(bytes)?.trace;
        bounds::span(trace, span)?;
        Ok(trace)
    }

    /// Checks that `place` is an editable table, even if the call sets no entries.
    pub(super) fn check_place(&mut self, place: types::Place) -> Result<()> {
        bounds::editable_place(&self.editing(0)?.trace, place).map(drop)
    }

    /// Sets an entry, unless it would overwrite one that the plugin may not see. `weight` is the value's
    /// size in bytes.
    #[inline]
    pub(super) fn set(
        &mut self,
        place: types::Place,
        key: Key<'_>,
        value: impl Storable,
        weight: usize,
        mut sensitive: bool,
    ) -> Result<()> {
        let context = self.context;
        let Editing { trace, removed, .. } = self.editing(key.as_str().len() + weight)?;
        let place = bounds::editable_place(trace, place)?;
        let mut table = trace.table_mut(place);
        let position = table.read().position(key);
        match position.map(|index| table.read().at(index)) {
            Some(old) if context.may_see(old) => sensitive |= old.is_sensitive(),
            Some(_) => return Ok(()),
            None if table.read().len() < MAX_EDITED_ENTRIES => {}
            None => bail!("it set more than {MAX_EDITED_ENTRIES} keys in one table"),
        }
        let index = position.unwrap_or(table.read().len());
        table.write(position, key, value, sensitive);
        let is_renamed = |(from, value): &(_, OwnedValue)| {
            *from == place && value.as_value() == table.read().at(index).value()
        };
        if removed.iter().any(is_renamed) {
            table.mark_foreign(index);
        }
        Ok(())
    }

    pub(super) fn set_unpacked(
        &mut self,
        place: types::Place,
        key: Key<'_>,
        value: types::Value,
        sensitive: bool,
    ) -> Result<()> {
        let value = match value.into() {
            OwnedValue::Other(json) => {
                crate::codec::otlp::value_from_json(&json).map_err(|problem| {
                    format_err!("its `other` value is not an OTLP `AnyValue`: {problem}")
                })?
            }
            value => value,
        };
        let weight = value.weight();
        self.set(place, key, value, weight, sensitive)
    }

    pub(super) fn remove(&mut self, place: types::Place, key: &str) -> Result<()> {
        let Editing { trace, removed, .. } = self.editing(key.len())?;
        let place = bounds::editable_place(trace, place)?;
        if let Some(index) = trace.table(place).find(key) {
            let entry = trace.table(place).at(index);
            if entry.is_unclassified() {
                removed.retain(|(from, _)| *from == place);
                removed.push((place, entry.value().into_owned()));
            }
            trace.table_mut(place).remove(index);
        }
        Ok(())
    }

    pub(super) fn set_name(&mut self, span: u32, name: &str) -> Result<()> {
        self.trace_with(span, name.len())?.set_name(span, name);
        Ok(())
    }

    pub(super) fn set_kind(&mut self, span: u32, kind: types::SpanKind) -> Result<()> {
        self.trace_with(span, 0)?.span_mut(span).kind = kind.into();
        Ok(())
    }

    pub(super) fn set_status(
        &mut self,
        span: u32,
        code: types::StatusCode,
        message: &str,
    ) -> Result<()> {
        let has_content = self.context.content;
        let trace = self.trace_with(span, message.len())?;
        trace.set_status(span, code.into(), message);
        // Only a plugin that could read the old message can have made the new one from it.
        trace.span_mut(span).sensitive_status &= has_content;
        Ok(())
    }

    pub(super) fn add_event(&mut self, span: u32, name: &str, time: u64) -> Result<u32> {
        let trace = self.trace_with(span, name.len())?;
        let name = trace.store(name);
        Ok(trace.add_event(span, name, time))
    }

    pub(super) fn remove_event(&mut self, span: u32, event: u32) -> Result<()> {
        let trace = self.trace_with(span, 0)?;
        bounds::check("event", event, trace.span(span).events().len())?;
        trace.remove_event(span, event);
        Ok(())
    }

    pub(super) fn add_span(
        &mut self,
        parent: u32,
        name: &str,
        start: u64,
        end: u64,
    ) -> Result<u32> {
        let trace = self.trace_with(parent, size_of::<Span>() + name.len())?;
        // Derived, so that converting a file twice gives the same ids.
        let id = SpanId::derived(&[
            trace.span(parent).id.0.get(),
            trace.span_count().into(),
            start,
        ]);
        let name = trace.store(name);
        let index = trace.add_child(parent, id, name, start);
        trace.span_mut(index).end = end.max(start);
        Ok(index)
    }

    pub(super) fn add_link(&mut self, span: u32, link: types::Link) -> Result<u32> {
        let trace_id = u128::from(link.trace_id.high) << 64 | u128::from(link.trace_id.low);
        let Some(to) = TraceId::new(trace_id).zip(SpanId::new(link.span_id)) else {
            bail!("it added a link with an id of 0");
        };
        Ok(self
            .trace_with(span, OVERHEAD)?
            .add_link(span, to, 0, None, ""))
    }

    /// Records a measurement. Negative and non-finite values are ignored without failing the plugin,
    /// because they may come from clients.
    #[inline]
    pub(super) fn measure(&mut self, span: u32, instrument: u32, value: f64) -> Result<()> {
        let trace = self.trace_with(span, 0)?;
        if value.is_finite() && value >= 0.0 {
            trace.measurements.push(Measurement {
                span,
                instrument,
                value,
            });
        }
        Ok(())
    }

    pub(super) fn discard_trace(&mut self) -> Result<()> {
        self.editing(0)?.trace.discarded = true;
        Ok(())
    }

    pub(super) fn drop_tensor_data(&mut self, span: u32, tensor: u32) -> Result<()> {
        let Editing {
            trace, transaction, ..
        } = self.editing(0)?;
        bounds::tensor(trace, span, tensor)?;
        transaction.drop_tensor_data(trace, span, tensor);
        Ok(())
    }
}
