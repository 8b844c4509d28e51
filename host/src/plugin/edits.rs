//! The `edits` resource. An edit is made in place, and leaves behind what takes it back.

use std::mem::replace;

use wasmtime::component::Resource;
use wasmtime::{Result, bail};

use super::bindings::host::{self, HostEdits};
use super::bindings::types::{self, Place};
use super::call::{Call, Sandbox, Subject};
use super::reads::{self, checked};
use crate::model::{
    Entry, Event, MAX_ENTRIES, OVERHEAD, Span, SpanId, Status, Table, Trace, Value,
};

type This = Resource<host::Edits>;

/// `place` has been checked.
fn table_mut(trace: &mut Trace, place: Place) -> Option<&mut Table> {
    let spans = &mut trace.spans;
    Some(match place {
        Place::Attributes(span) => &mut spans[span as usize].attributes,
        Place::Facts(span) => &mut spans[span as usize].facts,
        Place::Event((span, n)) => &mut spans[span as usize].events[n as usize].attributes,
        Place::Link((span, n)) => &mut spans[span as usize].links[n as usize].attributes,
        Place::Resource(_) | Place::Scope(_) => return None,
    })
}

impl Call {
    fn editable(&mut self, bytes: usize) -> Result<&mut Trace> {
        self.spend(OVERHEAD + bytes)?;
        match &mut self.subject {
            Subject::Editable(trace) => Ok(trace),
            _ => bail!("this call cannot edit"),
        }
    }

    /// `edit` changes a span, and returns what changes it back.
    fn edit_span<U: FnOnce(&mut Span) + Send + 'static>(
        &mut self,
        index: u32,
        bytes: usize,
        edit: impl FnOnce(&mut Span) -> Result<U>,
    ) -> Result<()> {
        let spans = &mut self.editable(bytes)?.spans;
        let index = checked("span", index, spans.len())?;
        let undo = edit(&mut spans[index])?;
        self.undo
            .push(Box::new(move |trace| undo(&mut trace.spans[index])));
        Ok(())
    }

    /// Likewise for a table.
    fn edit_table<U: FnOnce(&mut Vec<Entry>) + Send + 'static>(
        &mut self,
        place: Place,
        bytes: usize,
        edit: impl FnOnce(&mut Vec<Entry>) -> U,
    ) -> Result<()> {
        let trace = self.editable(bytes)?;
        reads::table(trace, place)?;
        let Some(table) = table_mut(trace, place) else {
            bail!("it edited a resource or a scope, which are read-only");
        };
        let undo = edit(&mut table.entries);
        self.undo.push(Box::new(move |trace| {
            if let Some(table) = table_mut(trace, place) {
                undo(&mut table.entries);
            }
        }));
        Ok(())
    }

    pub(super) fn rename(&mut self, span: u32, name: String) -> Result<()> {
        self.edit_span(span, name.len(), |span| {
            let old = replace(&mut span.name, name);
            Ok(|span: &mut Span| span.name = old)
        })
    }

    /// The trace, with the call's edits or without them.
    pub(super) fn into_trace(self, keep_edits: bool) -> Option<Trace> {
        let Subject::Editable(mut trace) = self.subject else {
            return None;
        };
        if !keep_edits {
            self.undo
                .into_iter()
                .rev()
                .for_each(|undo| undo(&mut trace));
        }
        Some(trace)
    }
}

impl HostEdits for Sandbox {
    fn set(&mut self, _: This, place: Place, entries: Vec<types::Entry>) -> Result<()> {
        let mut entries: Vec<_> = (entries.into_iter())
            .map(|entry| Entry::new(entry.key, entry.value.into(), entry.sensitive))
            .collect();
        for entry in &mut entries {
            if let Value::Other(json) = &entry.value {
                entry.value = crate::otlp::value_from_json(json).map_err(|problem| {
                    wasmtime::format_err!("its `other` value is not an OTLP `AnyValue`: {problem}")
                })?;
            }
        }
        let (bytes, profile) = (entries.iter().map(Entry::weight).sum(), &self.profile);
        let mut full = false;
        self.call.edit_table(place, bytes, |table| {
            let (length, mut replaced) = (table.len(), Vec::new());
            table.reserve(entries.len());
            for mut entry in entries {
                match table.iter().position(|old| old.key == entry.key) {
                    Some(at) if profile.may_see(&table[at]) => {
                        entry.sensitive |= table[at].sensitive;
                        replaced.push((at, replace(&mut table[at], entry)));
                    }
                    Some(_) => {}
                    // The margin lets plugins describe a span that the program has filled.
                    None if table.len() < MAX_ENTRIES + 256 => table.push(entry),
                    None => full = true,
                }
            }
            move |table: &mut Vec<Entry>| {
                replaced
                    .into_iter()
                    .rev()
                    .for_each(|(at, old)| table[at] = old);
                table.truncate(length);
            }
        })?;
        if full {
            bail!("it set more than {MAX_ENTRIES} keys in one table");
        }
        Ok(())
    }

