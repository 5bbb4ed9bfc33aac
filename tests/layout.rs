//! Holds the source to the layout in `docs/architecture.md`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use syn::buffer::{Cursor, TokenBuffer};
use syn::visit::{self, Visit};

/// Each imports only those of earlier rows.
const ORDER: [&[&str]; 13] = [
    &["device"],
    &["config"],
    &["protocol"],
    &["health"],
    &["schedule"],
    &["lifecycle"],
    &["host"],
    &["telemetry"],
    &["net"],
    &["fleet"],
    &["proxy", "supervisor", "admin"],
    &["cli"],
    &["simulation"],
];
const PURE: [&str; 6] = ["device", "config", "protocol", "health", "schedule", "lifecycle"];
/// Parts of paths, and methods, that do I/O, read a clock, start a task, or draw from an unseeded generator.
const IMPURE: &str = "tokio tokio_util hyper h2 rustix socket2 tracing::trace tracing::debug tracing::info tracing::warn tracing::error tempfile which std::fs std::env std::process \
    std::thread std::os stdin stdout stderr println eprintln TcpStream TcpListener UdpSocket ToSocketAddrs SystemTime \
    Instant::now Rng::new .elapsed .exists .is_dir .is_file .metadata .canonicalize .try_exists .read_dir .read_link";

type Name = Vec<String>;

/// What one file names, apart from its tests.
#[derive(Default)]
struct File {
    /// Its `use` lines, by the name that each brings in.
    imports: BTreeMap<String, Name>,
    paths: Vec<Name>,
}

impl File {
    fn import(&mut self, mut path: Name, tree: &syn::UseTree) {
        let (name, alias) = match tree {
            syn::UseTree::Path(step) => return self.import([path, vec![step.ident.to_string()]].concat(), &step.tree),
            syn::UseTree::Group(group) => return group.items.iter().for_each(|item| self.import(path.clone(), item)),
            syn::UseTree::Glob(_) => return self.paths.push(path),
            syn::UseTree::Name(name) => (&name.ident, None),
            syn::UseTree::Rename(rename) => (&rename.ident, Some(rename.rename.to_string())),
        };
        path.extend((name != "self").then(|| name.to_string()));
        self.imports.insert(alias.unwrap_or_else(|| path.last().unwrap().clone()), path.clone());
        self.paths.push(path);
    }

    fn scan(&mut self, mut cursor: Cursor) {
        let mut before = String::new();
        while let Some((token, next)) = cursor.token_tree() {
            match (cursor.ident(), cursor.any_group()) {
                (Some((name, _)), _) => match self.paths.last_mut() {
                    Some(path) if before.ends_with("::") => path.push(name.to_string()),
                    _ if before.ends_with('.') => self.paths.push(vec![format!(".{name}")]),
                    _ => self.paths.push(vec![name.to_string()]),
                },
                (_, Some((inside, ..))) => self.scan(inside),
                _ => {}
            }
            before = if cursor.punct().is_some() { before + &token.to_string() } else { String::new() };
            cursor = next;
        }
    }
}

impl Visit<'_> for File {
    fn visit_item_mod(&mut self, module: &syn::ItemMod) {
        if module.ident != "tests" {
            visit::visit_item_mod(self, module);
        }
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.import(Name::new(), &item.tree);
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        self.paths.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    /// `syn` does not parse a macro's body, so this looks for paths and methods among its tokens.
    fn visit_macro(&mut self, call: &syn::Macro) {
        self.scan(TokenBuffer::new2(call.tokens.clone()).begin());
        visit::visit_macro(self, call);
    }

    fn visit_expr_method_call(&mut self, call: &syn::ExprMethodCall) {
        self.paths.push(vec![format!(".{}", call.method)]);
        visit::visit_expr_method_call(self, call);
    }
}

/// The files by their module's path.
struct Source(BTreeMap<Name, File>);

