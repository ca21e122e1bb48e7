//! Each layer of the runtime uses only those before it, so its modules have no cycle of imports.

use std::fs;
use std::path::{Path, PathBuf};

const LAYERS: [&str; 11] = [
    "base", "tensor", "graph", "trace", "device", "operator", "plan", "exec", "api", "io", "tools",
];

fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files = paths.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] });
    files.filter(|path| path.extension().is_some_and(|extension| extension == "rs")).collect()
}

/// The lines of a file that name a later layer, or go through the crate's root, whose exports would
/// hide where they come from. `file` is relative to `src`.
fn violations<'a>(file: &Path, text: &'a str) -> Vec<&'a str> {
    let rank = |name: &str| LAYERS.iter().position(|layer| *layer == name);
    let own = file.iter().next().and_then(|layer| rank(layer.to_str()?));
    let own = own.unwrap_or_else(|| panic!("{} is in no layer", file.display()));
    let depth = file.iter().count() - usize::from(file.ends_with("mod.rs"));
    let is_bad = |line: &&str| {
        let mut targets = line
            .split("crate::")
            .skip(1)
            .map(|path| path.split(|letter: char| !letter.is_alphanumeric()).next().and_then(rank));
        // An indented line may be in a module of tests, which is one deeper.
        let to_root = "super::".repeat(depth + usize::from(line.starts_with("    use ")));
        targets.any(|target| target.is_none_or(|target| target > own)) || line.contains(&to_root)
    };
    text.lines().filter(|line| !line.trim_start().starts_with("//")).filter(is_bad).collect()
}

#[test]
fn no_module_uses_a_later_layer() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let files = sources(&root);
    assert!(files.len() > LAYERS.len());
    for path in files.iter().filter(|path| !path.ends_with("src/lib.rs")) {
        let (file, text) = (path.strip_prefix(&root).unwrap(), fs::read_to_string(path).unwrap());
        assert_eq!(violations(file, &text), [""; 0], "in {}", file.display());
    }
}

#[test]
fn each_way_of_reaching_a_later_layer_is_seen() {
    for (file, line, is_bad) in [
        ("plan/lower.rs", "use crate::graph::Graph;", false),
        ("plan/lower.rs", "use super::Flat;", false),
        ("plan/lower.rs", "/// See [`Engine`](crate::Engine).", false),
        ("plan/lower.rs", "use crate::api::Engine;", true),
        ("plan/lower.rs", "let run = crate::exec::Run::new();", true),
        ("plan/lower.rs", "use crate::Engine;", true),
        ("plan/lower.rs", "use crate::{api, base};", true),
        ("plan/lower.rs", "use super::super::api::Engine;", true),
        ("plan/mod.rs", "use super::api::Engine;", true),
    ] {
        assert_eq!(violations(file.as_ref(), line).len(), usize::from(is_bad), "{line}");
    }
}