    fn remove(&mut self, _: This, place: Place, key: String) -> Result<()> {
        self.call.edit_table(place, key.len(), |table| {
            let at = table.iter().position(|entry| entry.key == key);
            let removed = at.map(|at| (at, table.remove(at)));
            |table: &mut Vec<Entry>| {
                removed
                    .into_iter()
                    .for_each(|(at, old)| table.insert(at, old))
            }
        })
    }

    fn set_name(&mut self, _: This, span: u32, name: String) -> Result<()> {
        self.call.rename(span, name)
    }

    fn set_kind(&mut self, _: This, span: u32, kind: types::SpanKind) -> Result<()> {
        self.call.edit_span(span, 0, |span| {
            let old = replace(&mut span.kind, kind.into());
            Ok(move |span: &mut Span| span.kind = old)
        })
    }

    fn set_status(
        &mut self,
        _: This,
        span: u32,
        code: types::StatusCode,
        message: String,
    ) -> Result<()> {
        let has_content = self.profile.content;
        self.call.edit_span(span, message.len(), |span| {
            let status = match code {
                types::StatusCode::Unset => Status::Unset,
                types::StatusCode::Ok => Status::Ok,
                types::StatusCode::Error => Status::Error(message),
            };
            let old = (replace(&mut span.status, status), span.sensitive_status);
            // Only a plugin that could read the old message can have made the new one from it.
            span.sensitive_status &= has_content;
            Ok(move |span: &mut Span| (span.status, span.sensitive_status) = old)
        })
    }

    fn add_event(&mut self, _: This, span: u32, name: String, time: u64) -> Result<u32> {
        let mut index = 0;
        self.call
            .edit_span(span, size_of::<Event>() + name.len(), |span| {
                index = span.events.len() as u32;
                span.events.push(Event::new(name, time));
                Ok(|span: &mut Span| drop(span.events.pop()))
            })?;
        Ok(index)
    }

    fn remove_event(&mut self, _: This, span: u32, event: u32) -> Result<()> {
        self.call.edit_span(span, 0, |span| {
            let at = checked("event", event, span.events.len())?;
            let old = span.events.remove(at);
            Ok(move |span: &mut Span| span.events.insert(at, old))
        })
    }

    fn add_span(
        &mut self,
        _: This,
        parent: u32,
        name: String,
        start: u64,
        end: u64,
    ) -> Result<u32> {
        let spans = &mut self.call.editable(size_of::<Span>() + name.len())?.spans;
        let (index, above) = (
            spans.len() as u32,
            &spans[checked("span", parent, spans.len())?],
        );
        // Derived, so that converting a file twice gives the same ids.
        let id = SpanId::derived(&[above.id.0.get(), index.into(), start]);
        let end = end.max(start);
        spans.push(Span {
            end,
            ..above.child(parent, id, name, start)
        });
        self.call
            .undo
            .push(Box::new(|trace| drop(trace.spans.pop())));
        Ok(index)
    }

    fn drop_tensor_data(&mut self, _: This, span: u32, tensor: u32) -> Result<()> {
        self.call.edit_span(span, 0, |span| {
            let at = checked("tensor", tensor, span.tensors.len())?;
            let tensor = &mut span.tensors[at];
            let old = (tensor.data.take(), tensor.problem.replace("dropped"));
            Ok(move |span: &mut Span| (span.tensors[at].data, span.tensors[at].problem) = old)
        })
    }

    fn drop(&mut self, _: This) -> Result<()> {
        Ok(())
    }
}
