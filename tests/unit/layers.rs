//! Imports go only downward in the table of `src/lib.rs`, and only `cloudflare` names JavaScript.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

const JAVASCRIPT_CRATES: [&str; 4] = ["js_sys", "web_sys", "worker_sys", "wasm_bindgen"];

struct SourceFile {
    /// Relative to `src/`.
    path: PathBuf,
    /// The top-level module that contains it.
    layer: String,
    tokens: Vec<String>,
}

/// The modules of the table, from the top.
fn read_layers() -> Vec<&'static str> {
    let rows = include_str!("../../src/lib.rs").lines().filter(|line| line.starts_with("//! |"));
    rows.filter_map(|row| row.split('`').nth(1)).collect()
}

fn read_source_files() -> Vec<SourceFile> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (mut pending, mut files) = (vec![root.clone()], Vec::new());
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            pending.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension() == Some("rs".as_ref()) && path != root.join("lib.rs") {
            let tokens = split_tokens(&fs::read_to_string(&path).unwrap());
            let path = path.strip_prefix(&root).unwrap().to_owned();
            let layer = path.with_extension("").iter().next().unwrap().to_str().unwrap().to_owned();
            files.push(SourceFile { path, layer, tokens });
        }
    }
    files
}

/// Identifiers and single punctuation characters, without the comment lines.
fn split_tokens(source: &str) -> Vec<String> {
    let mut spaced = String::new();
    for line in source.lines().filter(|line| !line.trim_start().starts_with("//")) {
        for character in line.chars().chain([' ']) {
            if character.is_alphanumeric() || character == '_' {
                spaced.push(character);
            } else {
                spaced.extend([' ', character, ' ']);
            }
        }
    }
    spaced.split_whitespace().map(str::to_owned).collect()
}

/// The first segment of each path that starts at the crate's root: after `crate::`, or after
/// `super::` repeated `module_depth` times.
fn find_root_imports(tokens: &[String], module_depth: usize) -> BTreeSet<&str> {
    let tokens: Vec<_> = tokens.iter().map(String::as_str).collect();
    let prefixes = [vec!["crate", ":", ":"], ["super", ":", ":"].repeat(module_depth)];
    let paths = (0..tokens.len()).flat_map(|index| {
        let rest = &tokens[index..];
        prefixes.iter().filter_map(move |prefix| rest.strip_prefix(prefix.as_slice()))
    });
    let mut imports = BTreeSet::new();
    for path in paths {
        let (mut brace_depth, mut previous) = (0, "");
        for &token in path {
            match token {
                "{" => brace_depth += 1,
                "}" => brace_depth -= 1,
                _ if brace_depth == 0 || (brace_depth == 1 && matches!(previous, "{" | ",")) => {
                    imports.insert(token);
                }
                _ => {}
            }
            if brace_depth == 0 {
                break;
            }
            previous = token;
        }
    }
    imports
}

#[test]
fn the_import_scanner_reads_groups_inline_paths_and_super() {
    let tokens = split_tokens(
        "use crate::{a::{x, y}, b,\n c::z,};\n// crate::comment\n\
         pub(crate) fn f() { crate::d::g(super::sibling, super::super::e::H) }",
    );
    assert_eq!(find_root_imports(&tokens, 2), ["a", "b", "c", "d", "e"].into());
}

#[test]
fn the_table_lists_each_module_once() {
    let modules: BTreeSet<_> = read_source_files().into_iter().map(|file| file.layer).collect();
    let mut layers = read_layers();
    layers.sort_unstable();
    assert_eq!(layers, Vec::from_iter(modules));
}

#[test]
fn imports_go_only_downward() {
    let (layers, mut violations) = (read_layers(), Vec::new());
    for SourceFile { path, layer, tokens } in read_source_files() {
        let imports = find_root_imports(&tokens, path.iter().count());
        let higher_layers = layers.iter().take_while(|name| **name != layer);
        for name in higher_layers.filter(|name| imports.contains(**name)) {
            violations.push(format!("{} imports {name}", path.display()));
        }
    }
    assert!(violations.is_empty(), "{violations:#?}");
}

#[test]
fn only_cloudflare_names_a_javascript_crate() {
    let is_javascript =
        |token: &String| JAVASCRIPT_CRATES.iter().any(|name| token.starts_with(name));
    let mut files = read_source_files();
    files.retain(|file| file.tokens.iter().any(is_javascript));
    let layers: BTreeSet<_> = files.iter().map(|file| file.layer.as_str()).collect();
    assert_eq!(layers, ["cloudflare"].into());
}
