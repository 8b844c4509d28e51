//! Which API a method and a path belong to.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Claim;
use super::api::{Api, BodyPlan, Reader};
use crate::Error;
use crate::model::{Grants, Part};
use crate::plugin::Plugin;

/// The routes, APIs and grants of the current plugins, used to match and scan HTTP exchanges.
#[derive(Default)]
pub(crate) struct Routes {
    /// The setting `http.routes`, longest path first. A path whose API is `None` is not read.
    mapped: Vec<(Pattern, Option<Arc<Api>>)>,
    /// The routes that readers declare, in matching order.
    declared: Vec<DeclaredRoute>,
    /// The paths of the readers' WebSockets.
    sockets: Vec<(Pattern, Option<Arc<Api>>)>,
    /// The union of all plugins' grants. No other header or field is recorded.
    pub(crate) grants: Arc<Grants>,
    /// For the granted fields of the routes that no reader has.
    pub(crate) plain_request: Option<BodyPlan>,
    pub(crate) plain_response: Option<BodyPlan>,
}

/// The API that a request is for, and what else its path says.
#[derive(Clone)]
pub(crate) struct Endpoint {
    pub(crate) api: Arc<Api>,
    /// Its position in the API's routes. Absent for a path in `http.routes`, and for a WebSocket.
    pub(super) route: Option<u32>,
    /// The part of the path that matched `{model}` or `{id}`.
    pub(super) parameter: Option<String>,
    names_model: bool,
    pub(crate) claim: Claim,
    pub(crate) is_streamed: bool,
}

struct DeclaredRoute {
    method: String,
    pattern: Pattern,
    endpoint: Endpoint,
}

/// A path suffix to match. Its optional parameter matches one segment or the start of one.
struct Pattern {
    /// What comes before the parameter, if there is one.
    before: Option<String>,
    end: String,
    names_model: bool,
}

impl Routes {
    pub(in crate::plugin) fn new(
        plugins: &[Arc<Plugin>],
        mapped: &BTreeMap<String, String>,
    ) -> Result<Self, Error> {
        let mut grants = Grants::default();
        for plugin in plugins {
            grants.extend(plugin.context.grants.iter().cloned());
        }
        let apis = compile(plugins, &grants)?;
        let mut declared = Vec::from_iter(apis.iter().flat_map(declared_routes));
        declared.sort_by_key(|route| route.endpoint.claim == Claim::Fallback);
        let mut mapped = Vec::from_iter(mapped);
        mapped.sort_by_key(|(path, _)| std::cmp::Reverse(path.trim_end_matches('/').len()));
        let mapped = mapped
            .into_iter()
            .map(|(path, name)| Ok((Pattern::new(path), named(&apis, path, name)?)));
        Ok(Self {
            mapped: mapped.collect::<Result<_, Error>>()?,
            declared,
            sockets: apis.iter().flat_map(socket_paths).collect(),
            plain_request: BodyPlan::plain(&grants, Part::RequestField).map_err(Error::config)?,
            plain_response: BodyPlan::plain(&grants, Part::ResponseField).map_err(Error::config)?,
            grants: Arc::new(grants),
        })
    }

    /// Looks `path` up in `http.routes`. Returns `None` if it is not listed, and `Some(None)` if it is
    /// mapped to `none`.
    pub(crate) fn mapped(&self, path: &str) -> Option<Option<Endpoint>> {
        first_match(&self.mapped, path)
    }

    /// The API whose WebSocket has this path, or which `http.routes` names for it.
    #[cfg_attr(
        not(feature = "proxy"),
        expect(dead_code, reason = "only the proxy sees a WebSocket's bytes")
    )]
    pub(crate) fn socket(&self, path: &str) -> Option<Endpoint> {
        let endpoint = self
            .mapped(path)
            .or_else(|| first_match(&self.sockets, path))??;
        endpoint.api.socket()?;
        Some(Endpoint {
            is_streamed: true,
            ..endpoint
        })
    }

    pub(crate) fn declared(&self, method: &str, path: &str) -> Option<Endpoint> {
        self.declared.iter().find_map(|route| {
            let parameter = route
                .pattern
                .find(path)
                .filter(|_| route.method == method)?;
            Some(Endpoint {
                parameter,
                ..route.endpoint.clone()
            })
        })
    }
}

