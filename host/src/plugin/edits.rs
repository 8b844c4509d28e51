//! The `edits` resource: what a plugin can change.

use wasmtime::Result;
use wasmtime::component::Resource;

use super::bindings::host::{self, HostEdits};
use super::bindings::packed::Edit;
use super::bindings::types::{self, Place};
use super::editor::Editor;
use super::flat;
use super::sandbox::Sandbox;
use super::unpacker::Unpacker;
use crate::model::{Key, OVERHEAD, OwnedValue};

type This = Resource<host::Edits>;

impl Sandbox {
    pub(super) fn editor(&mut self) -> Editor<'_> {
        Editor {
            call: &mut self.call,
            context: &self.context,
        }
    }

    /// Runs `edit`, and charges for `bytes` if the edits cost less. Each edit pays for the text and the value
    /// that it refers to, but there may be more that no edit refers to.
    fn unpack(
        &mut self,
        text: &str,
        bytes: usize,
        edit: impl FnOnce(&Unpacker<'_>, &mut Editor<'_>) -> Result<()>,
    ) -> Result<()> {
        let spent_before = self.call.spent();
        let mut editor = Editor {
            call: &mut self.call,
            context: &self.context,
        };
        let unpacker = Unpacker {
            text,
            declared: &self.declared,
        };
        edit(&unpacker, &mut editor)?;
        let paid = self.call.spent() - spent_before;
        self.call.spend(bytes.saturating_sub(paid))
    }
}

impl HostEdits for Sandbox {
    fn set(&mut self, _: This, place: Place, entries: Vec<types::Entry>) -> Result<()> {
        let mut editor = self.editor();
        editor.check_place(place)?;
        entries.into_iter().try_for_each(|entry| {
            editor.set_unpacked(place, Key::new(&entry.key), entry.value, entry.sensitive)
        })
    }

    fn remove(&mut self, _: This, place: Place, key: String) -> Result<()> {
        self.editor().remove(place, &key)
    }

    fn set_name(&mut self, _: This, span: u32, name: String) -> Result<()> {
        self.editor().set_name(span, &name)
    }

    fn set_kind(&mut self, _: This, span: u32, kind: types::SpanKind) -> Result<()> {
        self.editor().set_kind(span, kind)
    }

    fn set_status(
        &mut self,
        _: This,
        span: u32,
        code: types::StatusCode,
        message: String,
    ) -> Result<()> {
        self.editor().set_status(span, code, &message)
    }

    fn add_event(&mut self, _: This, span: u32, name: String, time: u64) -> Result<u32> {
        self.editor().add_event(span, &name, time)
    }

    fn remove_event(&mut self, _: This, span: u32, event: u32) -> Result<()> {
        self.editor().remove_event(span, event)
    }

    fn add_span(
        &mut self,
        _: This,
        parent: u32,
        name: String,
        start: u64,
        end: u64,
    ) -> Result<u32> {
        self.editor().add_span(parent, &name, start, end)
    }

    fn add_link(&mut self, _: This, span: u32, link: types::Link) -> Result<u32> {
        self.editor().add_link(span, link)
    }

    fn drop_tensor_data(&mut self, _: This, span: u32, tensor: u32) -> Result<()> {
        self.editor().drop_tensor_data(span, tensor)
    }

    fn measure(&mut self, _: This, span: u32, instrument: u32, value: f64) -> Result<()> {
        let instrument = self.declared.instrument(instrument)?;
        self.editor().measure(span, instrument, value)
    }

    fn discard_trace(&mut self, _: This) -> Result<()> {
        self.editor().discard_trace()
    }

    fn apply(&mut self, _: This, edits: Vec<Edit>, text: String) -> Result<()> {
        self.unpack(&text, text.len(), |unpacker, editor| {
            (edits.into_iter()).try_for_each(|edit| unpacker.apply(edit, editor))
        })
    }

    fn apply_flat(
        &mut self,
        _: This,
        words: Vec<u64>,
        text: String,
        values: Vec<types::Value>,
    ) -> Result<()> {
        let weight = |value: &types::Value| OVERHEAD + OwnedValue::from(value.clone()).weight();
        let bytes = text.len() + values.iter().map(weight).sum::<usize>();
        self.unpack(&text, bytes, |unpacker, editor| {
            flat::apply(&words, &values, unpacker, editor)
        })
    }

    fn drop(&mut self, _: This) -> Result<()> {
        Ok(())
    }
}
