//! Imports go only downward in the table of `src/lib.rs`, no two files import each other, and only
//! `cloudflare` names JavaScript.

use std::collections::BTreeSet;

use super::imports::ImportGraph;

const JAVASCRIPT_CRATES: [&str; 4] = ["js_sys", "web_sys", "worker_sys", "wasm_bindgen"];

/// The modules of the table, from the top.
fn read_layers() -> Vec<&'static str> {
    let rows = include_str!("../../src/lib.rs").lines().filter(|line| line.starts_with("//! |"));
    rows.filter_map(|row| row.split('`').nth(1)).collect()
}

fn find_cyclic_modules(graph: &ImportGraph) -> Vec<String> {
    let cyclic = graph.modules().filter(|module| graph.is_in_cycle(module));
    cyclic.map(|module| module.join("/")).collect()
}

#[test]
fn a_cycle_is_found_through_groups_reexports_and_inline_paths() {
    let graph = ImportGraph::parse(|module| {
        String::from(match module {
            "" => "mod a; mod b; mod c;",
            "a" => "mod inner; pub use inner::X;",
            "a/inner" => "pub struct X; fn f() { super::super::b::g() }",
            "b" => "use crate::{a::{self, X as Y}}; pub fn g() {}",
            _ => "use crate::b; // crate::c",
        })
    });
    assert_eq!(find_cyclic_modules(&graph), ["a/inner", "b"]);
}

#[test]
fn no_file_is_in_an_import_cycle() {
    assert_eq!(find_cyclic_modules(&ImportGraph::read_crate()), [""; 0]);
}

#[test]
fn the_table_lists_each_module_once() {
    let (graph, mut layers) = (ImportGraph::read_crate(), read_layers());
    layers.sort_unstable();
    let modules = graph.modules().filter(|module| module.len() == 1).flatten();
    assert_eq!(layers, Vec::from_iter(modules));
}

#[test]
fn imports_go_only_downward() {
    let (graph, layers) = (ImportGraph::read_crate(), read_layers());
    let get_depth = |module: &[String]| {
        layers.iter().position(|layer| module.first().is_some_and(|name| name == layer))
    };
    for module in graph.modules() {
        for import in graph.get_imports(module) {
            assert!(get_depth(module) <= get_depth(&import), "{module:?} imports {import:?}");
        }
    }
}

#[test]
fn only_cloudflare_names_a_javascript_crate() {
    let graph = ImportGraph::read_crate();
    let names_javascript = |module: &&_| {
        graph.get_path_roots(module).any(|root| JAVASCRIPT_CRATES.contains(&root.as_str()))
    };
    let layers: BTreeSet<_> =
        graph.modules().filter(names_javascript).map(|module| module[0].as_str()).collect();
    assert_eq!(layers, ["cloudflare"].into());
}