impl Source {
    fn read() -> Self {
        let mut source = Self(BTreeMap::new());
        source.add_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[]);
        source
    }

    fn add_folder(&mut self, folder: &Path, parent: &[String]) {
        for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            let stem = path.file_stem().unwrap().to_str().unwrap();
            let module = [parent, &[stem.to_owned()]].concat();
            match path.extension() {
                _ if ["lib", "main", "tests"].contains(&stem) => {}
                None => self.add_folder(&path, &module),
                Some(extension) if extension == "rs" => self.add(module, &std::fs::read_to_string(&path).unwrap()),
                Some(_) => {}
            }
        }
    }

    fn add(&mut self, module: Name, text: &str) {
        self.0.entry(module).or_default().visit_file(&syn::parse_file(text).unwrap());
    }

    /// The file that defines what `path` names in the file `from`. It follows `pub use`. `None` outside this crate.
    fn resolve(&self, from: &Name, path: &[String]) -> Option<Name> {
        let (first, rest) = path.split_first().filter(|(first, rest)| !rest.is_empty() || *first == "super")?;
        let child = |parent: &Name, name: &String| Some([parent.as_slice(), std::slice::from_ref(name)].concat());
        let mut module = match first.as_str() {
            "crate" => Name::new(),
            "super" => from[..from.len() - 1].to_vec(),
            "self" => from.clone(),
            _ => child(from, first).filter(|child| self.0.contains_key(child))?,
        };
        for (position, name) in rest.iter().enumerate() {
            if name == "super" {
                module.pop();
            } else if let Some(child) = child(&module, name).filter(|child| self.0.contains_key(child)) {
                module = child;
            } else if let Some(import) = self.0.get(&module)?.imports.get(name) {
                return self.resolve(&module, &[import, &rest[position + 1..]].concat());
            } else {
                break;
            }
        }
        Some(module)
    }

    /// Each file, with a file that it imports.
    fn edges(&self) -> BTreeSet<(Name, Name)> {
        let paths = self.0.iter().flat_map(|(from, file)| file.paths.iter().map(move |path| (from, path)));
        paths.filter_map(|(from, path)| Some((from.clone(), self.resolve(from, path)?))).collect()
    }

    fn imports_against_the_order(&self) -> Vec<String> {
        let row = |module: &Name| ORDER.iter().position(|row| row.contains(&module[0].as_str()));
        let is_wrong =
            |(from, to): &(Name, Name)| from[0] != to[0] && row(to).zip(row(from)).is_none_or(|(a, b)| a >= b);
        self.edges().into_iter().filter(is_wrong).map(describe).collect()
    }

    /// A file counts together with its folder, and may share its own items with the files in that folder.
    fn imports_in_a_cycle(&self) -> Vec<String> {
        let as_siblings = |(from, to): (Name, Name)| {
            let fork = from.iter().zip(&to).position(|(a, b)| a != b)?;
            Some((from[..=fork].to_vec(), to[..=fork].to_vec()))
        };
        let mut edges: BTreeSet<_> = self.edges().into_iter().filter_map(as_siblings).collect();
        loop {
            let before = edges.clone();
            edges.retain(|(from, to)| before.iter().any(|it| it.0 == *to) && before.iter().any(|it| it.1 == *from));
            if edges == before {
                return edges.into_iter().map(describe).collect();
            }
        }
    }

    fn impurities(&self) -> Vec<String> {
        let is_impure = |path: &Name| {
            let text = format!("::{}::", path.join("::"));
            IMPURE.split_whitespace().any(|part| text.contains(&format!("::{part}::")))
                || (path.len() == 2 && path[0] == "fastrand" && path[1] != "Rng")
        };
        let pure = self.0.iter().filter(|(module, _)| PURE.contains(&module[0].as_str()));
        let paths = pure.flat_map(|(module, file)| file.paths.iter().map(|path| (module.clone(), path.clone())));
        paths.filter(|(_, path)| is_impure(path)).map(describe).collect()
    }
}

fn describe((from, to): (Name, Name)) -> String {
    format!("{} uses {}", from.join("::"), to.join("::"))
}

const NONE: [&str; 0] = [];

#[test]
fn modules_import_in_one_direction() {
    let source = Source::read();
    let modules: BTreeSet<_> = source.0.keys().map(|module| module[0].as_str()).collect();
    assert_eq!(modules, ORDER.concat().into_iter().collect());
    assert_eq!(source.imports_against_the_order(), NONE);
}

#[test]
fn no_files_import_each_other() {
    assert_eq!(Source::read().imports_in_a_cycle(), NONE);
}

#[test]
fn pure_modules_use_no_io_and_no_clock() {
    assert_eq!(Source::read().impurities(), NONE);
}

#[test]
fn these_checks_find_what_they_are_for() {
    let mut source = Source(BTreeMap::new());
    for (module, text) in [
        ("admin", "fn f() { vec![crate::proxy::Proxy]; }"),
        ("proxy", "pub use a::A;"),
        ("proxy::a", "use super::b::B;"),
        ("proxy::b", "fn f(_: super::A) {}"),
        ("health", "use std::{fmt, fs}; fn f(t: Instant) { Instant::now(); vec![t.elapsed(), fastrand::u8(..)]; }"),
    ] {
        source.add(module.split("::").map(String::from).collect(), text);
    }
    assert_eq!(source.imports_against_the_order(), ["admin uses proxy"]);
    assert_eq!(source.imports_in_a_cycle(), ["proxy::a uses proxy::b", "proxy::b uses proxy::a"]);
    assert_eq!(source.impurities().len(), 4);
}
