//! Plugins that read HTTP APIs: which of them a request is for, what is scanned for it, and the call
//! that turns the outlines into facts.

mod api;
mod crossing;
mod routes;

pub(crate) use api::{Api, BodyPlan, MODEL_CAPTURE};
pub(crate) use crossing::{Exchange, Message, ReadFailed};
pub(crate) use routes::{Endpoint, Routes};

pub(crate) use super::bindings::exchanges::Claim;
#[cfg(feature = "proxy")]
pub(crate) use super::bindings::exchanges::Socket;
