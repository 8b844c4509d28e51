//! The `trace` resource: what a plugin can read.

use wasmtime::component::Resource;
use wasmtime::{Result, bail, format_err};

use super::bindings::host::{self, HostTrace};
use super::bindings::types::{self, Place};
use super::call::Sandbox;
use crate::model::{Entry, OVERHEAD, Span, Table, Trace};
use crate::tensor::Tensor;

type This = Resource<host::Trace>;

/// Fails unless `index` is one of `count`.
pub(super) fn checked(what: &str, index: u32, count: usize) -> Result<usize> {
    match index as usize {
        index if index < count => Ok(index),
        _ => bail!("it asked for {what} {index}, and there are {count}"),
    }
}

fn nth<'a, T>(what: &str, items: &'a [T], index: u32) -> Result<&'a T> {
    Ok(&items[checked(what, index, items.len())?])
}

pub(super) fn table(trace: &Trace, place: Place) -> Result<&Table> {
    let span = |index| nth("span", &trace.spans, index);
    Ok(match place {
        Place::Attributes(index) => &span(index)?.attributes,
        Place::Facts(index) => &span(index)?.facts,
        Place::Event((index, event)) => &nth("event", &span(index)?.events, event)?.attributes,
        Place::Link((index, link)) => &nth("link", &span(index)?.links, link)?.attributes,
        Place::Resource(index) => &span(index)?.origin.resource.attributes,
        Place::Scope(index) => &span(index)?.origin.scope,
    })
}

impl Sandbox {
    fn trace(&self) -> Result<&Trace> {
        self.call.subject.trace()
    }

    fn span_at(&self, index: u32) -> Result<&Span> {
        nth("span", &self.trace()?.spans, index)
    }

    fn tensor_at(&self, span: u32, tensor: u32) -> Result<&Tensor> {
        nth("tensor", &self.span_at(span)?.tensors, tensor)
    }

    /// A tensor's data is content.
    fn data<'a>(&self, tensor: &'a Tensor) -> &'a [u8] {
        if self.profile.content {
            tensor.bytes()
        } else {
            &[]
        }
    }

    fn visible<'a>(&'a self, table: &'a Table, prefix: &'a str) -> impl Iterator<Item = &'a Entry> {
        (table.entries.iter()).filter(move |e| e.has_prefix(prefix) && self.profile.may_see(e))
    }

    /// Counts a reply that is no larger than its part of the trace, so that making it first is safe.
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
        Ok(self.trace()?.spans.len() as u32)
    }

    fn spans_with(&mut self, _: This, prefix: String) -> Result<Vec<u32>> {
        let has = |table| self.visible(table, &prefix).next().is_some();
        let found: Vec<_> = (self.trace()?.spans.iter().zip(0..))
            .filter(|(span, _)| has(&span.facts) || has(&span.attributes))
            .map(|(_, index)| index)
            .collect();
        let bytes = size_of_val(&*found);
        self.reply(found, bytes)
    }

    fn span(&mut self, _: This, span: u32) -> Result<types::SpanInfo> {
        let span = self.span_at(span)?;
        Ok(types::SpanInfo {
            id: span.id.0.get(),
            parent_id: span.parent_id.map(|id| id.0.get()),
            parent: span.parent,
            kind: span.kind.into(),
            status: (&span.status).into(),
            start: span.start,
            end: span.end,
        })
    }

    fn span_name(&mut self, _: This, span: u32) -> Result<String> {
        self.reply_text(self.span_at(span)?.name.clone())
    }

    fn status_message(&mut self, _: This, span: u32) -> Result<String> {
        let span = self.span_at(span)?;
        let hidden = span.sensitive_status && !self.profile.content;
        self.reply_text(if hidden { "" } else { span.status.message() }.into())
    }

    fn scope(&mut self, _: This, span: u32) -> Result<(String, String)> {
        let origin = self.span_at(span)?.origin.clone();
        let name = self.reply_text(origin.scope_name.clone())?;
        Ok((name, self.reply_text(origin.scope_version.clone())?))
    }

    fn get(&mut self, _: This, place: Place, key: String) -> Result<Option<types::Value>> {
        let table = table(self.trace()?, place)?;
        let found = (table.position(&key).map(|at| &table.entries[at]))
            .filter(|entry| self.profile.may_see(entry));
        let bytes = found.map_or(0, |entry| entry.value.weight());
        self.reply(found.map(|entry| entry.value.clone().into()), bytes)
    }

    fn entries(&mut self, _: This, place: Place, prefix: String) -> Result<Vec<types::Entry>> {
        let mut bytes = 0;
        let entries = (self.visible(table(self.trace()?, place)?, &prefix))
            .inspect(|entry| bytes += entry.weight())
            .map(|entry| types::Entry {
                key: entry.key.as_str().into(),
                value: entry.value.clone().into(),
                sensitive: entry.sensitive,
            })
            .collect();
        self.reply(entries, bytes)
    }

    fn events(&mut self, _: This, span: u32) -> Result<Vec<types::Event>> {
        let events: Vec<_> = (self.span_at(span)?.events.iter())
            .map(|event| types::Event {
                name: event.name.as_str().into(),
                time: event.time,
            })
            .collect();
        let bytes = events.iter().map(|event| OVERHEAD + event.name.len()).sum();
        self.reply(events, bytes)
    }

    fn links(&mut self, _: This, span: u32) -> Result<Vec<types::Link>> {
        let links: Vec<_> = (self.span_at(span)?.links.iter())
            .map(|link| types::Link {
                trace_id: link.context.trace_id.into(),
                span_id: link.context.span_id.0.get(),
            })
            .collect();
        let bytes = size_of_val(&*links);
        self.reply(links, bytes)
    }

    fn tensors(&mut self, _: This, span: u32) -> Result<Vec<types::Tensor>> {
        let tensors = &self.span_at(span)?.tensors;
        let bytes = tensors.iter().map(Tensor::weight).sum();
        let hidden = (!self.profile.content).then_some("not_granted");
        let tensors = (tensors.iter())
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
        // The range of a tensor of one element is that element.
        let stats = self
            .tensor_at(span, tensor)?
            .stats
            .filter(|_| self.profile.content);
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

    fn drop(&mut self, _: This) -> Result<()> {
        Ok(())
    }
}
