//! Checks a plugin's declared needs against its grants.

use super::bindings::declarations::Need;
use super::context::PluginContext;
use crate::model::{Grant, Part};
use crate::support::text;

/// The part of an exchange that `need` names. `None` for content, which has a separate grant.
pub(super) fn part_of(need: &Need) -> Option<(Part, &str)> {
    Some(match need {
        Need::Content => return None,
        Need::RequestHeader(name) => (Part::RequestHeader, name),
        Need::ResponseHeader(name) => (Part::ResponseHeader, name),
        Need::Baggage(key) => (Part::Baggage, key),
        Need::RequestField(pointer) => (Part::RequestField, pointer),
        Need::ResponseField(pointer) => (Part::ResponseField, pointer),
    })
}

/// Gives a built-in what it needs. For another plugin, returns a warning for each need that is not met.
pub(super) fn settle(needs: &[Need], context: &mut PluginContext) -> Result<Vec<String>, String> {
    let (name, mut warnings) = (&context.name, Vec::new());
    if needs.contains(&Need::Content) && !context.content {
        warnings.push(format!(
            "it needs content; set `plugins.{name}.content = true` if it may have that"
        ));
    }
    for (part, wanted) in needs.iter().filter_map(part_of) {
        let grant = Grant::new(part, wanted).map_err(|problem| {
            format!("of what it needs, {problem}; correct `plugins.{name}.config`")
        })?;
        if context.path.is_none() {
            context.grants.extend([grant]);
        } else if !context.grants.contains(&grant) {
            warnings.push(format!(
                "it needs `{}`; add that to `plugins.{name}.{}` if it may have it",
                text::printable(&grant.name),
                part.setting()
            ));
        }
    }
    Ok(warnings)
}
