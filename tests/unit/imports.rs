//! The graph of which source file names an item of which other.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use syn::{
    Item, ItemMod, ItemUse, UseTree, Visibility,
    visit::{self, Visit},
};

/// A module's path from the crate's root, or a path as it is written.
pub type Segments = Vec<String>;

#[derive(Default)]
struct Module {
    /// Each name that a `use` binds, with its path.
    bindings: BTreeMap<String, Segments>,
    /// Every path except those of re-exports, which make nothing depend on anything.
    paths: Vec<Segments>,
}

impl Module {
    fn add_use(&mut self, tree: &UseTree, mut path: Segments, is_reexport: bool) {
        let (item, name) = match tree {
            UseTree::Path(parent) => {
                path.push(parent.ident.to_string());
                return self.add_use(&parent.tree, path, is_reexport);
            }
            UseTree::Group(group) => {
                return group
                    .items
                    .iter()
                    .for_each(|item| self.add_use(item, path.clone(), is_reexport));
            }
            UseTree::Glob(_) => return self.paths.push(path),
            UseTree::Name(item) => (&item.ident, &item.ident),
            UseTree::Rename(item) => (&item.ident, &item.rename),
        };
        path.extend((item != "self").then(|| item.to_string()));
        let name = if name == "self" { path.last().unwrap().clone() } else { name.to_string() };
        self.paths.extend((!is_reexport).then(|| path.clone()));
        self.bindings.insert(name, path);
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add_use(&item.tree, Vec::new(), !matches!(item.vis, Visibility::Inherited));
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.paths
                .push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }

    /// Inline modules hold only tests.
    fn visit_item_mod(&mut self, _: &ItemMod) {}

    fn visit_visibility(&mut self, _: &Visibility) {}
}

#[derive(Default)]
pub struct ImportGraph(BTreeMap<Segments, Module>);

impl ImportGraph {
    pub fn read_crate() -> Self {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
        Self::parse(|module| {
            let name = if module.is_empty() { "lib" } else { module };
            fs::read_to_string(root.join(name).with_extension("rs")).unwrap()
        })
    }

    /// `read_source` takes a module's path, joined by slashes.
    pub fn parse(read_source: impl Fn(&str) -> String) -> Self {
        let (mut graph, mut pending) = (Self::default(), vec![Segments::new()]);
        while let Some(path) = pending.pop() {
            let file = syn::parse_file(&read_source(&path.join("/"))).unwrap();
            for item in &file.items {
                if let Item::Mod(ItemMod { ident, content: None, .. }) = item {
                    pending.push([path.clone(), vec![ident.to_string()]].concat());
                }
            }
            graph.0.entry(path).or_default().visit_file(&file);
        }
        graph
    }

    pub fn modules(&self) -> impl Iterator<Item = &Segments> {
        self.0.keys()
    }

    /// The first segment of each path in `module`, which includes the crates that it names.
    pub fn get_path_roots(&self, module: &Segments) -> impl Iterator<Item = &String> {
        self.0[module].paths.iter().flat_map(|path| path.first())
    }

    /// The other modules that define what `module` names.
    pub fn get_imports(&self, module: &Segments) -> BTreeSet<Segments> {
        let definers = self.0[module].paths.iter().map(|path| self.resolve(module.clone(), path));
        definers.filter(|definer| definer != module).collect()
    }

    /// Whether `module` imports itself through other modules.
    pub fn is_in_cycle(&self, module: &Segments) -> bool {
        let (mut reached, mut pending) = (BTreeSet::new(), vec![module.clone()]);
        while let Some(next) = pending.pop() {
            pending.extend(
                self.get_imports(&next).into_iter().filter(|import| reached.insert(import.clone())),
            );
        }
        reached.contains(module)
    }

    /// An item of another crate resolves to the module that imports it.
    fn resolve(&self, mut module: Segments, path: &[String]) -> Segments {
        for (index, segment) in path.iter().enumerate() {
            let child = [module.clone(), vec![segment.clone()]].concat();
            match segment.as_str() {
                "crate" => module.clear(),
                "super" => drop(module.pop()),
                "self" => {}
                _ if self.0.contains_key(&child) => module = child,
                name => match self.0[&module].bindings.get(name).filter(|target| target[0] != name)
                {
                    Some(target) => {
                        return self.resolve(module, &[target, &path[index + 1..]].concat());
                    }
                    None => break,
                },
            }
        }
        module
    }
}
