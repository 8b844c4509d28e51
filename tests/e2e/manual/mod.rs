//! The manual's Rust is code that compiles, and its links lead somewhere.

#[rustfmt::skip]
#[allow(dead_code, unused_variables, reason = "it is only compiled")]
mod snippets;

use std::path::PathBuf;

use crate::support::{files_under, repository};

fn pages() -> impl Iterator<Item = (PathBuf, String)> {
    let files = files_under("docs")
        .into_iter()
        .filter(|file| file.extension().is_some_and(|end| end == "md"))
        .chain([repository("README.md")]);
    files.map(|file| (file.clone(), std::fs::read_to_string(file).unwrap()))
}

#[test]
fn every_rust_snippet_is_among_those_that_are_compiled() {
    let squeezed = |code: &str| code.split_whitespace().collect::<String>();
    let compiled = squeezed(concat!(
        include_str!("snippets.rs"),
        include_str!("../../../host/scaffold/api.rs"),
        include_str!("../../../plugins/sdk/tests/manual.rs")
    ));
    // The real-server suite follows the tutorial.
    for (file, text) in pages().filter(|(file, _)| !file.ends_with("plugin-tutorial.md")) {
        for rest in text.split("```rust\n").skip(1) {
            let snippet = rest.split_once("```").unwrap().0;
            assert!(
                compiled.contains(&squeezed(snippet)),
                "{file:?}:\n{snippet}"
            );
        }
    }
}

#[test]
fn every_link_has_its_file_and_its_heading() {
    let anchor = |heading: &str| {
        let words = heading
            .trim_start_matches('#')
            .trim()
            .to_lowercase()
            .replace(' ', "-");
        words.replace(
            |letter: char| !letter.is_alphanumeric() && !"-_".contains(letter),
            "",
        )
    };
    for (file, text) in pages() {
        let links = text
            .split("](")
            .skip(1)
            .map(|rest| rest.split_once(')').unwrap().0);
        for link in links.filter(|link| !link.contains("://")) {
            let (path, wanted) = link.split_once('#').unwrap_or((link, ""));
            let target = match path {
                "" => file.clone(),
                path => file.with_file_name(path),
            };
            let has_heading = || {
                let page = std::fs::read_to_string(&target).unwrap();
                page.lines()
                    .any(|line| line.starts_with('#') && anchor(line) == wanted)
            };
            assert!(
                target.exists() && (wanted.is_empty() || has_heading()),
                "{file:?}: {link}"
            );
        }
    }
}

#[test]
fn the_kubernetes_example_has_memory_for_the_buffers_that_the_manual_lists() {
    let read = |path| std::fs::read_to_string(repository(path)).unwrap();
    let number_after = |text: &str, lead: &str| -> u64 {
        let rest = text.split_once(lead).unwrap().1;
        rest[..rest.find(|c: char| !c.is_ascii_digit()).unwrap()]
            .parse()
            .unwrap()
    };
    let (manual, settings) = (
        read("docs/deploying.md"),
        read("deploy/kubernetes/spanloom.toml"),
    );
    let buffers = [
        ("max_queue_size", 1),
        ("queue.max_size", 2),
        ("http.max_buffered_size", 2),
        ("proxy.max_replay_size", 1),
        ("record.max_open_size", 2),
    ];
    assert!(!settings.contains("_size"), "this counts on the defaults");
    let mebibytes =
        buffers.map(|(key, times)| times * number_after(&manual, &format!("`{key}`, ")));
    let limit = number_after(&read("deploy/kubernetes/model.yaml"), "limits: {memory: ") << 10;
    // The rest is for the process, its plugins, its connections and a scrape.
    assert!(mebibytes.iter().sum::<u64>() + 512 <= limit);
}
