//! Reads a setting's choice in any letter case.

use std::collections::BTreeMap;

use serde::de::{Deserialize, DeserializeOwned, Deserializer, IntoDeserializer};

/// For an enumeration whose names are in lower case.
pub(super) fn choice<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    from: D,
) -> Result<T, D::Error> {
    T::deserialize(
        String::deserialize(from)?
            .to_ascii_lowercase()
            .into_deserializer(),
    )
}

pub(super) fn optional_choice<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    from: D,
) -> Result<Option<T>, D::Error> {
    choice(from).map(Some)
}

/// The keys stay as they are.
pub(super) fn values<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<BTreeMap<String, String>, D::Error> {
    let mut table = BTreeMap::<String, String>::deserialize(from)?;
    table
        .values_mut()
        .for_each(|name| name.make_ascii_lowercase());
    Ok(table)
}
