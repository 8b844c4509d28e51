//! The WIT's generated types, and their conversions to and from the model's.

pub(super) use self::spanloom::plugin::{
    declarations, exchanges, host, logging, packed, store, types,
};
pub(crate) use exports::spanloom::plugin::formatting::Framing;
pub(crate) use exports::spanloom::plugin::{enrichment, formatting, naming, plugin, reading};

use crate::model::{OwnedValue, Span, SpanKind, StatusCode, TraceId};

// A plugin need not implement this whole world: each export is looked up separately.
wasmtime::component::bindgen!({
    path: "wit",
    inline: "
        package spanloom:host;
        world everything {
            include spanloom:plugin/enricher@1.2.0;
            include spanloom:plugin/namer@1.2.0;
            include spanloom:plugin/formatter@1.2.0;
            include spanloom:plugin/reader@1.2.0;
        }
    ",
    world: "spanloom:host/everything",
    imports: { default: trappable },
    additional_derives: [PartialEq, Clone],
});

/// Converts between two enums whose cases have the same fields.
macro_rules! mirror {
    ($ours:ty, $theirs:ty { $($our:ident = $their:ident $(($field:ident))?),* }) => {
        impl From<$ours> for $theirs {
            fn from(value: $ours) -> Self {
                type Ours = $ours;
                match value { $(Ours::$our $(($field))? => Self::$their $(($field))?),* }
            }
        }

        impl From<$theirs> for $ours {
            fn from(value: $theirs) -> Self {
                type Theirs = $theirs;
                match value { $(Theirs::$their $(($field))? => Self::$our $(($field))?),* }
            }
        }
    };
}

mirror!(OwnedValue, types::Value {
    Text = Text(v), Bool = Boolean(v), Int = Int(v), Double = Double(v), Bytes = Bytes(v),
    Texts = Texts(v), Bools = Booleans(v), Ints = Ints(v), Doubles = Doubles(v), Other = Other(v)
});

mirror!(SpanKind, types::SpanKind {
    Internal = Internal, Server = Server, Client = Client, Producer = Producer, Consumer = Consumer
});

mirror!(StatusCode, types::StatusCode { Unset = Unset, Ok = Ok, Error = Error });

impl From<&Span> for types::SpanInfo {
    fn from(span: &Span) -> Self {
        Self {
            id: span.id.0.get(),
            parent_id: span.parent_id.map(|id| id.0.get()),
            parent: span.parent,
            kind: span.kind.into(),
            status: span.status.into(),
            start: span.start,
            end: span.end,
        }
    }
}

impl From<TraceId> for types::TraceId {
    fn from(id: TraceId) -> Self {
        let (high, low) = ((id.0.get() >> 64) as u64, id.0.get() as u64);
        Self { high, low }
    }
}
