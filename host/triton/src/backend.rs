//! A backend's responses, each tied to its step by the request that it was made from.
//!
//! The trace's callbacks carry no error, no inputs of a sequence, and no output that a decoupled
//! model sends after it has released the request. All three pass here.

use std::hash::Hash;
use std::sync::{Arc, LazyLock};

use crate::api::{self, ErrorRef, Factory, Request, Response, get};
use crate::failure::Failure;
use crate::request::LiveRequest;
use crate::step::Step;
use crate::{Registry, contain, server, tensor, trace};

static FACTORIES: Registry<Factory, Arc<Step>> = LazyLock::new(Default::default);
static RESPONSES: Registry<Response, Arc<Step>> = LazyLock::new(Default::default);

interpose! {
    fn TRITONBACKEND_ResponseFactoryNew(factory: *mut Factory, request: Request) -> Error {
        let error = api::factory_new(factory, request);
        if error.is_null() {
            contain(|| note(&FACTORIES, *factory, arrive(&LiveRequest::new(request))));
        }
        error
    }

    fn TRITONBACKEND_ResponseFactoryDelete(factory: Factory) -> Error {
        contain(|| FACTORIES.remove(&factory));
        api::factory_delete(factory)
    }

    fn TRITONBACKEND_ResponseNew(response: *mut Response, request: Request) -> Error {
        let error = api::response_new(response, request);
        if error.is_null() {
            contain(|| note(&RESPONSES, *response, arrive(&LiveRequest::new(request))));
        }
        error
    }

    fn TRITONBACKEND_ResponseNewFromFactory(response: *mut Response, factory: Factory) -> Error {
        let error = api::response_from_factory(response, factory);
        if error.is_null() {
            contain(|| note(&RESPONSES, *response, FACTORIES.get(&factory).map(|step| step.clone())));
        }
        error
    }

    fn TRITONBACKEND_ResponseDelete(response: Response) -> Error {
        contain(|| RESPONSES.remove(&response));
        api::response_delete(response)
    }

    fn TRITONBACKEND_ResponseSend(response: Response, flags: u32, error: ErrorRef) -> Error {
        contain(|| {
            let (_, step) = RESPONSES.remove(&response)?;
            step.extend_to_now();
            if flags & api::RESPONSE_FINAL != 0 {
                step.note_last_response();
            }
            match Failure::of(error) {
                Some(failure) => step.fail(&failure),
                None => tensor::record_outputs(step.span_with_tensors()?, response),
            }
            Some(())
        });
        api::response_send(response, flags, error)
    }
}

/// The request's step, if it is recorded.
fn arrive(request: &LiveRequest) -> Option<Arc<Step>> {
    server::running().as_ref()?;
    // SAFETY: the request is live, and holds its trace.
    let (id, _) = unsafe {
        let trace = get(|trace| api::request_trace(request.handle(), trace));
        trace::ids(trace.filter(|trace| !trace.is_null())?)
    };
    let step = trace::step(id)?.step;
    step.reach_backend();
    step.record_parameters(request);
    if let Some(span) = step.span_with_tensors()
        && !step.note_inputs()
    {
        tensor::record_inputs(span, request);
    }
    Some(step)
}

/// Maps `object` to `step`, or removes its entry. The address may have a stale entry from an object that
/// was freed without passing through this library.
fn note<K: Hash + Eq>(registry: &Registry<K, Arc<Step>>, object: K, step: Option<Arc<Step>>) {
    match step {
        Some(step) => drop(registry.insert(object, step)),
        None => drop(registry.remove(&object)),
    }
}
