//! The ABI's numbers: every size, alignment, offset and constant, as Rust, C and C++ see them.
//!
//! A number here never changes, but for the size of a struct that grows at its end, and `ABI_MINOR`.

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use opweave_abi as abi;

const HEADER: &str = include_str!("../include/opweave_plugin.h");

/// A C expression, the value of its counterpart in Rust, and what both must be.
type Fact = (String, u64, u64);

/// `Struct size alignment { field offset, ... }`
macro_rules! layouts {
    ($($name:ident $size:literal $align:literal { $($field:ident $offset:literal),* })*) => {
        fn layouts() -> Vec<Fact> {
            let mut facts = Vec::new();
            $(
                let _has_no_other_field = |abi::$name { $($field: _),* }| ();
                let c = concat!("Opweave", stringify!($name));
                facts.push((format!("sizeof({c})"), size_of::<abi::$name>() as u64, $size));
                facts.push((format!("alignof({c})"), align_of::<abi::$name>() as u64, $align));
                $(
                    let offset = offset_of!(abi::$name, $field) as u64;
                    facts.push((format!("offsetof({c}, {})", stringify!($field)), offset, $offset));
                )*
            )*
            facts
        }
    };
}

macro_rules! constants {
    ($($name:ident $value:literal),*) => {
        fn constants() -> Vec<Fact> {
            vec![$((concat!("OPWEAVE_", stringify!($name)).into(), abi::$name as u64, $value)),*]
        }
    };
}

layouts! {
    Str 16 8 { data 0, len 8 }
    DataType 4 2 { code 0, bits 1, lanes 2 }
    Device 8 4 { kind 0, index 4 }
    Tensor 48 8 { data 0, device 8, ndim 16, dtype 20, shape 24, strides 32, byte_offset 40 }
    AttrValue 24 8 { kind 0, count 8, data 16 }
    NamedAttr 40 8 { name 0, value 16 }
    Layout 24 8 { dtype 0, ndim 4, shape 8, string_bytes 16 }

    Plugin 72 8 {
        size 0, abi_major 8, abi_minor 12, flags 16, hints 20, name 24, version 40, context 56,
        shutdown 64
    }
    Port 72 8 { size 0, name 8, doc 24, flags 40, hints 44, types 48, num_types 56, ranks 64 }
    Attribute 80 8 { size 0, name 8, doc 24, kind 40, flags 44, default_value 48, hints 72 }
    Example 64 8 {
        size 0, attrs 8, num_attrs 16, inputs 24, num_inputs 32, outputs 40, num_outputs 48,
        failure 56
    }
    NodeArgs 96 8 {
        size 0, opset 8, device 16, attrs 24, num_attrs 32, inputs 40, num_inputs 48, num_outputs 56,
        other_attrs 64, num_other_attrs 72, name 80
    }
    RunArgs 48 8 { size 0, instance 8, state 16, inputs 24, num_inputs 32, num_outputs 40 }
    Kernel 64 8 {
        size 0, device 8, state 12, context 16, create 24, destroy 32, state_new 40, state_free 48,
        run 56
    }
    Operator 200 8 {
        size 0, domain 8, name 24, doc 40, first_opset 56, last_opset 64, flags 72, hints 76,
        inputs 80, num_inputs 88, outputs 96, num_outputs 104, attrs 112, num_attrs 120,
        examples 128, num_examples 136, kernels 144, num_kernels 152, context 160, infer 168,
        extension 176, backward 184
    }
    Request 96 8 {
        size 0, domain 8, name 24, opset 40, attrs 48, num_attrs 56, inputs 64, num_inputs 72,
        outputs 80, num_outputs 88
    }
    Host 320 8 {
        size 0, abi_major 8, abi_minor 12, describe_plugin 16, register_operator 24, option 32,
        session 40, extension 48, log 56, status_new 64, status_kind 72, status_message 80,
        status_free 88, infer_output 96, block_new 104, block_free 112, release_input 120,
        output 128, output_reuse 136, output_value 144, scratch 152, value_of_input 160,
        value_new 168, value_view 176, value_tensor 184, value_release 192, parallel_for 200,
        thread_budget 208, call_start 216, call_wait 224, defer 232, complete 240, end_of_data 248,
        is_cancelled 256, on_cancel 264, time_left 272, seed 280, run_seed 288, secret_option 296,
        block_share 304, block_find 312
    }
    Launch 88 8 {
        size 0, ptx 8, entry 24, grid 40, block 52, shared_bytes 64, params 72, num_params 80
    }
    Cuda 56 8 {
        size 0, stream 8, launch 16, read_back 24, block_upload 32, compute_capability 40,
        multiprocessors 48
    }
    Containers 32 8 { size 0, make 8, part 16, append 24 }
}

