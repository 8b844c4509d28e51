//! The `trace` resource: what a plugin can read.

use wasmtime::component::Resource;
use wasmtime::{Result, format_err};

use super::bindings::host::{self, HostTrace};
use super::bindings::packed;
use super::bindings::types::{self, Place};
use super::sandbox::Sandbox;
use super::{bounds, snapshot};
use crate::model::tensor::Tensor;
use crate::model::{EntryRef, OVERHEAD, SpanRef, TableRef, Trace, tensor_weight};

type This = Resource<host::Trace>;

impl Sandbox {
    fn trace(&self) -> Result<&Trace> {
        self.call.trace.get()
    }

    fn span_at(&self, index: u32) -> Result<SpanRef<'_>> {
        bounds::span(self.trace()?, index)
    }

    fn tensor_at(&self, span: u32, tensor: u32) -> Result<&Tensor> {
        bounds::tensor(self.trace()?, span, tensor)
    }

    /// A tensor's data is content.
    fn data<'a>(&self, tensor: &'a Tensor) -> &'a [u8] {
        if self.context.content {
            tensor.bytes()
        } else {
            &[]
        }
    }

    fn visible<'a>(
        &'a self,
        table: TableRef<'a>,
        prefix: &'a str,
    ) -> impl Iterator<Item = EntryRef<'a>> {
        (table.iter()).filter(move |&entry| entry.has_prefix(prefix) && self.context.shows(entry))
    }

    /// Charges a reply to the call's transfer limit. The reply is no larger than the trace, so it is safe
    /// to build it before charging.
    fn reply<T>(&mut self, reply: T, bytes: usize) -> Result<T> {
        self.call.spend(OVERHEAD + bytes).map(|()| reply)
    }

    fn reply_text(&mut self, text: String) -> Result<String> {
        let bytes = text.len();
        self.reply(text, bytes)
    }
}

impl HostTrace for Sandbox {
    fn id(&mut self, _: This) -> Result<types::TraceId> {
        Ok(self.trace()?.id.into())
    }

    fn partial(&mut self, _: This) -> Result<Option<String>> {
        Ok(self.trace()?.partial.map(String::from))
    }

    fn wall_offset(&mut self, _: This) -> Result<i64> {
        Ok(self.trace()?.wall_offset)
    }

    fn span_count(&mut self, _: This) -> Result<u32> {
        Ok(self.trace()?.span_count())
    }

    fn spans_with(&mut self, _: This, prefix: String) -> Result<Vec<u32>> {
        let has = |table| self.visible(table, &prefix).next().is_some();
        let found: Vec<_> = (self.trace()?.spans().zip(0..))
            .filter(|(span, _)| has(span.facts()) || has(span.attributes()))
            .map(|(_, index)| index)
            .collect();
        let bytes = size_of_val(&*found);
        self.reply(found, bytes)
    }

    fn span(&mut self, _: This, span: u32) -> Result<types::SpanInfo> {
        Ok((&*self.span_at(span)?).into())
    }

    fn span_name(&mut self, _: This, span: u32) -> Result<String> {
        self.reply_text(self.span_at(span)?.name().into())
    }

    fn status_message(&mut self, _: This, span: u32) -> Result<String> {
        let span = self.span_at(span)?;
        let hidden = span.sensitive_status && !self.context.shows_content("an error's message");
        self.reply_text(if hidden { "" } else { span.status_message() }.into())
    }

    fn scope(&mut self, _: This, span: u32) -> Result<(String, String)> {
        let origin = self.span_at(span)?.origin().clone();
        let name = self.reply_text(origin.scope_name.clone())?;
        Ok((name, self.reply_text(origin.scope_version.clone())?))
    }

    fn get(&mut self, _: This, place: Place, key: String) -> Result<Option<types::Value>> {
        let table = bounds::table(self.trace()?, place)?;
        let entry = table.find(&key).map(|index| table.at(index));
        let value = entry
            .filter(|&entry| self.context.shows(entry))
            .map(EntryRef::value);
        let bytes = value.map_or(0, |value| value.weight());
        self.reply(value.map(|value| value.into_owned().into()), bytes)
    }

