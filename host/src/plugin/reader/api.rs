//! One API's declarations, compiled for the scanner together with the fields that plugins are granted.

use std::sync::Arc;

use crate::codec::body::{Declared, NonJson};
use crate::codec::json::{Pointer, Pointers, Use};
use crate::model::{Grant, Grants, Part};
use crate::plugin::bindings::exchanges::{self, Field, Take};
use crate::plugin::{Plugin, Runner};
use crate::support::sync::Mutex;

/// The capture number of a request's model. Granted fields use the numbers after it.
pub(crate) const MODEL_CAPTURE: usize = 0;

/// A plugin with the hook `read`.
pub(super) struct Reader {
    pub(super) plugin: Arc<Plugin>,
    /// Runners that are not in use. A worker takes one for each call, so there are at most as many as
    /// workers.
    pub(super) idle: Mutex<Vec<Runner>>,
}

pub(crate) struct Api {
    pub(super) reader: Arc<Reader>,
    /// The index of this API in its reader's declarations.
    pub(super) index: usize,
    pub(crate) request: BodyPlan,
    pub(crate) response: BodyPlan,
}

/// What is scanned for in one body.
pub(crate) struct BodyPlan {
    pub(crate) declared: Arc<Declared>,
    pub(crate) granted: Vec<GrantedField>,
}

pub(crate) struct GrantedField {
    pub(crate) capture: usize,
    /// The key of its fact.
    pub(crate) fact: String,
    /// Whether the API's declarations make this field content.
    pub(crate) is_content: bool,
    /// Whether the pointer ends at an array element, which could be a prompt's token id.
    pub(crate) is_element: bool,
}

impl Api {
    pub(super) fn new(reader: &Arc<Reader>, index: usize, grants: &Grants) -> Result<Self, String> {
        let api = &reader.plugin.apis[index];
        let model = api
            .model
            .iter()
            .map(|pointer| (Pointer::literal(pointer), Use::Capture(MODEL_CAPTURE)));
        let request = uses(&api.request).chain(model).collect();
        let response = uses(&api.response).collect();
        Ok(Self {
            reader: reader.clone(),
            index,
            request: BodyPlan::new(request, Some(api), grants.of(Part::RequestField))?,
            response: BodyPlan::new(response, Some(api), grants.of(Part::ResponseField))?,
        })
    }

    pub(super) fn declaration(&self) -> &exchanges::Api {
        &self.reader.plugin.apis[self.index]
    }

    pub(crate) fn name(&self) -> &str {
        &self.declaration().name
    }

    pub(crate) fn declares_model(&self) -> bool {
        self.declaration().model.is_some()
    }

    pub(crate) fn socket(&self) -> Option<&exchanges::Socket> {
        self.declaration().socket.as_ref()
    }

    pub(crate) fn request_headers(&self) -> &[String] {
        &self.declaration().request_headers
    }

    pub(crate) fn response_headers(&self) -> &[String] {
        &self.declaration().response_headers
    }

    /// Whether its reader may see content.
    pub(crate) fn takes_content(&self) -> bool {
        self.reader.plugin.context.content
    }

    pub(crate) fn is_builtin(&self) -> bool {
        self.reader.plugin.context.path.is_none()
    }
}

impl BodyPlan {
    /// The plan for routes that have no reader. `None` unless some field of this body is granted.
    pub(super) fn plain(grants: &Grants, part: Part) -> Result<Option<Self>, String> {
        let is_wanted = grants.of(part).next().is_some();
        is_wanted
            .then(|| Self::new(Vec::new(), None, grants.of(part)))
            .transpose()
    }

    fn new<'a>(
        mut fields: Vec<(Pointer, Use)>,
        api: Option<&exchanges::Api>,
        grants: impl Iterator<Item = &'a Grant>,
    ) -> Result<Self, String> {
        let mut granted = Vec::new();
        for (grant, number) in grants.zip(MODEL_CAPTURE + 1..) {
            let pointer = Pointer::literal(&grant.name);
            let is_below_content = fields.iter().any(|(own, purpose)| match purpose {
                Use::Content => own.contains(&pointer),
                Use::Text | Use::Piece => own.contains(&pointer) && pointer.contains(own),
                _ => false,
            });
            // A value can have only one capture, so reuse the model's if the pointers are the same.
            let is_model = fields.contains(&(pointer.clone(), Use::Capture(MODEL_CAPTURE)));
            let capture = if is_model { MODEL_CAPTURE } else { number };
            granted.push(GrantedField {
                capture,
                fact: grant.fact.clone(),
                is_content: is_below_content
                    || api.is_some_and(|api| has_content_name(&grant.name, &api.content_names)),
                is_element: pointer.ends_in_element(),
            });
            fields.push((pointer, Use::Capture(capture)));
        }
        let mut declared = Declared::new(Pointers::new(&fields)?);
        if let Some(api) = api {
            declared.markers.clone_from(&api.markers);
            declared.non_json = match api.non_json {
                exchanges::NonJson::Malformed => NonJson::Malformed,
                exchanges::NonJson::Text => NonJson::Text,
                exchanges::NonJson::Binary => NonJson::Binary,
            };
        }
        Ok(Self {
            declared: Arc::new(declared),
            granted,
        })
    }
}

/// The scanner's use of each field. A length or hash is identified by its field's index.
fn uses(fields: &[Field]) -> impl Iterator<Item = (Pointer, Use)> {
    fields.iter().zip(0..).map(|(field, position)| {
        let purpose = match &field.take {
            Take::Shape => Use::Shape,
            Take::Number => Use::Number,
            Take::Scalar => Use::Scalar,
            Take::Json => Use::Json,
            Take::Text => Use::Text,
            Take::Content => Use::Content,
            Take::Omit => Use::Omit,
            Take::Latest => Use::Latest,
            Take::Piece => Use::Piece,
            Take::Sum => Use::Sum,
            Take::Choice => Use::Choice,
            Take::EnablesChoice => Use::EnablesChoice,
            Take::Length => Use::Length(position),
            Take::Base64Length => Use::Base64Length(position),
            Take::Hash(without) => Use::Hash(position, without[..].into()),
            Take::Unwrap => Use::Unwrap,
            Take::Ending => Use::Ending,
        };
        (Pointer::pattern(&field.pointer), purpose)
    })
}

/// Whether `pointer` or one of its segments is in `names`. A trailing number is ignored, as in `/prompt_2`
/// and `/context/0`.
fn has_content_name(pointer: &str, names: &[String]) -> bool {
    let is_numbering = |letter: char| letter.is_ascii_digit() || matches!(letter, '_' | '/');
    let mut candidates = pointer.split('/').chain([pointer]);
    candidates.any(|candidate| {
        names
            .iter()
            .any(|name| name == candidate.trim_end_matches(is_numbering))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_content_name_counts_in_any_segment_and_a_pointer_only_whole() {
        let names = ["prompt", "choices", "/response", "/context"].map(String::from);
        for pointer in [
            "/prompt_2",
            "/response",
            "/context/0",
            "/a/0/choices/0/index",
        ] {
            assert!(has_content_name(pointer, &names), "{pointer}");
        }
        for pointer in [
            "/user",
            "/response/id",
            "/usage/prompt_tokens",
            "/metadata/0",
        ] {
            assert!(!has_content_name(pointer, &names), "{pointer}");
        }
    }
}