constants! {
    ABI_MAJOR 1, ABI_MINOR 1, MAX_RANK 32,
    TYPE_INT 0, TYPE_UINT 1, TYPE_FLOAT 2, TYPE_BFLOAT 4, TYPE_BOOL 6, TYPE_STRING 128,
    TYPE_FLOAT8_E4M3FN 10, TYPE_FLOAT8_E4M3FNUZ 11, TYPE_FLOAT8_E5M2 12, TYPE_FLOAT8_E5M2FNUZ 13,
    TYPE_FLOAT8_E8M0 14, TYPE_FLOAT4_E2M1 17, TYPE_SEQUENCE 129, TYPE_MAP 130, TYPE_NONE 131,
    DEVICE_CPU 1, DEVICE_CUDA 2,
    ATTR_NONE 0, ATTR_INT 1, ATTR_FLOAT 2, ATTR_STRING 3, ATTR_TENSOR 4, ATTR_BOOL 5, ATTR_LIST 256,
    ERROR_INVALID_INPUT 1, ERROR_UNSUPPORTED 2, ERROR_UNAVAILABLE 3, ERROR_DEADLINE 4,
    ERROR_CANCELLED 5, ERROR_OVERLOADED 6, ERROR_OUT_OF_MEMORY 7, ERROR_DEVICE 8, ERROR_PANIC 9,
    ERROR_MISUSE 10,
    ERROR_CRASHED 11,
    LOG_ERROR 1, LOG_WARN 2, LOG_INFO 3, LOG_DEBUG 4,
    PORT_OPTIONAL 1, PORT_VARIADIC 2, PORT_HOST 4, PORT_MUTATED 8, PORT_SHAPE_ONLY 16,
    PORT_HINT_STRIDED 1, PORT_HINT_REUSES_INPUT 2, PORT_HINT_VIEW 4, PORT_HINT_COPIED 8,
    ATTRIBUTE_REQUIRED 1, ATTRIBUTE_HINT_FILE 1,
    STATE_NONE 0, STATE_POOLED 1, STATE_ORDERED 2,
    OPERATOR_FINISHES_LATER 1, OPERATOR_HINT_NEVER_BLOCKS 1, OPERATOR_HINT_PURE 2,
    OPERATOR_HINT_RANDOM 4, OPERATOR_HINT_PREDICTABLE 8, OPERATOR_HINT_COSTLY 16,
    OPERATOR_HINT_USES_EVERY_THREAD 32, OPERATOR_HINT_ELEMENTWISE 64, OPERATOR_OPEN_ATTRIBUTES 2
}

fn facts() -> impl Iterator<Item = Fact> {
    layouts().into_iter().chain(constants())
}

/// Compiles a source that includes the header, as C99 and as C++17.
fn compile(source: &str) {
    for (compiler, language) in [("cc", "-xc -std=c99"), ("c++", "-xc++ -std=c++17")] {
        let flags =
            format!("{language} -pedantic -Wall -Wextra -Werror -fsyntax-only -Iinclude -Itests -");
        let mut command = Command::new(compiler);
        command.args(flags.split(' ')).current_dir(env!("CARGO_MANIFEST_DIR"));
        let mut child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        write!(child.stdin.take().unwrap(), "#include \"layout.h\"\n{source}").unwrap();
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}

#[test]
fn rust_has_the_frozen_numbers() {
    for (what, found, frozen) in facts() {
        assert_eq!(found, frozen, "{what}");
    }
}

#[test]
fn c_and_cpp_have_the_frozen_numbers() {
    let check = |(what, _, frozen): Fact| format!("ASSERT({what} == {frozen});\n");
    compile(&facts().map(check).collect::<String>());
}

#[test]
fn every_struct_and_number_of_the_header_is_frozen() {
    let frozen: Vec<_> = facts().map(|(what, ..)| what).collect();
    let declared =
        HEADER.lines().filter_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
            ["}", name] => Some(format!("sizeof({})", name.trim_end_matches(';'))),
            ["#define", name, value] if !value.starts_with('"') => Some(name.into()),
            _ => None,
        });
    let (known, unknown): (Vec<_>, Vec<_>) = declared.partition(|what| frozen.contains(what));
    assert!(known.len() > constants().len() && unknown.is_empty(), "add {unknown:?} to this file");
}

#[test]
fn tensors_are_laid_out_as_dlpack_documents() {
    compile("#include \"dlpack_layout.h\"\n");
}