    fn entries(&mut self, _: This, place: Place, prefix: String) -> Result<Vec<types::Entry>> {
        let mut bytes = 0;
        let entries = (self.visible(bounds::table(self.trace()?, place)?, &prefix))
            .inspect(|entry| bytes += entry.weight())
            .map(|entry| types::Entry {
                key: entry.key().as_str().into(),
                value: entry.value().into_owned().into(),
                sensitive: entry.is_sensitive(),
            })
            .collect();
        self.reply(entries, bytes)
    }

    fn events(&mut self, _: This, span: u32) -> Result<Vec<types::Event>> {
        let events: Vec<_> = (self.span_at(span)?.events())
            .map(|event| types::Event {
                name: event.name().into(),
                time: event.time,
            })
            .collect();
        let bytes = events.iter().map(|event| OVERHEAD + event.name.len()).sum();
        self.reply(events, bytes)
    }

    fn links(&mut self, _: This, span: u32) -> Result<Vec<types::Link>> {
        let links: Vec<_> = (self.span_at(span)?.links())
            .map(|link| types::Link {
                trace_id: link.trace_id.into(),
                span_id: link.span_id.0.get(),
            })
            .collect();
        let bytes = size_of_val(&*links);
        self.reply(links, bytes)
    }

    fn tensors(&mut self, _: This, span: u32) -> Result<Vec<types::Tensor>> {
        let span = self.span_at(span)?;
        let bytes = span.tensors().map(tensor_weight).sum();
        let hidden = (!self.context.content).then_some("not_granted");
        let tensors = (span.tensors())
            .map(|tensor| types::Tensor {
                name: tensor.name.clone(),
                role: tensor.role.name().into(),
                dtype: tensor.dtype.name().into(),
                shape: tensor.shape.clone(),
                time: tensor.time,
                size: self.data(tensor).len() as u64,
                problem: hidden.or(tensor.problem).map(String::from),
            })
            .collect();
        self.reply(tensors, bytes)
    }

    fn tensor_stats(
        &mut self,
        _: This,
        span: u32,
        tensor: u32,
    ) -> Result<Option<types::TensorStats>> {
        // Statistics are content: for a one-element tensor, they reveal the element.
        let stats = self
            .tensor_at(span, tensor)?
            .stats
            .filter(|_| self.context.shows_content("a tensor's statistics"));
        Ok(stats.map(|stats| types::TensorStats {
            count: stats.count,
            nan_count: stats.nans,
            infinity_count: stats.infinities,
            min: stats.finite.map(|finite| finite.min),
            max: stats.finite.map(|finite| finite.max),
            mean: stats.finite.map(|finite| finite.mean),
        }))
    }

    fn read_tensor(
        &mut self,
        _: This,
        span: u32,
        tensor: u32,
        offset: u64,
        length: u32,
    ) -> Result<Vec<u8>> {
        self.call.spend(length as usize)?;
        self.context.shows_content("a tensor's data");
        let data = self.data(self.tensor_at(span, tensor)?);
        let rest = usize::try_from(offset)
            .ok()
            .and_then(|offset| data.get(offset..));
        let range = rest.and_then(|rest| rest.get(..length as usize));
        range.map(Vec::from).ok_or_else(|| {
            let size = data.len();
            format_err!("it asked for {length} bytes at {offset} of a tensor that has {size}")
        })
    }

    fn snapshot(&mut self, _: This, selection: u32) -> Result<packed::Snapshot> {
        let selection = self.declared.selection(selection)?;
        let (snapshot, weight) =
            snapshot::pack(self.trace()?, selection, &self.context, &self.declared);
        self.reply(snapshot, weight)
    }

    fn flat_snapshot(&mut self, this: This, selection: u32) -> Result<packed::FlatSnapshot> {
        self.snapshot(this, selection).map(super::flat::flatten)
    }

    fn drop(&mut self, _: This) -> Result<()> {
        Ok(())
    }
}
