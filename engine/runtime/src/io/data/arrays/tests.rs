//! Arrays, through `Reader::open`.

use std::io::{Cursor, Write};

use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use crate::io::data::testing::{check, damage, piped, read, show};
use crate::io::testing::{assert_refused, npy, saved};
use crate::tensor::{Tensor, bf16};

fn npz(method: CompressionMethod, arrays: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = ZipWriter::new(Cursor::new(vec![]));
    for (name, content) in arrays {
        let options = SimpleFileOptions::default().compression_method(method);
        archive.start_file(format!("{name}.npy"), options).unwrap();
        archive.write_all(content).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

fn column<const WIDTH: usize>(code: &str, elements: &[[u8; WIDTH]]) -> Vec<u8> {
    npy(&format!("'{code}'"), "False", &format!("({},)", elements.len()), elements.as_flattened())
}

#[test]
fn every_layout_gives_the_same_rows_from_a_file_an_archive_and_a_pipe() {
    let by_rows: Vec<i32> = (0..7 * 6).collect();
    let by_columns: Vec<i32> = (0..7 * 6).map(|at| at % 7 * 6 + at / 7 % 2 * 3 + at / 14).collect();
    let row = |row: &[i32]| format!("[{:?},{:?}]", &row[..3], &row[3..]).replace(' ', "");
    let expected = by_rows.chunks(6).map(row).collect::<Vec<_>>().join(" ");
    for (fortran, elements) in [("False", &by_rows), ("True", &by_columns)] {
        for (code, order) in
            [("'<i4'", i32::to_le_bytes as fn(_) -> _), ("'>i4'", i32::to_be_bytes)]
        {
            let file = npy(
                code,
                fortran,
                "(7, 2, 3)",
                &elements.iter().copied().flat_map(order).collect::<Vec<_>>(),
            );
            let archives = [CompressionMethod::Stored, CompressionMethod::Deflated]
                .map(|method| npz(method, &[("x", &file)]));
            for file in archives.into_iter().chain([file]) {
                assert_eq!(read("data", &file, "x:i32[2,3]").unwrap(), expected);
                let mut reader = piped("x:i64*", move |pipe| pipe.write_all(&file)).unwrap();
                assert_eq!(show(&mut reader).unwrap(), expected);
            }
        }
    }
}

#[test]
fn elements_take_the_type_of_the_input() {
    let doubles =
        |values: &[f64]| column("<f8", &values.iter().map(|x| x.to_le_bytes()).collect::<Vec<_>>());
    let longs = column("<i8", &[-2, 16_777_217].map(i64::to_le_bytes));
    check(
        "t.npy",
        &[
            ("x:f32[1]", doubles(&[0.1, f64::NAN]), r#"[0.1] ["NaN"]"#),
            ("x:f32", doubles(&[0.0, 1e300]), "!row 2: 1e300 does not fit f32"),
            ("x:i64", doubles(&[-3.0]), "-3"),
            ("x:i64", doubles(&[0.5]), "!0.5 is not a whole number"),
            ("x:i64", doubles(&[1e17]), "!may have been rounded"),
            ("x:f64", longs.clone(), "-2.0 16777217.0"),
            ("x:f32", longs.clone(), "-2.0 16777216.0"),
            ("x:f16", longs.clone(), "!row 2: 1.6777217e7 does not fit f16"),
            ("x:u32", longs.clone(), "!row 1: -2 does not fit u32"),
            ("x:f32", column("|b1", &[[0], [2]]), "0.0 1.0"),
            (
                "x:string",
                column(">U2", &[[0, 0, 0, 0xe9, 0, 0, 0, 0], [0, 0, 0, 97, 0, 0, 1, 0]]),
                r#""é" "aĀ""#,
            ),
            ("x:string", column("|S2", &[*b"a\0", *b"bc"]), r#""a" "bc""#),
            ("x:string", longs.clone(), "!it holds i64, but the input takes string"),
            ("x:i64[2]", longs.clone(), "!but a record has a single value"),
            ("x:i64 y:i64", longs, "!a .npy file holds one array"),
            ("x:u8[0]", npy("'|u1'", "True", "(2, 0)", b""), "[] []"),
            ("x:u8[2]", npy("'|u1'", "False", "(0, 2)", b""), ""),
            ("x:u8", npy("'|u1'", "False", "()", b"a"), "!rank 0"),
            (
                "x:u8*",
                npy("'|u1'", "False", "(0, 300000000)", b""),
                "!a row is larger than 256 MiB",
            ),
        ],
    );
}

#[test]
fn archives_match_inputs_by_name() {
    let (a, b) =
        (Tensor::from(vec![1_u8, 2]), Tensor::from([0.5, 4.0].map(bf16::from_f32).to_vec()));
    for extension in ["npz", "safetensors"] {
        let file = saved(
            extension,
            &[("a", &a), ("B", &b), ("c", &vec![9_i64].into()), ("s", &Tensor::scalar(1))],
        );
        check(
            &format!("t.{extension}"),
            &[
                ("b:f32 a:i64", &file, "0.5,1 4.0,2"),
                ("x:f64[2] x=b,a", &file, "[0.5,1.0] [4.0,2.0]"),
                ("a:u8 c:i64", &file, "!`c` has 1 rows, but `a` has 2"),
                ("s:i32", &file, "!`s`: the array has rank 0"),
                ("x:u8", &file, "!no array is named `x`"),
            ],
        );
    }
}

#[test]
fn damage_is_an_error() {
    let array = column("|u1", b"payload".map(|byte| [byte]).as_slice());
    let fortran = npy("'>U1'", "True", "(2, 1)", b"\0\0\0a\0\0\0b");
    let refused = |cut: crate::base::Result<usize>| assert!(cut.is_err());
    damage("t.npy", &fortran, "x:string", refused);
    damage("t.npz", &npz(CompressionMethod::Deflated, &[("x", &array)]), "x:u8", refused);
    damage(
        "t.safetensors",
        &saved("safetensors", &[("x", &vec![1_u16, 2].into())]),
        "x:i64",
        refused,
    );

    let mut archive = npz(CompressionMethod::Stored, &[("x", &array)]);
    let payload = archive.windows(7).position(|bytes| bytes == b"payload").unwrap();
    archive[payload] ^= 1;
    assert_refused(read("t.npz", archive, "x:u8"), "`x`: the checksum is wrong");
    let through_pipe = |file: Vec<u8>| show(&mut piped("x:u8", move |pipe| pipe.write_all(&file))?);
    assert_refused(through_pipe(array[..array.len() - 1].into()), "row 7: the data ends here");
    assert_refused(through_pipe([&array[..], b"!"].concat()), "more data after");
}
