//! What is refused at load, and at launch.

use opweave_cuda_sim::*;

use crate::gpu::{Gpu, HEADER, Launch, kernel, ok, output};

#[test]
fn what_is_not_understood_is_refused_with_its_line() {
    let gpu = Gpu::new();
    for (body, message) in [
        ("ret; frobnicate.u32 %r0, %r1;", "unknown instruction `frobnicate.u32`"),
        ("add.oddly.u32 %r0, %r1, %r2;", "unknown instruction `add.oddly.u32`"),
        ("fma.rz.f64 %d0, %d1, %d2, %d3;", "unknown instruction `fma.rz.f64`"),
        ("st.const.u32 [%a], 1;", "unknown instruction `st.const.u32`"),
        ("add.u32 %r0, %r1;", "expected 3 operands"),
        ("mov.u32 %r8, 1;", "`%r8` is not a declared register"),
        ("mov.u32 %r0, %clock;", "`%clock` is not declared"),
        ("mov.f32 %r0, 1;", "a number of the wrong type"),
        ("bra nowhere;", "there is no label `nowhere`"),
        ("call vprintf;", "has no definition"),
        ("mov.u32 %r0 1;", "expected `,` or `;`, found `1`"),
    ] {
        let (status, log) = gpu.load(&kernel("", body)).unwrap_err();
        assert_eq!(status, Status::InvalidPtx, "{body}");
        assert!(log.starts_with("line 3: ") && log.contains(message), "{body}: {log}");
    }
}

#[test]
fn modules_beyond_the_device_are_refused() {
    let gpu = Gpu::new();
    let empty = kernel("", "");
    assert_eq!(
        gpu.load(&empty.replace("7.8", "8.0")).unwrap_err().0,
        Status::UnsupportedPtxVersion
    );
    for (ptx, message) in [
        (empty.replace("sm_61", "sm_90"), "a target up to sm_80"),
        (kernel(".shared .b8 big[49153];", "st.shared.u8 [big], 0;"), "49153 bytes of shared"),
        (format!("{HEADER}.entry k(.param .b8 p[4097]) {{ }}"), "4097 bytes of parameters"),
        (kernel(".func f { call f; }", ""), "recursive"),
        (kernel("", &"{".repeat(10_000)), "nested too deeply"),
    ] {
        let (status, log) = gpu.load(&ptx).unwrap_err();
        assert!(status == Status::InvalidPtx && log.contains(message), "{message}: {log}");
    }
}

#[test]
fn a_truncated_module_is_refused_wherever_it_ends() {
    let gpu = Gpu::new();
    let ptx = kernel("", "/* a */ { @!%p0 ld.global.v2.u32 {%r0, %r1}, [%a+-8]; } .pragma \"x\";");
    for end in ptx.find(".entry").unwrap() + 1..ptx.len() {
        assert_eq!(gpu.load(&ptx[..end]).unwrap_err().0, Status::InvalidPtx, "{}", &ptx[..end]);
    }
}

#[test]
fn the_error_log_is_cut_to_fit() {
    assert_eq!(Gpu::new().load_with_log("junk", 7).unwrap_err().1, "line 1");
}

#[test]
fn functions_are_found_by_name_and_go_with_their_module() {
    let gpu = Gpu::new();
    let module = gpu.load(&kernel(".func helper { ret; }", "")).unwrap();
    // SAFETY: the places are valid and the names are terminated.
    let function = unsafe {
        assert_eq!(cuModuleGetFunction(&mut 0, module, c"helper".as_ptr()), Status::NotFound);
        output(|out| cuModuleGetFunction(out, module, c"k".as_ptr()))
    };
    ok(cuModuleUnload(module));
    assert_eq!(Launch::new(function, 1).start(&[0], &[0]), Status::InvalidHandle);
}

#[test]
fn launch_limits_are_enforced() {
    let gpu = Gpu::new();
    let ptx = kernel(".shared .b8 fixed[1024];", "st.shared.u8 [fixed], 0;");
    let base = Launch::new(gpu.function(&ptx), 1);
    let grid = |grid| Launch { grid, ..base };
    let block = |block| Launch { block, ..base };
    let shared = |shared| Launch { shared, ..base };
    let [bounded, exact] = [".maxntid 64, 2", ".reqntid 32"].map(|directive| {
        let function = gpu.function(&format!("{HEADER}.entry k() {directive} {{ ret; }}"));
        move |threads| Launch::new(function, threads)
    });
    // Nothing waits for these launches, so the huge ones never run.
    for (row, (good, bad)) in [
        (grid([1, 1, 1]), grid([1, 0, 1])),
        (grid([(1 << 31) - 1, 1, 1]), grid([1 << 31, 1, 1])),
        (grid([1, 65535, 1]), grid([1, 65536, 1])),
        (grid([1, 1, 65535]), grid([1, 1, 65536])),
        (block([1, 1, 1]), block([0, 1, 1])),
        (block([1024, 1, 1]), block([1025, 1, 1])),
        (block([1, 1, 64]), block([1, 1, 65])),
        (block([32, 32, 1]), block([32, 33, 1])),
        (shared(47 << 10), shared((47 << 10) + 1)),
        (bounded(128), bounded(129)),
        (exact(32), exact(31)),
    ]
    .into_iter()
    .enumerate()
    {
        let statuses = [good, bad].map(|launch| launch.start(&[0], &[0]));
        assert_eq!(statuses, [Status::Success, Status::InvalidValue], "row {row}");
    }
}
