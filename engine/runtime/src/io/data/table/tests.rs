//! Tables, through `Reader::open`.

use crate::io::data::testing::{check, damage, read};

#[test]
fn every_way_of_saving_gives_the_same_records() {
    let files = [
        "id,text,x\n1,a b,0.5\n2,\"c,d\",1200\n",
        "\u{feff}id,text,x\r\n1,a b,0.5\r\n2,\"c,d\",1200",
        "id,text,x\r1,a b,0.5\r2,\"c,d\",1200\r",
        "id;text;x\n1;a b;0,5\n2;c,d;1.200\n",
        "id\ttext\tx\n1\ta b\t0,5\n2\tc,d\t1\u{a0}200,0\n",
        "id|text|x\n1|a b|.5\n2|c,d|1.2E+03\n",
        "sep=:\nid:text:x\n1:a b:0.5\n2:c,d:1,200\n",
        " ID ,Text, X \n1.0,a b, 0.5 \n+2,\"c,d\",\"1,200.00\"\n",
        "id, text, x\n1, a b, 0.5\n2, \"c,d\" , 1200\n",
        "id,text,x,\n1,a b,0.5,\n2,\"c,d\",1200,\n",
        "id,text,x\n1,a b,0.5,\n2,\"c,d\",1200,,\n",
        ",x,note,text,note,id\n0,0.5,,a b,,1\n1,1200,\"\"\"\n\",\"c,d\",?,2\n",
        "# id,text,x\n1,a b,0.5\n2,\"c,d\",1200\n",
        "1,a b,0.5\n2,\"c,d\",1200\n",
    ];
    let (request, records) = ("id:i64 text:string x:f32", r#"1,"a b",0.5 2,"c,d",1200.0"#);
    check("t.csv", &files.map(|file| (request, file, records)));
    for (file, warnings) in [
        (
            "\"id\",\"text\",\"x\"\n\"1\",\"a b\",\"0,5\"\n\"\",\"\",\"\"\n\"2\",\"c,d\",\"1200\"\n",
            "~line 3: this empty row",
        ),
        (
            "Text\nExported 2024, by me\n\nid,text,x\n1,a b,0.5\n2,\"c,d\",1200\n",
            "~lines 1 to 2: left out as a title",
        ),
        (
            "Report;;\n;;\nid;text;x\n\n1;a b;0.5\n;;\n  \n2;c,d;1200\n\n\n",
            "~title ~line 4: this empty row",
        ),
        ("Title\n1;a b;0.5\n2;c,d;1200\n", "~title"),
    ] {
        check("t.csv", &[(request, file, &format!("{records} {warnings}"))]);
    }
    let wide =
        |order: fn(u16) -> [u8; 2]| files[1].encode_utf16().flat_map(order).collect::<Vec<_>>();
    check(
        "t.TXT",
        &[u16::to_le_bytes, u16::to_be_bytes].map(|order| (request, wide(order), records)),
    );
}

#[test]
fn columns_fill_inputs() {
    let iris = "id,a,b,c,d,kind\n7,1,2,3,4,x\n";
    check(
        "t.csv",
        &[
            ("x:u8[4] x=a..d", iris, "[1,2,3,4]"),
            ("x:u8[2,2] x=2..5", iris, "[[1,2],[3,4]] ~taken as the header"),
            ("x:u8[n] id:u8[1] x=D,..2", iris, "[4,7,1],[7]"),
            ("x:u8* y:u8* x=a,b y=id", iris, "[1,2],7"),
            ("x:u8[4]", iris, "!line 1: no column is named `x`; there are `id`, `a`"),
            ("x:u8[4] x=a..c", iris, "!line 2: input `x` is u8 [?, 4], but a record has 3 values"),
            ("x:u8[2] x=a,e", iris, "!`x=a,e`: there is no column `e`"),
            ("x:u8[2] x=b..a", iris, "!runs backwards"),
            ("x:u8 x=7", iris, "!there is no column `7`"),
            ("x:u8 y=a", iris, "!columns are given for `y`, but the inputs are `x`"),
            ("x:u8 x=a x=b", iris, "!given twice"),
            ("id:u8 weight:u8", "id,label\n1,2\n", "!no column is named `weight`"),
            ("x:u8[2]", "a,b\n1,2\n", "[1,2] ~taken as the header ~in this order"),
            ("x:u8[2]", "ID,b\n1,2\n", "!2 columns of its own that are not ids"),
            ("x:u8[2]", "a,user_id\n1,2\n", "!that are not ids"),
            ("x:u8[2]", "PassengerId,b\n1,2\n", "!that are not ids"),
            ("x:u8[2]", "Unnamed: 0,b\n1,2\n", "!that are not ids"),
            ("x:u8[2]", "id,a,b\n1,2,3\n", "!as in `--column x=2..3`"),
            ("x:u8[2]", "a,grid\n1,2\n", "[1,2] ~taken as the header ~in this order"),
            ("x:u8[2]", ",a,b\n0,1,2\n", "[1,2] ~taken as the header ~in this order"),
            ("x:u8[2]", "Sizes,\na,b\n1,2\n", "[1,2] ~title ~taken as the header ~in this order"),
            ("x:u8[n]", "x_2,label,X_1\n2,a,1\n", "[1,2]"),
            ("x:u8[n]", "1,2,3\n4,5,6\n", "[1,2,3] [4,5,6]"),
            ("x:u8[2] y:u8", "1,2,3\n", "[1,2],3"),
            ("x:u8[2]", "1,2,3\n", "!there are 3 without names"),
            ("x:u8", "Title\nvalue\n1\n2\n", "1 2 ~title ~taken as the header"),
            ("x:u8", "Title\nx\n1\n2\n", "1 2 ~title"),
            ("x:u8", "1\n2\n", "1 2"),
            ("x:u8", "x,X\n1,2\n", "1"),
            ("x:u8", "x,x\n1,2\n", "!columns 1 and 2 are both named `x`"),
            ("x:u8 x=2", "x,x\n1,2\n", "2 ~taken as the header"),
            ("x:u8[2]", "x\n\"[1, 2]\"\n[3,4]\n", "[1,2] [3,4]"),
            ("x:u8[n,n] y:string[n]", "x;y\n[[1], [2]];\"[\"\"a\"\"]\"\n", r#"[[1],[2]],["a"]"#),
            ("x:i64[n]", "x\n101 202\n", "!may be one number or several"),
            ("x:string", "x\n[1]\n", r#""[1]""#),
            (
                "x:u8[3]",
                "1,2\n3,4\n",
                "!it needs 3 columns of its own that are not ids, or one that holds lists",
            ),
            ("x:u8[2] a:u8", "a,b,c\n1,2,3\n", "!as in `--column x=2..3`"),
            ("a:u8 b:u8", "a,c\n1,2\n", "!as in `--column b=c`"),
            ("a:u8 b:u8", "a\n1\n", "!no column is left for it"),
            ("x:u8", "x\n", ""),
            ("x:u8", "\n", "!the table is empty"),
        ],
    );
    check(
        "t.txt",
        &[
            ("x:u8[2] x=b,a", "# a b\n1 2\n", "[2,1]"),
            ("x:f32[2]", " 1.5e+00  2\n3 4\n", "[1.5,2.0] [3.0,4.0]"),
            ("x:i64[2]", "10 200\n30 400\n", "[10,200] [30,400]"),
            ("x:i64", "10 200\n30 400\n", "!there are 2 without names"),
            ("x:i64 delimiter=,", "10 200\n30 400\n", "10200 30400"),
            ("x:i64", "x\n10 200\n30 400\n", "10200 30400"),
            ("a:i64 b:i64", "a b\n10 200\n30 400\n", "10,200 30,400"),
        ],
    );
}

#[test]
fn what_is_ambiguous_needs_an_option() {
    check(
        "t.csv",
        &[
            (
                "x:f64",
                "x;y\n1,234;0\n",
                "!line 2: column `x`: `1,234` may have decimals or a thousands",
            ),
            ("x:f64", "x;y\n1.234;0\n", "!set `decimal` (`--decimal`)"),
            ("x:f64", "x,y\n\"1,234\",0\n", "!set `decimal` (`--decimal`)"),
            ("x:f64 decimal=,", "x;y\n1,234;0\n1.234;0\n", "1.234 1234.0"),
            ("x:f64 decimal=.", "x;y\n1,234;0\n1.234;0\n", "1234.0 1.234"),
            ("x:f64", "x;y\n1,234;0\n0,125;0\n", "1.234 0.125"),
            ("x:f64", "x,y\n1.234,0\n", "1.234"),
            ("x:f64", "x\n1,5\n2,25\n", "1.5 2.25"),
            ("x:f64[2]", "1,5;2,5\n3,5;4,5\n", "[1.5,2.5] [3.5,4.5]"),
            (
                "x:f64",
                "x;y\n1,5;0\n2.5;0\n",
                "!line 3: column `x`: `2.5` does not have this table's",
            ),
            ("x:f64 decimal=,", "1,5\n2,5\n", "1.5 2.5"),
            ("x:f64", "x\tprice\n1.234\t2,5\n999\t3,75\n", "!line 2: column `x`: `1.234` may have"),
            ("x:f64 y:f64", "x\ty\n1.234\t2,5\n", "1234.0,2.5"),
            ("id:i64", "id\n1.000\n2.000\n12\n", "!line 2: column `id`: `1.000` may have"),
            ("x:f64 id:i64", "x,id\n1.234,1.000\n", "!column `id`: `1.000` may have"),
            ("id:i64 decimal=,", "id\n1.000\n12\n", "1000 12"),
            ("id:i64", "id\n1.000\n0.000\n", "1 0"),
            ("x:i64", "10 200\n30 400\n", "!there are 2 without names"),
            ("x:f32", "0\n1.5\n2.5\n", "!line 1: this row (`0`) names no input"),
            ("x:f32 header=true", "0\n1.5\n2.5\n", "1.5 2.5"),
            ("x:f32", "0\n1\n2\n", "0.0 1.0 2.0"),
            ("x:string", "sentence\nhello\n", "!line 1: this row (`sentence`) names no input"),
            ("x:string", "x 1\nx 2\n", "!may be a header or data"),
            ("x:string header=true", "sentence\nhello\n", r#""hello""#),
            ("x:string header=false", "x\nhello\n", r#""x" "hello""#),
            ("x:u8[2]", "0,1\n5,6\n", "!may be a header or data"),
            ("x:u8[2]", ",0,1\n0,5,6\n", "[5,6] ~taken as the header ~in this order"),
            ("x:u8[2] x=2..", "id,20,21\n0,5,6\n", "!may be a header or data"),
            ("x:u8[2] x=20,21 header=true", "id,20,21\n0,5,6\n", "[5,6]"),
            ("text:string n:u8", "a,1\ntext,2\n", r#""a",1 "text",2"#),
            ("a:string b:u8", "p;q,1\nr;s,2\n", "!set `delimiter` (`--delimiter`)"),
            ("a:string b:u8 delimiter=,", "p;q,1\nr;s,2\n", r#""p;q",1 "r;s",2"#),
        ],
    );
}

#[test]
fn a_cell_that_names_an_input_may_be_data() {
    let (kinds, words) = ("type,content\ntext,hi\nimage,cat\n", "first\nsecond\ntext\nlast\n");
    check(
        "t.csv",
        &[
            ("text:string", kinds, "!line 2: this row (`text`, `hi`) names an input, but line 1"),
            ("text:string header=true", kinds, "!line 1: no column is named `text`"),
            ("text:string", words, "!set `header` (`--header`)"),
            ("text:string header=true", words, r#""second" "text" "last""#),
            ("text:string header=false", words, r#""first" "second" "text" "last""#),
            ("text:string", ",type,content\n0,text,hi\n1,image,cat\n", "!a header or data"),
            ("a:string b:string", "Year,2024\na,b\np,q\n", "!line 2: this row (`a`, `b`) names"),
        ],
    );
}

#[test]
fn what_is_left_out_is_warned_of() {
    for first in ["$5", "<0.01", "1O", "#DIV/0!"] {
        let expected =
            format!("2.0 3.0 ~line 1: this row (`{first}`) names no input, but is taken");
        check("t.csv", &[("x:f32", format!("{first}\n2\n3\n"), &expected)]);
    }
    let fruit = "apple,unknown\nbanana,3\ncherry,4\n";
    check(
        "t.csv",
        &[
            ("text:string text=1", fruit, r#""banana" "cherry" ~taken as the header"#),
            ("text:string text=1 header=true", fruit, r#""banana" "cherry""#),
            ("x:u8", "x\n1\n\n3\n\n5\n", "!line 3 is empty, which in a table of one column"),
            ("a:u8 b:u8", "a,b\n1,2\n,\n3,4\n", "1,2 3,4 ~line 3: this empty row"),
            ("text:string", "text\na\n \nb\n", "!line 3 is empty"),
            ("x:u8", "\nx\n1\n2\n\n\n", "1 2"),
        ],
    );
}

#[test]
fn quotes_do_not_join_the_rows_of_tsv() {
    let reviews = "id\tx\n1\t\"bad\n2\tis 15\"\n";
    check(
        "t.tsv",
        &[
            ("x:string", reviews, "!line 2: column 2: the quotes from here to line 3 would join"),
            ("x:string format=csv", reviews, r#""bad\n2\tis 15""#),
            ("x:string", "x\n\"bad\nis 15\"\n", "!would join rows"),
            ("x:string", "id\tx\n1\t\"a\nb\"\n2\t\"c\td\"\n", r#""a\nb" "c\td""#),
        ],
    );
}

#[test]
fn values_are_exact_or_refused() {
    let cases = [
        ("x:i64", "9007199254740993", "9007199254740993"),
        ("x:u64", "18446744073709551615", "18446744073709551615"),
        ("x:i64", "-3.000000000000000000e+01", "-30"),
        ("x:i64", "1.5e3", "1500"),
        ("x:i64", "\"−1,234,567\"", "-1234567"),
        ("x:i64", "3.00000000000000000001", "!is not a whole number"),
        ("x:i64", "1.23457E+12", "!may have lost digits"),
        ("x:i64", "9007199254740992.0", "!may have lost digits"),
        ("x:i64", "1e99", "!may have lost digits"),
        ("x:i64", "NaN", "!is not a whole number"),
        ("x:u8", "256", "!line 2: column `x`: 256 does not fit u8"),
        ("x:f32", "NaN", r#""NaN""#),
        ("x:f32", "-inf", r#""-Infinity""#),
        ("x:f32", "1e39", "!`1e39` does not fit f32"),
        ("x:f16", "70000", "!does not fit f16"),
        ("x:f32", "", "!the value is missing (it is empty); fill it in, or write NaN"),
        ("x:f32", "5%", "!`5%` is not a number"),
        ("x:f32", "1 2", "!`1 2` is not a number"),
        ("x:f32", "True", "1.0"),
        ("x:bool", "FALSE", "false"),
        ("x:bool", "1", "true"),
        ("x:bool", "2", "!2 does not fit bool"),
        ("x:string", "", r#""""#),
        ("x:string", " 007 ", r#"" 007 ""#),
        ("x:string", "\"a\r\n\r\n\"\"b\"\"\"", r#""a\n\n\"b\"""#),
    ];
    check(
        "t.csv",
        &cases.map(|(request, cell, value)| (request, format!("x,y\n{cell},0\n"), value)),
    );
}

#[test]
fn broken_rows_are_named() {
    check(
        "t.csv",
        &[
            (
                "x:string",
                "x,y\n\"a\nb\",1\nc\n",
                "!line 4: the row has only 1 of the table's 2 cells",
            ),
            ("x:string", "x,y\na,b,1\n", "!line 2: the row has 3 cells, but the table has 2"),
            ("x:string", "x,y\na,1\nx,y\n", "!line 3: the header is repeated"),
            ("x:string", "\u{feff}x\na\n\u{feff}x\nb\n", "!line 3: a byte order mark"),
            ("x:string", "\u{feff}y,x\n1,a\n\u{feff}y,x\n2,b\n", "!line 3: a byte order mark"),
            ("x:string", "y,x\n1,\"a\n2,b\n", "!line 2: column 2: the quote is never closed"),
            (
                "x:string",
                "y,x\n1,\"a\n2,\"b\"\n",
                "!line 2: column 2: the quote is left open until line 3",
            ),
            ("x:string", "y,x\n1,\"a\"b\n", "!text after the closing quote"),
            ("x:string", "y\tx\n1\t\"a\" b\n2\t5\" c\n", r#""\"a\" b" "5\" c""#),
            ("x:string", "x\na, b\n\"\"\nc\n", r#""a, b" "" "c""#),
            ("x:string", "x\nid,text\n1,a\n", "!line 2: the row has 2 cells"),
            ("x:u8[2]", "1,2\n3\n4,5\n", "!line 2: the row has only 1"),
            ("x:u8[2]", "1,z\n3,4\n", "!line 1"),
        ],
    );
    check("t.csv", &[("x:string", b"x,y\na,1\ncaf\xe9,2\n", "!line 3: not valid UTF-8")]);
}

#[test]
fn rows_after_the_sample_are_read_alike() {
    let rows: String = (0..20_000).map(|id| format!("{id};\"é\r\n{id}\"\r\n")).collect();
    let expected: Vec<_> = (0..20_000).map(|id| format!("{id},\"é\\n{id}\"")).collect();
    let records = read("t.csv", format!("Title\r\nid;x\r\n{rows}"), "id:i32 x:string").unwrap();
    assert!(records == expected.join(" "));
}

#[test]
fn damage_is_survived() {
    let file = "sep=;\nT\né;x;l\n\"a\"\"\né\" ;1,5;[1, 2]\n;−2e3;[]\n";
    damage("t.csv", file.as_bytes(), "é:string x:f32 l:u8[n]", drop);
    damage("t.csv", b"a,b\n\"1\",2\n3,4\n", "x:i8[2]", drop);
}
