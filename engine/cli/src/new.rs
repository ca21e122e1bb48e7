//! `opweave new`: a plugin project from the files under `templates`, with its own copy of the SDK.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::Failure;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A new or empty folder, whose name becomes the operators' domain
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// The plugin's language
    #[arg(long, value_enum, default_value_t = Language::Rust)]
    lang: Language,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Language {
    Rust,
    C,
    Python,
}

/// Paths in the project, and contents in which `@DOMAIN@` stands for the domain.
type Files = &'static [(&'static str, &'static str)];

const RUST: Files = &[
    (".gitignore", "/target\n"),
    ("Cargo.toml", include_str!("../templates/rust/manifest.toml")),
    ("README.md", include_str!("../templates/rust/README.md")),
    ("input.txt", include_str!("../templates/rust/input.txt")),
    ("pipeline.toml", include_str!("../templates/rust/pipeline.toml")),
    ("src/lib.rs", include_str!("../templates/rust/lib.rs")),
];

const SDK: Files = include!(concat!(env!("OUT_DIR"), "/sdk.rs"));

const C: Files = &[
    (".gitignore", "/*.so\n"),
    ("Makefile", include_str!("../templates/c/Makefile")),
    ("README.md", include_str!("../templates/c/README.md")),
    ("input.csv", include_str!("../templates/c/input.csv")),
    ("opweave_plugin.h", include_str!("../../../plugins/abi/include/opweave_plugin.h")),
    ("pipeline.toml", include_str!("../templates/c/pipeline.toml")),
    ("plugin.c", include_str!("../templates/c/plugin.c")),
];

const PYTHON: Files = &[
    (".gitignore", "__pycache__\n"),
    ("README.md", include_str!("../templates/python/README.md")),
    ("input.txt", include_str!("../templates/rust/input.txt")),
    ("ops.py", include_str!("../templates/python/ops.py")),
    ("pipeline.toml", include_str!("../templates/rust/pipeline.toml")),
];

const OWN_WORKSPACE: &str = "
# Keeps the package apart from any workspace around it. To join one, remove this table.
[workspace]
exclude = [\"sdk\"]
";

/// Returns what to print.
pub(crate) fn new(&Arguments { ref folder, lang }: &Arguments) -> Result<String, Failure> {
    let cannot = |why| format!("cannot make a project in {}: {why}", folder.display());
    let (target, domain) = inspect(folder, lang).map_err(|why| Failure::usage(cannot(why)))?;
    let existed = target.exists();
    write(&target, &domain, lang).map_err(|error| {
        remove(&target, lang, existed);
        Failure::run(cannot(error.to_string()))
    })?;

    let (operator, source, commands): (_, _, &[_]) = match lang {
        Language::Rust => (
            "CountWords",
            "src/lib.rs",
            &["cargo test", "opweave run pipeline.toml --plugin .", "opweave check ."],
        ),
        Language::C => ("Scale", "plugin.c", &["make test"]),
        Language::Python => (
            "CountWords",
            "ops.py",
            &["opweave run pipeline.toml --plugin ops.py", "opweave check ops.py"],
        ),
    };
    let source = folder.join(source);
    let mut text =
        format!("The operator {domain}.{operator} is in {}. Next:\n\n", source.display());
    if env::current_dir().ok() != Some(target) {
        text += &format!("    cd {}\n", shell_word(folder));
    }
    Ok(commands.iter().fold(text, |text, command| format!("{text}    {command}\n")))
}

/// The folder's absolute path and the domain, or why there can be no project there.
fn inspect(folder: &Path, lang: Language) -> Result<(PathBuf, String), String> {
    let target = folder.canonicalize().or_else(|_| path::absolute(folder));
    let target = target.map_err(|error| error.to_string())?;
    match target.read_dir().map(|mut entries| entries.next()) {
        Ok(Some(_)) => return Err("the folder is not empty".into()),
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.to_string()),
        // Making the missing folder would lead `..` to one that may not be empty.
        _ if target.ancestors().any(|path| path.ends_with("..") && !path.exists()) => {
            return Err("the path has `..` after a folder that does not exist".into());
        }
        _ => {}
    }
    if lang == Language::Rust && target.to_str().is_none_or(|path| path.contains(':')) {
        return Err("Cargo cannot build under a path that has a colon or is not UTF-8".into());
    }
    let domain = domain(target.file_name().unwrap_or_default());
    Ok((target, domain.ok_or("its name gives the domain, and needs an ASCII letter or digit")?))
}

/// A name that also serves for the package and the library: `My Ops` gives `my_ops`.
fn domain(name: &OsStr) -> Option<String> {
    let name: String = name.to_string_lossy().to_ascii_lowercase();
    let words = name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut domain = words.collect::<Vec<_>>().join("_");
    domain.truncate(64);
    Some(if domain.chars().next()?.is_ascii_digit() { format!("ops_{domain}") } else { domain })
}

fn files(lang: Language) -> impl Iterator<Item = &'static (&'static str, &'static str)> {
    match lang {
        Language::Rust => RUST.iter().chain(SDK),
        Language::C => C.iter().chain(&[]),
        Language::Python => PYTHON.iter().chain(&[]),
    }
}

fn write(target: &Path, domain: &str, lang: Language) -> io::Result<()> {
    for (path, content) in files(lang) {
        let path = target.join(path);
        fs::create_dir_all(path.parent().unwrap_or(target))?;
        fs::write(path, content.replace("@DOMAIN@", domain))?;
    }
    let manifest = target.join("Cargo.toml");
    if lang == Language::Rust && !is_member(&manifest) {
        fs::File::options().append(true).open(manifest)?.write_all(OWN_WORKSPACE.as_bytes())?;
    }
    Ok(())
}

/// Whether a workspace around the package already lists it, as `members = ["crates/*"]` does. A
/// workspace of the package's own would break that one.
fn is_member(manifest: &Path) -> bool {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(["locate-project", "--workspace", "--message-format=plain", "--manifest-path"]);
    cargo.arg(manifest).output().is_ok_and(|found| {
        let root = Path::new(str::from_utf8(&found.stdout).unwrap_or_default().trim_end());
        found.status.success() && root.canonicalize().ok() != manifest.canonicalize().ok()
    })
}

/// Takes back a project that could not be written whole.
fn remove(target: &Path, lang: Language, existed: bool) {
    for (path, _) in files(lang) {
        let path = target.join(path);
        _ = fs::remove_file(&path);
        let folders = path.ancestors().skip(1).take_while(|&folder| folder != target);
        folders.for_each(|folder| _ = fs::remove_dir(folder));
    }
    if !existed {
        _ = fs::remove_dir(target);
    }
}

/// A path as `cd` takes it in a shell.
fn shell_word(path: &Path) -> String {
    let path = path.to_string_lossy();
    let path = if path.starts_with(['-', '+']) { format!("./{path}") } else { path.into() };
    let is_plain = path.chars().all(|c| c.is_alphanumeric() || "/._-+".contains(c));
    if is_plain { path } else { format!("'{}'", path.replace('\'', r"'\''")) }
}
