//! Helpers for the tests of file formats.

use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};

use super::output_file::Named;
use crate::base::Result;
use crate::graph::Input;
use crate::io::OutputFile;
use crate::tensor::DType;

/// Writes a file below `folder` and returns its path.
pub(super) fn write(folder: impl AsRef<Path>, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
    let path = folder.as_ref().join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, content).unwrap();
    path
}

/// The content of an output file.
pub(super) fn saved(extension: &str, tensors: &[Named<'_>]) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out").with_extension(extension);
    OutputFile::create(&path).unwrap().write(tensors.iter().copied()).unwrap();
    fs::read(path).unwrap()
}

/// The content of a `.npy` file, from the Python literals of its header.
pub(super) fn npy(descr: &str, fortran: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': {descr}, 'fortran_order': {fortran}, 'shape': {shape}}}\n");
    [&b"\x93NUMPY\x02\0"[..], &(header.len() as u32).to_le_bytes(), header.as_bytes(), data]
        .concat()
}

/// The sorted names in a folder.
pub(super) fn names_in(folder: impl AsRef<Path>) -> Vec<String> {
    let name = |entry: fs::DirEntry| entry.file_name().into_string().unwrap();
    let mut names: Vec<_> = fs::read_dir(folder).unwrap().flatten().map(name).collect();
    names.sort();
    names
}

/// An input `x` of any shape.
pub(super) fn input(dtype: DType) -> Input {
    Input::new("x", dtype, None)
}

#[track_caller]
pub(super) fn assert_refused(result: Result<impl Debug>, expected: &str) {
    let error = result.expect_err(expected);
    assert!(error.message().contains(expected), "`{error}` does not say `{expected}`");
}

/// Checks that `read` takes the file, refuses each truncation, and survives each damaged byte.
pub(super) fn assert_survives_damage<T>(file: &[u8], read: impl Fn(&[u8]) -> Result<T>) {
    read(file).unwrap();
    for position in 0..file.len() {
        assert!(read(&file[..position]).is_err(), "the first {position} bytes were accepted");
        for byte in [0, 1, b'9', b'(', 0x7f, 0xff] {
            let mut damaged = file.to_vec();
            damaged[position] = byte;
            drop(read(&damaged));
        }
    }
}
