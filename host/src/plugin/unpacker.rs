//! Resolves the text ranges and declared ids in packed edits.

use wasmtime::{Result, format_err};

use super::bindings::packed::{Edit, PackedEntry, PackedKey, PackedValue, TextRange};
use super::bindings::types::Place;
use super::declared::Declared;
use super::editor::Editor;
use crate::model::{Key, Value};

pub(super) struct Unpacker<'a> {
    pub(super) text: &'a str,
    pub(super) declared: &'a Declared,
}

impl<'a> Unpacker<'a> {
    pub(super) fn apply(&self, edit: Edit, editor: &mut Editor<'_>) -> Result<()> {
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