fn first_match(paths: &[(Pattern, Option<Arc<Api>>)], path: &str) -> Option<Option<Endpoint>> {
    paths.iter().find_map(|(pattern, api)| {
        let parameter = pattern.find(path)?;
        Some(api.as_ref().map(|api| Endpoint {
            api: api.clone(),
            route: None,
            parameter,
            names_model: pattern.names_model,
            claim: Claim::Exclusive,
            is_streamed: false,
        }))
    })
}

fn socket_paths(api: &Arc<Api>) -> impl Iterator<Item = (Pattern, Option<Arc<Api>>)> {
    let paths = api.socket().into_iter().flat_map(|socket| &socket.paths);
    paths.map(|path| (Pattern::new(path), Some(api.clone())))
}

/// Users' readers come before the built-in one.
fn compile(plugins: &[Arc<Plugin>], grants: &Grants) -> Result<Vec<Arc<Api>>, Error> {
    let mut apis = Vec::new();
    for plugin in plugins.iter().filter(|plugin| !plugin.apis.is_empty()) {
        let reader = Arc::new(Reader {
            plugin: plugin.clone(),
            idle: Default::default(),
        });
        for index in 0..plugin.apis.len() {
            let api = Api::new(&reader, index, grants).map_err(|problem| Error::Plugin {
                plugin: plugin.context.name.clone(),
                problem: format!("{problem}; declare fewer"),
            });
            apis.push(Arc::new(api?));
        }
    }
    apis.sort_by_key(|api| api.is_builtin());
    Ok(apis)
}

fn declared_routes(api: &Arc<Api>) -> impl Iterator<Item = DeclaredRoute> {
    api.declaration()
        .routes
        .iter()
        .zip(0..)
        .map(|(route, position)| {
            let pattern = Pattern::new(&route.path);
            DeclaredRoute {
                method: route.method.clone(),
                endpoint: Endpoint {
                    api: api.clone(),
                    route: Some(position),
                    parameter: None,
                    names_model: pattern.names_model,
                    claim: route.claim,
                    is_streamed: route.streamed,
                },
                pattern,
            }
        })
}

/// The API that `http.routes` names for `path`.
fn named(apis: &[Arc<Api>], path: &str, name: &str) -> Result<Option<Arc<Api>>, Error> {
    let api = apis.iter().find(|api| api.name() == name);
    if api.is_none() && name != "none" {
        let names = Vec::from_iter(apis.iter().map(|api| api.name())).join(", ");
        return Err(Error::config(format!(
            "http.routes.{path:?}: there is no API {name:?}; use one of {names} or none"
        )));
    }
    Ok(api.cloned())
}

impl Endpoint {
    /// The model that its path names.
    pub(crate) fn model(&self) -> Option<&str> {
        self.parameter.as_deref().filter(|_| self.names_model)
    }

    /// For a WebSocket, whose server names the model once for all exchanges.
    #[cfg(feature = "proxy")]
    pub(crate) fn set_model(&mut self, model: String) {
        self.parameter = Some(model);
        self.names_model = true;
    }
}

impl Pattern {
    fn new(pattern: &str) -> Self {
        let pattern = pattern.trim_end_matches('/');
        let around_model = pattern.split_once("{model}");
        let around = around_model.or(pattern.split_once("{id}"));
        Self {
            before: around.map(|(before, _)| before.into()),
            end: around.map_or(pattern, |(_, after)| after).into(),
            names_model: around_model.is_some(),
        }
    }

    /// Matches the end of `path`. Returns `None` on a mismatch, and otherwise the decoded parameter, if the
    /// pattern has one.
    fn find(&self, path: &str) -> Option<Option<String>> {
        let start = path.strip_suffix(&self.end)?;
        let Some(before) = &self.before else {
            return Some(None);
        };
        let (_, parameter) = start.rsplit_once(before)?;
        let decoded = || percent_encoding::percent_decode_str(parameter).decode_utf8_lossy();
        (!parameter.is_empty() && !parameter.contains('/')).then(|| Some(decoded().into()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_parameter_comes_out_of_its_path_under_any_prefix(
            prefix in "(/[a-z0-9]{3}|/models){0,3}",
            pattern in r"/models/\{(model|id)\}(|:count|/invoke)",
            value in r"\PC{1,9}",
        ) {
            let encoded = percent_encoding::utf8_percent_encode(&value, percent_encoding::NON_ALPHANUMERIC).to_string();
            let path = prefix + &pattern.replace("{model}", &encoded).replace("{id}", &encoded);
            prop_assert_eq!(Pattern::new(&pattern).find(&path), Some(Some(value)));
            prop_assert_eq!(Pattern::new(&pattern).find(&(path + "/more")), None);
        }
    }
}
