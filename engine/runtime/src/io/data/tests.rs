//! Text, JSON Lines, folders and pipes, through `Reader::open`.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::symlink;

use tempfile::tempdir;

use super::LARGEST_RECORD;
use super::testing::{check, damage, engine, open, piped, show, warnings};
use crate::api::Reader;
use crate::graph::Input;
use crate::io::DataOptions;
use crate::io::testing::{assert_refused, write};
use crate::tensor::DType;

#[test]
fn text_gives_each_line() {
    let lines = r#""a, b " "" "é""#;
    let files = ["a, b \n\né", "a, b \n\né\n", "\u{feff}a, b \r\n\r\né\r\n", "a, b \r\ré\r"];
    check("t.txt", &files.map(|file| ("x:string", file, lines)));
    check(
        "t.txt",
        &[
            ("x:string[1]", &b"a"[..], r#"["a"]"#),
            ("x:string", b"", ""),
            (
                "x:string",
                b"\xff\xfex\0\t\0n\0\n\0",
                "!line 1: `x n` may be text or a table's header",
            ),
            ("x:string format=txt", b"x\tn", r#""x\tn""#),
            ("x:string", b"{\"x\":1}", r#""{\"x\":1}" ~looks like a table or JSON"#),
            ("x:string", b"\xfe\xff\0a\0\r\0\n\0b", r#""a" "b""#),
            ("x:string", b"a\r\nb\r\xe9", "!line 3: not valid UTF-8"),
            ("x:string", b"a\0\n\0", "!line 1: a NUL character"),
            ("x:string[2]", b"a", "!but a record has a single value"),
            ("x:f32 format=txt", b"1", "!lines of text serve a single string input"),
        ],
    );
}

#[test]
fn a_line_end_may_straddle_two_reads() {
    let long = "a".repeat((1 << 16) - 1);
    check("t.txt", &[("x:string", format!("{long}\r\nb"), &format!("\"{long}\" \"b\""))]);
}

#[test]
fn objects_fill_inputs() {
    check(
        "t.jsonl",
        &[
            (
                "id:i64 x:f32[2]",
                "{\"id\":9007199254740993,\"x\":[1,2.5]}\r\n\n{\"X\":[NaN,-1e0], \"id\":3.0}",
                r#"9007199254740993,[1.0,2.5] 3,["NaN",-1.0]"#,
            ),
            ("x:string", r#"{"o":{"x":["}\\",{}]},"\u0078":"\"\ud83d\ude00"}"#, r#""\"😀""#),
            ("x:bool[n,2] id:u64", r#"{"x":[[true,0]],"id":"7"}"#, "[[true,false]],7"),
            ("x:u8[2] x=b,a", r#"{"a":1,"b":2}"#, "[2,1]"),
            ("x:u8[n]", "{\"only\":[]}\n{\"only\":[1]}", "[] [1]"),
            ("x:u8*", "[[1],[2]]\n3", "[[1],[2]] 3"),
            ("x:u8", "", ""),
            (
                "x:u8[n]",
                "{\"x0\":1,\"x1\":2}\n{\"x0\":1,\"x1\":2,\"x2\":3}",
                "!line 2: 3 keys number",
            ),
            ("x:u8[n] x=x0,x1", "{\"x0\":1,\"x1\":2}\n{\"x0\":3,\"x1\":4,\"x2\":5}", "[1,2] [3,4]"),
            ("x:u8", r#"{"a":1,"b":2}"#, "!line 1: no key is named `x`; there are `a`, `b`"),
            ("x:u8", "{\"x\":1}\n\n{\"y\":1}", "!line 3: key `x`: the object lacks it"),
            ("x:u8", "{\"x\":1}\n{\"x\":1,\"x\":2}", "!line 2: key `x`: the object has it twice"),
            ("x:u8", r#"{"x":1}{"x":2}"#, "!expected nothing more at character 8"),
            ("x:u8", r#"{"x":1,}"#, "!expected a key in double quotes"),
            ("x:u8", r#"{"x":1.5}"#, "!not a whole number"),
            ("x:f32", r#"{"x":null}"#, "!the value is missing (`null`)"),
            ("x:string", r#"{"x":null}"#, "!`null` is not a string"),
            ("x:string", r#"{"x":"\ud83d"}"#, "!an escape that is not valid"),
            ("x:u8*", r#"{"x":[[1],[2,3]]}"#, "!differ in length or depth"),
            ("x:u8*", r#"{"x":[1,[2]]}"#, "!differ in length or depth"),
            ("x:u8*", r#"{"x":[[],1]}"#, "!differ in length or depth"),
            ("x:u8[3,2]", r#"{"x":[[1,2,3],[4,5,6]]}"#, "!a record has the shape [2, 3]"),
            ("x:u8[n,n]", r#"{"x":[1,2]}"#, "!a record has 2 values"),
            ("x:u8", "[\n{\"x\":1}\n]", "!one whole object on each line"),
            ("x:u8*", &"[".repeat(99_999), "!rank 33"),
            ("x:u8", &format!("{{\"y\":{}", "[".repeat(99_999)), "!nested more than 128 deep"),
        ],
    );
    let file = r#"{"é":"a\"\u00e9","o":{"k":[null]},"x":[[1.5],[2]]}"#;
    damage("t.jsonl", file.as_bytes(), "é:string x:f32[2,1]", |cut| {
        assert_eq!(cut.unwrap_or(0), 0)
    });
}

#[test]
fn a_format_is_recognised_only_where_it_is_certain() {
    check(
        "data",
        &[
            ("x:string", "a, b\nc", r#""a, b" "c""#),
            ("x:string", r#"{"x":"a"}"#, r#""a""#),
            ("x:string format=txt", "{}", r#""{}""#),
            ("x:string", "id,x\n1,a", "!may be text or a table's header"),
            ("x:string", "\nx\n\"a, b\"", "!line 2: `x` may be text or a table's header"),
            ("x:string", "\n{\"x\":\"a\"}", r#""a""#),
            ("x:string", "id,review\n1,good", r#""id,review" "1,good" ~line 1: `id,review` looks"#),
            ("x:string", "1\tgood", r#""1\tgood" ~looks like a table"#),
            ("x:string", r#"[{"x":"a"}]"#, r#""[{\"x\":\"a\"}]" ~or JSON"#),
            ("x:string", "[Music] 'Hi,' 1,000 said; no", r#""[Music] 'Hi,' 1,000 said; no""#),
            ("x:u8", "id,x\n1,2", "2"),
            ("x:u8", "x\n1\n2", "1 2"),
            ("x:u8[2]", "1,2", "!the format is not certain"),
            ("x:u8[2] format=CSV", "1,2", "[1,2]"),
            ("x:u8 format=xml", "", "!`xml` is not a format"),
            ("x:u8 format=jsonl decimal=,", "", "!for CSV and TSV only"),
            ("x:u8 decimal=;", "", "!the decimal mark must be"),
            ("x:u8 delimiter=é", "", "!must be an ASCII character"),
            ("", "", "!there is no input"),
        ],
    );
    check("t.xlsx", &[("x:u8", "", "!save it as Parquet, CSV")]);
}

#[test]
fn opening_finds_what_it_can() {
    let folder = tempdir().unwrap();
    assert_refused(open(&folder.path().join("gone.csv"), "x:u8"), "gone.csv: No such file");
    assert_refused(open(&write(&folder, "t.csv", "x\nabc\n"), "x:u8"), "not a number");
    assert_refused(open(&write(&folder, "t.jsonl", "{\"x\":1}"), "x:u8[2]"), "a single value");
    assert_refused(open(&write(&folder, "t.tsv", "x\ty\n1\t2\n3\t\"4"), "x:u8"), "never closed");
    let scalar = Input::new("x", DType::U8, Some(vec![]));
    assert_refused(Reader::open(&engine(), "t.csv", &[scalar], &DataOptions::default()), "rank 0");
}

#[test]
fn records_know_their_place_and_files_are_read_again() {
    let folder = tempdir().unwrap();
    let mut reader = open(&write(&folder, "t.csv", "x,y\n1,\"\n\"\n\n2,\n"), "x:u8").unwrap();
    let spans: Vec<_> = reader.by_ref().map(|record| record.unwrap().span.unwrap()).collect();
    assert!(
        spans[0].to_string().ends_with("t.csv: line 2") && spans[1].to_string().ends_with("line 5")
    );
    assert!(spans[0].progress < Some(0.9) && spans[1].progress == Some(1.0));
    reader.reset().unwrap();
    assert_eq!(show(&mut reader).unwrap(), "1 2");
    assert_eq!(warnings().len(), 1, "the empty row is warned of in the first pass only");
}

#[test]
fn a_pipe_is_read_once() {
    let mut reader = piped("x:string", |pipe| pipe.write_all(b"a\nb")).unwrap();
    reader.reset().unwrap();
    assert_eq!(show(&mut reader).unwrap(), r#""a" "b""#);
    assert_refused(reader.reset(), "can be read only once");
}

#[test]
fn an_endless_record_is_refused() {
    let line = piped("x:string format=txt", |pipe| {
        loop {
            pipe.write_all(&[b'a'; 1 << 16])?;
        }
    });
    assert_refused(
        line.and_then(|mut reader| show(&mut reader)),
        "line 1: the line is larger than 256 MiB",
    );
}

#[test]
fn a_folder_gives_its_files_in_order() {
    let folder = tempdir().unwrap();
    for name in ["b", "a/z", "a/.hidden", ".git/x", "Thumbs.db", "B"] {
        write(&folder, name, name.to_uppercase());
    }
    symlink("b", folder.path().join("link")).unwrap();
    symlink(".", folder.path().join("loop")).unwrap();
    let read = |request| show(&mut open(folder.path(), request)?);
    assert_eq!(read("image:string").unwrap(), r#""B" "A/Z" "B" "B""#);
    assert_eq!(read("x:string x=name").unwrap(), r#""B" "a/z" "b" "link""#);
    assert!(read("name:string x:string[1]").unwrap().contains(r#""a/z",["A/Z"]"#));
    assert_refused(read("a:string b:string"), "map `a`, `b` to them");
    assert_refused(read("x:f32"), "a folder gives strings");

    File::create(folder.path().join("huge")).unwrap().set_len(LARGEST_RECORD as u64 + 1).unwrap();
    assert_refused(read("x:string"), "huge: the file is larger than 256 MiB");
    symlink("gone", folder.path().join("broken")).unwrap();
    assert_refused(read("x:string"), "broken: No such file");
}
