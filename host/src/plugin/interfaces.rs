//! What a component imports and exports, read from its bytes before it is compiled.

use std::fmt::Display;

use wasmparser::{Parser, Payload};

use super::wasi;
use crate::support::text;

pub(super) const PACKAGE: &str = "spanloom:plugin/";
pub(super) const VERSION: &str = "1.2.0";

pub(super) fn damaged(cause: impl Display) -> String {
    let cause = text::printable(&cause.to_string());
    format!("it is damaged or only partly written ({cause}); build or copy it again")
}

/// Returns the version of our package that it uses, and its imports.
pub(super) fn check(wasm: &[u8]) -> Result<(String, Vec<String>), String> {
    let (imports, exports) = names(wasm).map_err(damaged)?;
    let mut interface = VERSION;
    for name in imports
        .iter()
        .map(String::as_str)
        .chain(exports)
        .filter(|name| name.starts_with(PACKAGE))
    {
        interface = name
            .split_once('@')
            .map_or("no version", |(_, version)| version);
        if !interface.starts_with("1.") {
            return Err(format!(
                "it was built for spanloom:plugin at {}, and this host has {VERSION}; build it \
                 against {VERSION}, or use a host that has its version",
                text::printable(interface)
            ));
        }
    }
    if let Some(name) = imports
        .iter()
        .find(|name| !name.starts_with(PACKAGE) && !wasi::provides(name))
    {
        return Err(format!(
            "it imports `{}`, which the sandbox does not have; a plugin can import \
             spanloom:plugin and WASI 0.2 without HTTP, so remove what needs the rest",
            text::printable(name)
        ));
    }
    Ok((interface.into(), imports))
}

/// The imports and the exports of the outermost component.
fn names(wasm: &[u8]) -> wasmparser::Result<(Vec<String>, Vec<&str>)> {
    let (mut imports, mut exports, mut depth) = (Vec::new(), Vec::new(), 0);
    for payload in Parser::new(0).parse_all(wasm) {
        match payload? {
            Payload::Version { .. } => depth += 1,
            Payload::End(_) => depth -= 1,
            Payload::ComponentImportSection(section) if depth == 1 => {
                for import in section {
                    imports.push(import?.name.name.to_owned());
                }
            }
            Payload::ComponentExportSection(section) if depth == 1 => {
                for export in section {
                    exports.push(export?.name.name);
                }
            }
            _ => {}
        }
    }
    Ok((imports, exports))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_import_is_refused_even_if_the_code_would_not_compile() {
        let invalid_code = "(core module (func (result i32)))";
        let component =
            |text: &str| wat::parse_str(format!("(component {text} {invalid_code})")).unwrap();
        let import = r#"(import "wasi:http/types@0.2.0" (instance))"#;
        assert!(
            check(&component(import))
                .unwrap_err()
                .contains("it imports `wasi:http/types@0.2.0`")
        );
        assert!(check(&component(&format!("(component {import})"))).is_ok());
    }
}
