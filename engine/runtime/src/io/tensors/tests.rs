//! Tensor files, through `Tensor::load` and `OutputFile`.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use tempfile::tempdir;

use super::decode;
use crate::base::Result;
use crate::graph::Input;
use crate::io::OutputFile;
use crate::io::output_file::Named;
use crate::io::testing::{assert_refused, assert_survives_damage, input, names_in, saved, write};
use crate::tensor::{DType, Tensor, Tensors, bf16};

const ARCHIVES: [&str; 2] = ["npz", "safetensors"];

fn save(path: &Path, tensors: &[Named<'_>]) -> Result<()> {
    OutputFile::create(path)?.write(tensors.iter().copied())
}

fn load(name: &str, content: impl AsRef<[u8]>, input: &Input) -> Result<Tensor> {
    let folder = tempdir().unwrap();
    Tensor::load(write(&folder, name, content), input)
}

fn strings(strings: &[&str]) -> Tensor {
    Tensor::from_strings(&[strings.len()], strings).unwrap()
}

#[test]
fn every_type_comes_back_with_or_without_an_extension() {
    let types = DType::ALL.iter().filter(|dtype| !matches!(dtype, DType::String | DType::BF16));
    for (&dtype, extension) in types.flat_map(|dtype| ARCHIVES.map(|archive| (dtype, archive))) {
        for shape in [&[2, 3][..], &[], &[0, 2]] {
            let bytes = (0..shape.iter().product::<usize>() * dtype.size()).map(|byte| byte as u8);
            let tensor = Tensor::from_bytes(dtype, shape, &bytes.collect::<Vec<_>>()).unwrap();
            let file = saved(extension, &[("x", &tensor)]);
            for name in ["63".into(), format!("x.{}", extension.to_uppercase())] {
                assert_eq!(load(&name, &file, &input(dtype)).unwrap(), tensor);
            }
        }
    }
}

#[test]
fn npz_holds_strings_and_widens_bf16() {
    let back = |extension, x| decode(&saved(extension, &[("x", x)]), "", "x", None).unwrap();
    let binary = Tensor::from_strings(&[2], &[&b"\xff"[..], b"abc"]).unwrap();
    let all = [strings(&["", "日本語", "a\0b"]), strings(&[""]), strings(&[]), binary];
    for tensor in &all {
        assert_eq!(&back("npz", tensor), tensor);
    }
    let half = Tensor::scalar(bf16::from_f32(1.5));
    assert_eq!(back("npz", &half), Tensor::scalar(1.5_f32));
    assert_eq!(back("safetensors", &half), half);
}

#[test]
fn an_archive_gives_the_named_or_the_only_entry() {
    let (one, two) = (Tensor::scalar(1), Tensor::scalar(2));
    for extension in ARCHIVES {
        let read = |tensors| load("file", saved(extension, tensors), &input(DType::I32));
        let archives: [&[Named<'_>]; 4] =
            [&[("a", &one), ("x", &two)], &[("a", &one)], &[("a", &one), ("b", &two)], &[]];
        assert_eq!(read(archives[0]).unwrap(), two);
        assert_eq!(read(archives[1]).unwrap(), one);
        assert_refused(read(archives[2]), "no entry is named `x`; there are `a`, `b`");
        assert_refused(read(archives[3]), "there are none");
    }
}

#[test]
fn damaged_archives_are_survived() {
    for extension in ARCHIVES {
        let file = saved(extension, &[("x", &vec![1_u16, 2].into())]);
        assert_survives_damage(&file, |bytes| decode(bytes, extension, "x", None));
    }
    let mut file = saved("npz", &[("x", &b"payload".to_vec().into())]);
    let payload = file.windows(7).position(|bytes| bytes == b"payload").unwrap();
    file[payload] ^= 1;
    assert_refused(decode(&file, "npz", "x", None), "checksum");
}

#[test]
fn only_default_widths_are_converted() {
    let read = |x: Tensor, dtype| load("x.npz", saved("npz", &[("x", &x)]), &input(dtype));
    assert_eq!(read(vec![0.1_f64].into(), DType::F32).unwrap(), vec![0.1_f32].into());
    assert_refused(read(vec![1e5].into(), DType::F16), "does not fit f16");
    assert_eq!(read(vec![-7_i64].into(), DType::I8).unwrap(), vec![-7_i8].into());
    assert_refused(
        read(vec![1, -7].into(), DType::U8),
        "input `x`: element 1, -7, does not fit u8",
    );
    assert_refused(read(vec![1e300].into(), DType::F32), "does not fit f32");
    assert_eq!(read(vec![1_i64].into(), DType::F32).unwrap().dtype(), DType::I64);
    assert_eq!(read(vec![1.0_f64].into(), DType::I64).unwrap().dtype(), DType::F64);
}

#[test]
fn text_gives_a_string_for_each_line() {
    let text = input(DType::String);
    for content in ["a \n\né", "a \n\né\n", "\u{feff}a \r\n\r\né\r\n", "a \r\ré\r"] {
        assert_eq!(load("x.txt", content, &text).unwrap(), strings(&["a ", "", "é"]));
    }
    assert_eq!(load("63", "", &text).unwrap(), strings(&[]));
    assert_refused(load("x.txt", b"a\n\xe9", &text), "x.txt: line 2: not valid UTF-8");
    assert_refused(load("x.txt", "1,2", &input(DType::F32)), "text serves only strings");
    for name in ["x.csv", "x.tsv", "x.json", "x.jsonl"] {
        assert_refused(load(name, "1,2", &text), "holds records, not one tensor");
    }

    let single = Input { shape: Some(vec![]), ..text };
    assert_eq!(load("x.txt", "a\n", &single).unwrap(), Tensor::from_strings(&[], &["a"]).unwrap());
    assert_refused(load("x.txt", "a\nb\n", &single), "takes a single line, but there are 2");
}

#[test]
fn an_output_is_checked_early_and_leaves_no_trace() {
    let folder = tempdir().unwrap();
    let create = |name| OutputFile::create(folder.path().join(name));
    let _pending = create("out.npz").unwrap();
    assert!(names_in(&folder).is_empty());

    fs::create_dir(folder.path().join("folder.npz")).unwrap();
    fs::set_permissions(write(&folder, "kept.npz", ""), Permissions::from_mode(0o444)).unwrap();
    assert_refused(create("out.csv"), "out.csv: an output file must end in .npz");
    assert_refused(create("missing/out.npz"), "missing does not exist");
    assert_refused(create("folder.npz"), "not a regular file");
    assert_refused(create("new.npz/"), "names a folder");
    assert_refused(create("kept.npz"), "read-only");
    assert_refused(OutputFile::create("hf://me/model/out.npz"), "can only be read");
}

#[test]
fn a_failed_write_keeps_the_existing_file() {
    let (fine, bad) = (Tensor::scalar(1), Tensor::from_strings(&[], &[b"\xff\0"]).unwrap());
    for (name, second, expected) in [
        ("out.safetensors", "bad", "`bad`: safetensors cannot hold string"),
        ("out.jsonl", "bad", "`bad`: JSON holds only UTF-8"),
        ("out.npz", "bad", "`bad`: a string ends in a NUL"),
        ("out.npz", "fine", "`fine` is given twice"),
    ] {
        let folder = tempdir().unwrap();
        let path = write(&folder, name, "before");
        assert_refused(save(&path, &[("fine", &fine), (second, &bad)]), expected);
        assert_eq!(fs::read_to_string(path).unwrap(), "before");
        assert_eq!(names_in(&folder), [name]);
    }
}

#[test]
fn permissions_and_links_behave_as_for_any_file() {
    let folder = tempdir().unwrap();
    let permissions = |path: &Path| fs::metadata(path).unwrap().permissions();
    let (file, link) = (folder.path().join("out.jsonl"), folder.path().join("link.jsonl"));
    save(&file, &[("x", &Tensor::scalar(1))]).unwrap();
    assert_eq!(permissions(&file), permissions(&write(&folder, "plain", "")));

    fs::set_permissions(&file, Permissions::from_mode(0o640)).unwrap();
    symlink(&file, &link).unwrap();
    save(&link, &[("x", &Tensor::scalar(2))]).unwrap();
    assert_eq!(fs::read_to_string(&file).unwrap(), "{\"x\":2}\n");
    assert_eq!(permissions(&file).mode() & 0o777, 0o640);

    let dangling = folder.path().join("dangling.jsonl");
    symlink("link.jsonl", &dangling).unwrap();
    fs::remove_file(&file).unwrap();
    save(&dangling, &[("x", &Tensor::scalar(3))]).unwrap();
    assert_eq!(fs::read_to_string(&file).unwrap(), "{\"x\":3}\n");
    assert!(dangling.is_symlink() && link.is_symlink());
}

/// The content of a file that batches were appended to, which has no name until then.
fn streamed(extension: &str, batches: &[Tensors]) -> Result<Vec<u8>> {
    let folder = tempdir().unwrap();
    let path = write(&folder, &format!("out.{extension}"), "before");
    let mut file = OutputFile::create(&path)?;
    let appended = batches.iter().try_for_each(|batch| file.append(batch));
    assert_eq!((fs::read(&path).unwrap(), names_in(&folder).len()), (b"before".into(), 1));
    assert_eq!(file.finish().is_ok(), appended.is_ok());
    let content = fs::read(path).unwrap();
    assert_eq!((content == b"before", names_in(&folder).len()), (appended.is_err(), 1));
    appended.map(|()| content)
}

#[test]
fn batches_make_the_file_that_their_whole_would() {
    let part = |rows: std::ops::Range<u32>| {
        let wide = Tensor::new(
            &[rows.len(), 2],
            rows.clone().flat_map(|row| [f64::from(row); 2]).collect(),
        );
        let half: Vec<_> = rows.map(|row| bf16::from_f32(row as f32)).collect();
        Tensors::from([("half", half.into()), ("wide", wide.unwrap())])
    };
    for extension in ["npz", "safetensors", "jsonl"] {
        let file = streamed(extension, &[0..1, 1..1, 1..40_000, 40_000..40_003].map(part)).unwrap();
        assert!(file == saved(extension, &part(0..40_003).iter().collect::<Vec<_>>()));
    }
    assert_eq!(streamed("jsonl", &[]).unwrap(), b"");
    for extension in ARCHIVES {
        let file = streamed(extension, &[]).unwrap();
        assert_refused(decode(&file, extension, "x", None), "there are none");
    }
}

#[test]
fn strings_may_grow_and_scalars_count_as_rows() {
    let joined = |parts: [Tensor; 2]| {
        let file = streamed("npz", &parts.map(|part| [("x", part)].into())).unwrap();
        decode(&file, "npz", "x", None).unwrap()
    };
    assert_eq!(joined([strings(&["a", ""]), strings(&["日本語"])]), strings(&["a", "", "日本語"]));
    let bytes = |strings: &[&[u8]]| Tensor::from_strings(&[strings.len()], strings).unwrap();
    assert_eq!(joined([strings(&["é"]), bytes(&[b"\xff"])]), bytes(&["é".as_bytes(), b"\xff"]));
    assert_eq!(joined([Tensor::scalar(1), Tensor::scalar(2)]), vec![1, 2].into());
}

#[test]
fn a_batch_unlike_the_first_is_refused() {
    let first = Tensors::from([("x", Tensor::from(vec![1]))]);
    for (name, tensor, expected) in [
        ("y", vec![1].into(), "this batch has `y`, but the first has `x`; write .jsonl"),
        ("x", vec![1_u8].into(), "`x`: a row is u8 [], but i32 [] in the first batch"),
        ("x", Tensor::new(&[1, 2], vec![1, 2]).unwrap(), "a row is i32 [2], but i32 []"),
    ] {
        let batches = [first.clone(), [(name, tensor)].into()];
        ARCHIVES.iter().for_each(|archive| assert_refused(streamed(archive, &batches), expected));
        streamed("jsonl", &batches).unwrap();
    }
    assert_refused(
        streamed("safetensors", &[[("x", strings(&["a"]))].into()]),
        "cannot hold string",
    );
}
