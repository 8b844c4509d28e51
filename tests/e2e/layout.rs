//! The library's modules import one another in one direction: that of their list in `lib.rs`.

use crate::support::{files_under, repository};

#[test]
fn a_module_imports_only_those_before_it_in_the_pipeline() {
    let root = std::fs::read_to_string(repository("host/src/lib.rs")).unwrap();
    let declared = |line: &'_ str| {
        let name = line.trim_start_matches("pub ").strip_prefix("mod ")?;
        Some(name.trim_end_matches(';').to_owned())
    };
    let modules: Vec<_> = root.lines().filter_map(declared).collect();
    let position = |name: &str| modules.iter().position(|module| module == name);
    // `crate::Host` stands for the module that `lib.rs` takes it from.
    let source_of = |name: &str| {
        let mut exports = root.split("\npub use ").skip(1).map(words_of_statement);
        position(name).or_else(|| position(exports.find(|words| words.contains(&name))?[0]))
    };

    let mut checked = 0;
    for file in files_under("host/src") {
        let path = file.strip_prefix(repository("host/src")).unwrap();
        let folder = path.iter().next().unwrap().to_str().unwrap();
        let Some(own) = position(folder.trim_end_matches(".rs")) else {
            continue;
        };
        let text = std::fs::read_to_string(&file).unwrap();
        let is_code = |line: &&str| !line.trim_start().starts_with("//");
        let before_tests = text.lines().take_while(|line| *line != "mod tests {");
        let code: String = before_tests.filter(is_code).collect();
        for rest in code.split("crate::").skip(1) {
            let mut names = words_of_statement(rest);
            if !rest.starts_with('{') {
                names.truncate(1);
            }
            for used in names.into_iter().filter_map(source_of) {
                assert!(
                    used <= own,
                    "{} imports `{}`",
                    path.display(),
                    modules[used]
                );
                checked += 1;
            }
        }
    }
    assert!(checked > 300, "only {checked} imports were found");
}

/// The identifiers before the first semicolon.
fn words_of_statement(text: &str) -> Vec<&str> {
    let statement = text.split(';').next().unwrap();
    let words = statement.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    words.filter(|word| !word.is_empty()).collect()
}
