//! Walks the fields of a protobuf message without building it. Generated code cannot read the
//! start of a message that was too large to keep, and would allocate for each empty element.

use prost::encoding::{WireType, decode_key, decode_varint};

#[derive(Clone, Copy)]
pub(crate) enum Field<'a> {
    Varint(u64),
    /// Four or eight bytes.
    Fixed(&'a [u8]),
    Delimited(&'a [u8]),
    /// The available prefix of a value that the end of the message cut short.
    Truncated(&'a [u8]),
    /// What is left is not protobuf. Its number is 0.
    Invalid,
}

/// Each field with its number. One that is truncated or invalid is the last.
pub(crate) fn fields(mut rest: &[u8]) -> impl Iterator<Item = (u32, Field<'_>)> {
    std::iter::from_fn(move || {
        let field = (!rest.is_empty()).then(|| next(&mut rest))?;
        Some(field.unwrap_or_else(|| {
            rest = &[];
            (0, Field::Invalid)
        }))
    })
}

#[inline]
fn next<'a>(rest: &mut &'a [u8]) -> Option<(u32, Field<'a>)> {
    let (number, wire_type) = decode_key(rest).ok()?;
    let whole = match wire_type {
        WireType::Varint => Some(Field::Varint(decode_varint(rest).ok()?)),
        WireType::ThirtyTwoBit => rest.split_off(..4).map(Field::Fixed),
        WireType::SixtyFourBit => rest.split_off(..8).map(Field::Fixed),
        WireType::LengthDelimited => {
            let length = decode_varint(rest).ok()?.try_into().ok()?;
            rest.split_off(..length).map(Field::Delimited)
        }
        // proto3 has no groups.
        WireType::StartGroup | WireType::EndGroup => return None,
    };
    Some((
        number,
        whole.unwrap_or_else(|| Field::Truncated(std::mem::take(rest))),
    ))
}

/// The value of a field that is not repeated: its last.
pub(crate) fn field(message: &[u8], number: u32) -> Option<Field<'_>> {
    fields(message)
        .filter(|field| field.0 == number)
        .last()
        .map(|field| field.1)
}

/// The value for `key` in a `map<string, ...>`.
pub(crate) fn entry<'a>(message: &'a [u8], number: u32, key: &str) -> Option<&'a [u8]> {
    let mut entries = fields(message)
        .filter(|field| field.0 == number)
        .map(|field| field.1.bytes());
    let entry = entries
        .find(|entry| field(entry, 1).is_some_and(|found| found.bytes() == key.as_bytes()))?;
    Some(field(entry, 2).map_or(&[], Field::bytes))
}

pub(crate) fn text(message: &[u8], number: u32) -> String {
    String::from_utf8_lossy(field(message, number).map_or(&[], Field::bytes)).into()
}

impl<'a> Field<'a> {
    pub(crate) fn bytes(self) -> &'a [u8] {
        match self {
            Self::Fixed(bytes) | Self::Delimited(bytes) | Self::Truncated(bytes) => bytes,
            Self::Varint(_) | Self::Invalid => &[],
        }
    }

    /// The elements of a repeated integer, packed or not.
    pub(crate) fn varints(self) -> impl Iterator<Item = u64> + 'a {
        let single = if let Self::Varint(number) = self {
            Some(number)
        } else {
            None
        };
        let mut packed = self.bytes();
        single
            .into_iter()
            .chain(std::iter::from_fn(move || decode_varint(&mut packed).ok()).fuse())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use prost::Message;

    #[derive(Message)]
    struct Sample {
        #[prost(string, tag = "1")]
        name: String,
        #[prost(uint64, repeated, tag = "2")]
        numbers: Vec<u64>,
        #[prost(double, tag = "3")]
        fixed: f64,
        #[prost(btree_map = "string, string", tag = "300")]
        table: std::collections::BTreeMap<String, String>,
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn it_reads_what_prost_wrote_and_the_start_of_what_was_cut(
            name in "\\PC{1,200}", numbers in any::<Vec<u64>>(), key in "[a-z]{1,3}", cut in any::<prop::sample::Index>(),
        ) {
            let table = [(key.clone(), name.clone())].into();
            let bytes = Sample { name: name.clone(), numbers: numbers.clone(), fixed: 1.5, table }.encode_to_vec();
            prop_assert_eq!(&text(&bytes, 1), &name);
            prop_assert_eq!(field(&bytes, 2).into_iter().flat_map(Field::varints).collect::<Vec<_>>(), numbers);
            prop_assert_eq!(entry(&bytes, 300, &key), Some(name.as_bytes()));
            let start = field(&bytes[..cut.index(bytes.len())], 1).map_or(&[][..], Field::bytes);
            prop_assert!(name.as_bytes().starts_with(start));
        }

        #[test]
        fn noise_gives_no_more_than_it_holds(bytes in any::<Vec<u8>>()) {
            let read: usize = fields(&bytes).map(|(_, field)| 1 + field.bytes().len()).sum();
            prop_assert!(read <= bytes.len());
        }
    }
}
