//! Helpers for the tests of data sets.

use std::cell::RefCell;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::{LazyLock, Once};
use std::{io, thread};

use log::{LevelFilter, Log, Metadata, Record};

use crate::api::{Engine, Reader};
use crate::base::{Config, EngineType, Result};
use crate::graph::{Dim, Input};
use crate::io::testing::write;
use crate::io::{DataOptions, OutputFile};
use crate::tensor::DType;

thread_local!(static WARNINGS: RefCell<Vec<String>> = RefCell::default());

/// Keeps what data sets log, for the thread that reads them.
struct Listener;

impl Log for Listener {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target() == "opweave::data"
    }

    fn log(&self, record: &Record<'_>) {
        WARNINGS.with_borrow_mut(|warnings| warnings.push(record.args().to_string()));
    }

    fn flush(&self) {}
}

/// What was logged on this thread since the last call.
pub(super) fn warnings() -> Vec<String> {
    WARNINGS.take()
}

/// Opens a data set for a request such as `x:f32[4] id:i64 any:u8* x=a..d header=false`. The shapes
/// are those of a record.
pub(super) fn open(path: &Path, request: &str) -> Result<Reader> {
    static LISTEN: Once = Once::new();
    LISTEN.call_once(|| {
        log::set_logger(&Listener).map(|()| log::set_max_level(LevelFilter::Warn)).unwrap()
    });
    let (mut inputs, mut options) = (Vec::new(), DataOptions::default());
    for word in request.split_whitespace() {
        match word.split_once('=') {
            None => inputs.push(input(word)),
            Some(("format", value)) => options.format = Some(value.into()),
            Some(("delimiter", value)) => options.delimiter = value.parse().ok(),
            Some(("decimal", value)) => options.decimal = value.parse().ok(),
            Some(("encoding", value)) => options.encoding = Some(value.into()),
            Some(("header", value)) => options.header = value.parse().ok(),
            Some((name, spec)) => options.columns.push((name.into(), spec.into())),
        }
    }
    Reader::open(&engine(), path, &inputs, &options)
}

/// [`open`] for a pipe that `fill` writes to.
pub(super) fn piped(
    request: &str,
    fill: impl FnOnce(&mut io::PipeWriter) -> io::Result<()> + Send + 'static,
) -> Result<Reader> {
    let (from, mut to) = io::pipe().unwrap();
    thread::spawn(move || fill(&mut to));
    open(format!("/proc/self/fd/{}", from.as_raw_fd()).as_ref(), request)
}

pub(super) fn engine() -> Engine {
    static ENGINE: LazyLock<Engine> = LazyLock::new(|| {
        let mut config = Config::default();
        config.engine_type = EngineType::Naive;
        Engine::new(config).unwrap()
    });
    ENGINE.clone()
}

fn input(word: &str) -> Input {
    let (name, rest) = word.split_once(':').unwrap();
    let mut parts = rest.split(['[', ',', ']', '*']).filter(|part| !part.is_empty());
    let dtype = parts.next().and_then(|name| DType::ALL.iter().find(|dtype| dtype.name() == name));
    let dim = |size: &str| size.parse().map_or(Dim::Any, Dim::Fixed);
    let shape =
        (!rest.ends_with('*')).then(|| ["batch"].into_iter().chain(parts).map(dim).collect());
    Input::new(name, *dtype.unwrap(), shape)
}

/// The rest of a pass as JSON without its keys and braces: `1,"a" 2,"b"`.
pub(super) fn show(reader: &mut Reader) -> Result<String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("records.jsonl");
    let (mut file, mut keys) = (OutputFile::create(&path)?, vec![]);
    for record in reader {
        let mut record = record?;
        keys = record.iter().map(|(name, _)| format!("\"{name}\":")).collect();
        for (_, tensor) in &mut record.entries {
            *tensor = tensor.reshape(&[&[1], tensor.shape()].concat())?;
        }
        file.append(&record)?;
    }
    file.finish()?;
    let text =
        keys.iter().fold(std::fs::read_to_string(path).unwrap(), |text, key| text.replace(key, ""));
    Ok(text.lines().map(|line| &line[1..line.len() - 1]).collect::<Vec<_>>().join(" "))
}

/// [`show`] for a file of this name and content.
pub(super) fn read(name: &str, content: impl AsRef<[u8]>, request: &str) -> Result<String> {
    let folder = tempfile::tempdir().unwrap();
    show(&mut open(&write(&folder, name, content), request)?)
}

/// Each case is a request, a file's content, and its records or, after `!`, a part of the error.
/// The records are followed by ` ~` and a part of the message for each warning.
#[track_caller]
pub(super) fn check(name: &str, cases: &[(&str, impl AsRef<[u8]>, &str)]) {
    let mut wrong = String::new();
    for (request, content, expected) in cases {
        let result = read(name, content, request).map_err(|error| error.to_string());
        let (warnings, parts) = (warnings(), expected.split(" ~").collect::<Vec<_>>());
        let is_warned = warnings.len() == parts.len() - 1
            && warnings.iter().zip(&parts[1..]).all(|(warning, part)| warning.contains(part));
        let is_right = match (&result, expected.strip_prefix('!')) {
            (Ok(records), None) => records == parts[0] && is_warned,
            (Err(error), Some(part)) => error.contains(part) && error.contains(name),
            _ => false,
        };
        if !is_right {
            let content = content.as_ref().escape_ascii();
            wrong += &format!(
                "\n{request} from \"{content}\"\n  gave {result:?} {warnings:?}\n  not {expected}"
            );
        }
    }
    assert!(wrong.is_empty(), "{wrong}");
}

/// Reads a file cut at each place, and with each byte changed. `cut` is given what a cut one gave.
pub(super) fn damage(name: &str, file: &[u8], request: &str, cut: impl Fn(Result<usize>)) {
    let folder = tempfile::tempdir().unwrap();
    let count = |content: &[u8]| {
        let mut reader = open(&write(&folder, name, content), request)?;
        let result = reader.try_fold(0, |count, record| record.map(|_| count + 1));
        result
            .inspect_err(|error| assert_ne!(error.kind(), crate::base::ErrorKind::Panic, "{error}"))
    };
    assert!(count(file).unwrap() > 0);
    for position in 0..file.len() {
        cut(count(&file[..position]));
        for byte in *b"\0\n\" ,9[\\\xff" {
            let mut damaged = file.to_vec();
            damaged[position] = byte;
            drop(count(&damaged));
        }
    }
}
