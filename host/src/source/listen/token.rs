//! A bearer token that a listener requires.

use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::HeaderMap;
use http::header::AUTHORIZATION;
use sha2::{Digest, Sha256};

use crate::Error;
use crate::config::env;
use crate::support::text;

/// The token's SHA-256 hash. Comparing hashes keeps timing from leaking the token.
pub(crate) struct Token([u8; 32]);

impl Token {
    /// Reads the token from the `token_env` or `token_file` setting of `table`. Returns `None` if neither is
    /// set.
    pub(crate) fn read(
        variable: Option<&str>,
        file: Option<&Path>,
        table: &str,
    ) -> Result<Option<Self>, Error> {
        let token = match (variable, file) {
            (None, None) => return Ok(None),
            (Some(variable), None) => {
                env::var(variable).ok_or(format!("{variable} is not set; set it"))
            }
            (None, Some(path)) => match text::read_file(path).as_deref().map(str::trim) {
                Ok("") => Err(format!(
                    "{} is empty; write the token in it",
                    path.display()
                )),
                Ok(token) => Ok(token.to_owned()),
                Err(error) => Err(format!("cannot read {}: {error}", path.display())),
            },
            (Some(_), Some(_)) => Err(format!(
                "set `{table}.token_env` or `{table}.token_file`, not both"
            )),
        };
        let token =
            token.map_err(|problem| Error::config(format!("the {table} token: {problem}")))?;
        Ok(Some(Self(Sha256::digest(token).into())))
    }

    pub(crate) fn is_in(&self, headers: &HeaderMap) -> bool {
        credentials(headers, "bearer").is_some_and(|token| self.matches(token))
    }

    /// Whether the token is the password in basic authentication, as a browser sends it. The user name is
    /// ignored.
    pub(crate) fn is_password_in(&self, headers: &HeaderMap) -> bool {
        let decoded = credentials(headers, "basic").and_then(|pair| STANDARD.decode(pair).ok());
        let pair = decoded.and_then(|pair| String::from_utf8(pair).ok());
        pair.is_some_and(|pair| {
            (pair.split_once(':')).is_some_and(|(_, password)| self.matches(password))
        })
    }

    fn matches(&self, token: &str) -> bool {
        *Sha256::digest(token) == self.0
    }
}

fn credentials<'a>(headers: &'a HeaderMap, scheme: &str) -> Option<&'a str> {
    let (given, credentials) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    given
        .eq_ignore_ascii_case(scheme)
        .then(|| credentials.trim())
}
