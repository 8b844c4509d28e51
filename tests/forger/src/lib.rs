//! A plugin for the tests. It does without the SDK, so that it can send the host any packed value,
//! however wrong. The first span's attribute `order` has an [`Order`] as JSON.

#![cfg(target_arch = "wasm32")]

use bindings::exports::spanloom::plugin::{enrichment, plugin};
use bindings::spanloom::plugin::host::{Edits, Trace};
use bindings::spanloom::plugin::types::{Place, Value};
use bindings::spanloom::plugin::{declarations, packed};
use serde::Deserialize;

#[allow(
    missing_docs,
    unsafe_code,
    unreachable_pub,
    clippy::undocumented_unsafe_blocks,
    clippy::allow_attributes_without_reason,
    reason = "generated code"
)]
mod bindings {
    wit_bindgen::generate!({
        path: "../../wit",
        world: "enricher",
        additional_derives: [serde::Deserialize],
    });

    use super::Forger;
    export!(Forger);

    #[link(wasm_import_module = "spanloom:plugin/host@1.2.0")]
    unsafe extern "C" {
        /// It takes numbers, and the host checks them all.
        #[link_name = "[method]edits.apply"]
        pub safe fn apply(this: u32, edits: u32, count: u32, text: u32, bytes: u32);
    }
}

/// Its parts are carried out in this order.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Order {
    keys: Vec<String>,
    selections: Vec<packed::Selection>,
    snapshots: Vec<u32>,
    edits: Vec<packed::Edit>,
    /// Edits for `apply-flat`, which are sent instead of `edits`.
    words: Vec<u64>,
    values: Vec<Value>,
    text: String,
    /// How many more times the edits are sent.
    repeat: u32,
    raw: Option<RawCall>,
}

/// A call of `apply` that the bindings would not make.
#[derive(Deserialize)]
struct RawCall {
    /// What the host finds where it looks for the edits.
    memory: Vec<u8>,
    count: u32,
    text: Vec<u8>,
    text_bytes: u32,
}

struct Forger;

impl plugin::Guest for Forger {
    fn describe() -> plugin::Description {
        plugin::Description {
            name: "forger".into(),
            version: "0".into(),
            prefixes: Vec::new(),
        }
    }

    fn configure(_: String) -> Result<(), String> {
        declarations::declare_key("declared");
        Ok(())
    }
}

impl enrichment::Guest for Forger {
    fn enrich(trace: &Trace, edits: &Edits) -> Result<(), String> {
        let Some(Value::Text(order)) = trace.get(Place::Attributes(0), "order") else {
            return Err("there is no order".into());
        };
        let order: Order = serde_json::from_str(&order).map_err(|error| error.to_string())?;
        for key in &order.keys {
            declarations::declare_key(key);
        }
        for selection in &order.selections {
            declarations::declare_selection(selection);
        }
        for &selection in &order.snapshots {
            trace.snapshot(selection);
        }
        for _ in 0..=order.repeat {
            if order.words.is_empty() && order.values.is_empty() {
                edits.apply(&order.edits, &order.text);
            } else {
                edits.apply_flat(&order.words, &order.text, &order.values);
            }
        }
        if let Some(raw) = order.raw {
            let memory: Vec<u64> = aligned(&raw.memory);
            let (list, text) = (memory.as_ptr() as u32, raw.text.as_ptr() as u32);
            bindings::apply(edits.handle(), list, raw.count, text, raw.text_bytes);
        }
        Ok(())
    }
}

fn aligned(bytes: &[u8]) -> Vec<u64> {
    let (words, _) = bytes.as_chunks();
    words.iter().copied().map(u64::from_le_bytes).collect()
}
