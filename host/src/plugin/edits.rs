//! The `edits` resource: what a plugin can change.

use wasmtime::component::Resource;
use wasmtime::{Result, format_err};

use super::bindings::host::{self, HostEdits};
use super::bindings::packed::{Edit, PackedEntry, PackedKey, PackedValue, TextRange};
use super::bindings::types::{self, Place};
use super::declared::Declared;
use super::editor::Editor;
use super::flat;
use super::sandbox::Sandbox;
use crate::model::{Key, OVERHEAD, OwnedValue, Value};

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

/// Resolves the text ranges and declared ids in packed edits.
pub(super) struct Unpacker<'a> {
    text: &'a str,
    pub(super) declared: &'a Declared,
}

impl<'a> Unpacker<'a> {
    fn apply(&self, edit: Edit, editor: &mut Editor<'_>) -> Result<()> {
        match edit {
            Edit::Set((place, entry)) => self.set(place, entry, editor),
            Edit::Remove((place, key)) => editor.remove(place, self.key(key)?.as_str()),
            Edit::SetName((span, name)) => editor.set_name(span, self.text(name)?),
            Edit::Measure((span, id, value)) => {
                editor.measure(span, self.declared.instrument(id)?, value)
            }
            Edit::SetKind((span, kind)) => editor.set_kind(span, kind),
            Edit::SetStatus((span, code, message)) => {
                editor.set_status(span, code, self.text(message)?)
            }
        }
    }

    fn set(&self, place: Place, entry: PackedEntry, editor: &mut Editor<'_>) -> Result<()> {
        let key = self.key(entry.key)?;
        let value = match entry.value {
            PackedValue::Text(range) => Value::Text(self.text(range)?),
            PackedValue::Boolean(boolean) => Value::Bool(boolean),
            PackedValue::Int(number) => Value::Int(number),
            PackedValue::Double(number) => Value::Double(number),
            PackedValue::Unpacked(value) => {
                return editor.set_unpacked(place, key, value, entry.sensitive);
            }
        };
        editor.set(place, key, value, value.weight(), entry.sensitive)
    }

    #[inline]
    pub(super) fn key(&self, key: PackedKey) -> Result<Key<'a>> {
        match key {
            PackedKey::Declared(id) => self.declared.key(id),
            PackedKey::Text(range) => self.text(range).map(Key::new),
        }
    }

    #[inline]
    pub(super) fn text(&self, TextRange { start, end }: TextRange) -> Result<&'a str> {
        self.text.get(start as usize..end as usize).ok_or_else(|| {
            let length = self.text.len();
            format_err!("its edit names the text {start}..{end}, which is not whole characters of its {length} bytes")
        })
    }
}
