//! The library's modules keep to the floors of docs/architecture.md, and form no circles.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use syn::visit::{self, Visit};
use syn::{Attribute, Item, UseTree};

type Names = Vec<String>;
/// For each module in a folder, those beside it that it uses.
type Graph = BTreeMap<String, BTreeSet<String>>;

fn source() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("flodl/src")
}

fn items(module: &[String]) -> Vec<Item> {
    let place = source().join(module.join("/"));
    let files = [place.with_extension("rs"), place.join("mod.rs"), place.join("lib.rs")];
    let text = files.iter().find_map(|file| fs::read_to_string(file).ok());
    syn::parse_file(&text.expect("a module has a file")).unwrap().items
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    let lists = attributes.iter().filter_map(|attribute| attribute.meta.require_list().ok());
    lists.filter(|list| list.path.is_ident("cfg")).any(|list| list.tokens.to_string() == "test")
}

fn children(module: &[String]) -> Names {
    let declared = items(module).into_iter().filter_map(|item| match item {
        Item::Mod(own) if own.content.is_none() && !is_for_tests(&own.attrs) => Some(own.ident),
        _ => None,
    });
    declared.map(|name| name.to_string()).collect()
}

/// The paths that some code names, in `use` or elsewhere.
#[derive(Default)]
struct Paths(Vec<Names>);

impl Paths {
    fn add(&mut self, start: &[String], tree: &UseTree) {
        let with = |name: &syn::Ident| [start, &[name.to_string()]].concat();
        match tree {
            UseTree::Path(path) => self.add(&with(&path.ident), &path.tree),
            UseTree::Group(group) => group.items.iter().for_each(|tree| self.add(start, tree)),
            UseTree::Name(last) => self.0.push(with(&last.ident)),
            UseTree::Rename(last) => self.0.push(with(&last.ident)),
            UseTree::Glob(_) => self.0.push(start.to_vec()),
        }
    }

    fn of(module: &[String]) -> Vec<Names> {
        let mut paths = Self::default();
        items(module).iter().for_each(|item| paths.visit_item(item));
        paths.0
    }
}

impl Visit<'_> for Paths {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Mod(_) => {}
            Item::Use(own) if is_for_tests(&own.attrs) => {}
            Item::Use(own) => self.add(&[], &own.tree),
            _ => visit::visit_item(self, item),
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.0.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }
}

/// What `module` and all modules within it name, as paths from the crate's root.
fn absolute_paths(module: &[String]) -> Vec<Names> {
    let own = Paths::of(module).into_iter().filter_map(|path| {
        let ups = path.iter().take_while(|name| *name == "super").count();
        match &*path[0] {
            "crate" => Some(path[1..].to_vec()),
            "super" => Some([&module[..module.len() - ups], &path[ups..]].concat()),
            _ => None,
        }
    });
    let inner = children(module).into_iter().map(|child| [module, &[child]].concat());
    own.chain(inner.flat_map(|child| absolute_paths(&child))).collect()
}

fn graph(folder: &[String]) -> Graph {
    let (children, exports) = (children(folder), Paths::of(folder));
    let home = |name: &String| {
        let exporters =
            exports.iter().filter(|path| path.last() == Some(name)).map(|path| &path[0]);
        std::iter::once(name).chain(exporters).find(|own| children.contains(own)).cloned()
    };
    let used_by = |child: &String| {
        let paths = absolute_paths(&[folder, std::slice::from_ref(child)].concat());
        let used = paths.iter().filter_map(|path| home(path.strip_prefix(folder)?.first()?));
        used.filter(|own| own != child).collect()
    };
    children.iter().map(|child| (child.clone(), used_by(child))).collect()
}

#[test]
fn each_module_uses_only_lower_floors() {
    let rows = include_str!("../docs/architecture.md").lines().filter_map(|line| {
        let (floor, modules) = line.strip_prefix("| ")?.split_once(" | ")?;
        let (floor, modules) = (floor.parse::<usize>().ok()?, modules.split(" | ").next()?);
        Some(modules.split('`').skip(1).step_by(2).map(move |module| (module, floor)))
    });
    let (floors, graph) = (BTreeMap::from_iter(rows.flatten()), graph(&[]));
    assert_eq!(Vec::from_iter(floors.keys().copied()), Vec::from_iter(graph.keys()));
    assert!(graph["nn"].contains("tensor"), "{graph:?}");
    let mut upwards = graph.clone();
    for (module, used) in &mut upwards {
        used.retain(|own| floors[&**own] >= floors[&**module]);
    }
    upwards.retain(|_, used| !used.is_empty());
    assert_eq!(upwards, Graph::new());
}

#[test]
fn the_compiler_and_the_raw_floor_have_no_circles() {
    for folder in ["fusion", "raw", "raw/cuda", "raw/gpu"] {
        let mut left = graph(&Vec::from_iter(folder.split('/').map(String::from)));
        assert!(left.values().any(|used| !used.is_empty()));
        while let Some(free) =
            left.iter().find(|(_, used)| used.is_empty()).map(|own| own.0.clone())
        {
            left.remove(&free);
            left.values_mut().for_each(|used| _ = used.remove(&free));
        }
        assert_eq!(left, Graph::new(), "these of {folder} are in a circle, or use one");
    }
}
