//! Gives the stages of image generation stable names and `diffusion.*` attributes, and writes a breakdown of
//! the time on the request's span.

mod account;
mod request;
mod role;
mod sglang;
mod stage;

use std::collections::BTreeMap;

use serde::Deserialize;
use spanloom_plugin::{Enrich, Result, Selection, TraceMut, export};

use crate::role::{Role, Roles};
use crate::stage::Stage;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Diffusion {}

static SELECTION: Selection = Selection::new(
    &["stage.module", "image."],
    &[
        "diffusion.",
        "gen_ai.request.model",
        "module",
        "spanloom.device_",
        "spanloom.unfinished",
        "thread_label",
    ],
)
.every_span();

// SGLang's slices have no attributes. Its root has `module`, and its threads `thread_label`.
export!(Diffusion: Enrich; prefixes = ["stage.", "image.", "diffusion.", "module", "thread_label"]);

impl Enrich for Diffusion {
    fn enrich(&mut self, trace: TraceMut<'_>) -> Result {
        let mut requests = BTreeMap::<u32, (_, Vec<_>)>::new();
        let mut whole = trace.partial().is_none();
        let mut roles = Roles::default();
        let snapshot = trace.snapshot(&SELECTION);
        let mut batch = trace.batch();
        for span in snapshot.spans() {
            match roles.next(span) {
                Role::Stage { request, depth } => {
                    let stage = Stage::new(span, depth);
                    stage.describe(&mut batch);
                    match request {
                        Some(request) => {
                            let new = (request, Vec::new());
                            requests.entry(request.index()).or_insert(new).1.push(stage);
                        }
                        // The stage's request span is missing, so other stages may be missing too.
                        None => whole = false,
                    }
                }
                _ if request::is_marked(span) => {
                    requests.entry(span.index()).or_insert((span, Vec::new()));
                }
                Role::Other => sglang::rename(span, &mut batch),
            }
        }
        for (span, stages) in requests.into_values() {
            request::describe(span, &mut batch);
            // A trace that is read back from a file has lost its partial reason, so check the attribute too.
            if whole && span.attributes().get("diffusion.partial").is_none() {
                account::write(span, &stages, &mut batch);
            } else {
                batch.set_attribute(span.index(), "diffusion.partial", true);
            }
        }
        Ok(())
    }
}
