//! What an instance has declared: its keys, selections, instruments and needs, and the layout of its files.

use wasmtime::{Result, ensure, format_err};

use super::bindings::declarations::Need;
use super::bindings::packed;
use crate::model::{Key, KeyNumber, MAX_KEYS, PrefixFilter};

const MAX_DECLARED_KEYS: usize = 1024;
const MAX_SELECTIONS: usize = 16;
const MAX_PREFIXES: usize = 256;
const MAX_NEEDS: usize = 256;
const MAX_KEY_BYTES: usize = 1024;

#[derive(Default)]
pub(super) struct Declared {
    /// Indexed by the plugin's key id. Each entry has the key's text, and the host's number for it if it
    /// has one.
    keys: Vec<(String, Option<KeyNumber>)>,
    /// The plugin's id for each of the host's numbers. It is empty until a key is declared.
    ids: Vec<Option<u16>>,
    selections: Vec<Selection>,
    /// The host's number for each of the plugin's ids.
    instruments: Vec<u32>,
    pub(super) needs: Vec<Need>,
    pub(super) layout: FileLayout,
}

/// How a formatter's output is laid out in files.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum FileLayout {
    #[default]
    Document,
    /// `FILE.0`, `FILE.1` and so on.
    Indexed,
    /// Lines that are added to the file that is there.
    Log,
}

pub(super) struct Selection {
    pub(super) facts: PrefixFilter,
    pub(super) attributes: PrefixFilter,
    pub(super) every_span: bool,
    /// Absent if events are not selected.
    pub(super) event_attributes: Option<PrefixFilter>,
}

impl Declared {
    pub(super) fn add_key(&mut self, text: String) -> Result<u32> {
        if let Some(id) = self.keys.iter().position(|(known, _)| *known == text) {
            return Ok(id as u32);
        }
        ensure!(
            self.keys.len() < MAX_DECLARED_KEYS && text.len() <= MAX_KEY_BYTES,
            "it declared more than {MAX_DECLARED_KEYS} keys, or one of over {MAX_KEY_BYTES} bytes"
        );
        let id = self.keys.len() as u16;
        let number = Key::new(&text).number();
        if let Some(number) = number {
            self.ids.resize(MAX_KEYS, None);
            self.ids[number.index()] = Some(id);
        }
        self.keys.push((text, number));
        Ok(id.into())
    }

    pub(super) fn add_selection(&mut self, selection: packed::Selection) -> Result<u32> {
        ensure!(
            self.selections.len() < MAX_SELECTIONS,
            "it declared more than {MAX_SELECTIONS} selections; declare each once, and keep its id"
        );
        let prefixes = || {
            let lists = [
                &selection.facts,
                &selection.attributes,
                &selection.event_attributes,
            ];
            lists.into_iter().flatten()
        };
        ensure!(
            prefixes().count() <= MAX_PREFIXES && prefixes().all(|one| one.len() <= MAX_KEY_BYTES),
            "its selection has more than {MAX_PREFIXES} prefixes, or one of over {MAX_KEY_BYTES} bytes"
        );
        self.selections.push(Selection {
            facts: PrefixFilter::new(selection.facts),
            attributes: PrefixFilter::new(selection.attributes),
            every_span: selection.every_span,
            event_attributes: (selection.events)
                .then(|| PrefixFilter::new(selection.event_attributes)),
        });
        Ok(self.selections.len() as u32 - 1)
    }

    pub(super) fn add_instrument(&mut self, number: u32) -> u32 {
        let id = self.instruments.iter().position(|&known| known == number);
        id.unwrap_or_else(|| {
            self.instruments.push(number);
            self.instruments.len() - 1
        }) as u32
    }

    pub(super) fn add_need(&mut self, need: Need) -> Result<()> {
        ensure!(
            self.needs.len() < MAX_NEEDS,
            "it declared more than {MAX_NEEDS} needs"
        );
        self.needs.push(need);
        Ok(())
    }

    #[inline]
    pub(super) fn instrument(&self, id: u32) -> Result<u32> {
        let declared = self.instruments.len();
        (self.instruments.get(id as usize).copied())
            .ok_or_else(|| format_err!("it used instrument {id}, and has declared {declared}"))
    }

    #[inline]
    pub(super) fn key(&self, id: u32) -> Result<Key<'_>> {
        let (text, number) = (self.keys.get(id as usize))
            .ok_or_else(|| format_err!("it used key {id}, and has declared {}", self.keys.len()))?;
        Ok(number.map_or(Key::Text(text), Key::Numbered))
    }

    #[inline]
    pub(super) fn id_of(&self, key: Key<'_>) -> Option<u32> {
        self.ids.get(key.number()?.index())?.map(Into::into)
    }

    pub(super) fn selection(&self, id: u32) -> Result<&Selection> {
        self.selections.get(id as usize).ok_or_else(|| {
            format_err!(
                "it used selection {id}, and has declared {}",
                self.selections.len()
            )
        })
    }
}
