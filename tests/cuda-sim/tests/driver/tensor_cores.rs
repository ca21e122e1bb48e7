//! `mma`, `ldmatrix` and `cp.async`, against the PTX manual's formulas for each lane's elements.

use opweave_cuda_sim::Status::*;
use opweave_cuda_sim::*;

use crate::gpu::{Gpu, Launch, kernel, ok};

const SHARED: &str = ".shared .align 16 .b8 s[512];";
/// Each thread starts to copy its 16 bytes of `%b`, and `%r7` is where they go.
const COPY: &str = "mad.lo.u32 %r7, %t, 16, s; mad.wide.u32 %d0, %t, 16, %b; \
                    cp.async.cg.shared.global [%r7], [%d0], 16, 16; cp.async.commit_group;";
const WAIT: &str = "cp.async.wait_group 0;";

/// Runs a warp on some words in `%b`, and returns each lane's `%r0` to `%r3`, unless it faults.
fn run(body: &str, input: &[u32]) -> Option<Vec<u32>> {
    let end = "mad.wide.u32 %d1, %t, 16, %a; st.global.v4.u32 [%d1], {%r0, %r1, %r2, %r3};";
    let (gpu, ptx) = (Gpu::new(), kernel(SHARED, &format!("{body} {end}")));
    let (out, function) = (gpu.allocate(128), gpu.function(&ptx.replace("sm_61", "sm_80")));
    ok(Launch::new(function, 32).start(&[out], &[gpu.upload(input)]));
    (cuCtxSynchronize() == Success).then(|| gpu.download(out, 128))
}

/// The manual's `groupID`, and twice its `threadID_in_group`.
fn lanes() -> impl Iterator<Item = (u32, u32)> {
    (0..32).map(|lane| (lane >> 2, lane % 4 * 2))
}

#[test]
fn a_product_takes_and_gives_the_fragments_of_the_manual() {
    let a = |row: u32, k: u32| ((row * 7 + k * k) % 23) as f32 - 11.0;
    let b = |k: u32, column: u32| ((k * 5 + column * column * 3) % 19) as f32 - 9.0;
    let pair = |low: f32, high: f32| low.to_bits() >> 16 | high.to_bits() & !0xffff;
    let (mut input, mut expected) = (Vec::new(), Vec::new());
    for (group, at) in lanes() {
        for (row, k) in [(group, at), (group + 8, at), (group, at + 8), (group + 8, at + 8)] {
            input.push(pair(a(row, k), a(row, k + 1)));
        }
        input.extend([at, at + 8, 0, 0].map(|k| pair(b(k, group), b(k + 1, group))));
        for (row, column) in [(group, at), (group, at + 1), (group + 8, at), (group + 8, at + 1)] {
            expected.push((0..16).fold(0.5, |sum, k| sum + a(row, k) * b(k, column)).to_bits());
        }
    }
    let body = "mad.wide.u32 %d0, %t, 32, %b; ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%d0]; \
        ld.global.v2.u32 {%r4, %r5}, [%d0+16]; mov.b32 %r6, 0x3f000000; \
        mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 \
        {%r0, %r1, %r2, %r3}, {%r0, %r1, %r2, %r3}, {%r4, %r5}, {%r6, %r6, %r6, %r6};";
    assert_eq!(run(body, &input), Some(expected));
}

#[test]
fn matrices_are_loaded_by_rows_or_transposed() {
    // Each element is its own position.
    let input: Vec<_> = (0..128).map(|word| (2 * word) | (2 * word + 1) << 16).collect();
    for (modifier, down, across) in [("", 8, 1), (".trans", 1, 8)] {
        let load = format!(
            "ldmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16 {{%r0, %r1, %r2, %r3}}, [%r7];"
        );
        let expected = lanes().flat_map(|(row, column)| {
            let firsts = [0, 64, 128, 192].map(|matrix| matrix + row * down + column * across);
            firsts.map(|first| first | (first + across) << 16)
        });
        assert_eq!(
            run(&[COPY, WAIT, "bar.sync 0;", &load].concat(), &input),
            Some(expected.collect())
        );
        // Other lanes' copies need a barrier too.
        assert_eq!(run(&[COPY, WAIT, &load].concat(), &input), None);
    }
}

#[test]
fn a_copy_lands_only_when_its_group_is_waited_for_and_fills_up_with_zeros() {
    let (input, read) = (Vec::from_iter(1..=128), "ld.shared.v4.u32 {%r0, %r1, %r2, %r3}, [%r7];");
    let after = |copy, wait| run(&[copy, wait, read].concat(), &input).unwrap();
    assert_eq!(after(COPY, WAIT), input);
    for wait in ["", "cp.async.wait_group 1;"] {
        assert!(after(COPY, wait).iter().zip(&input).all(|(found, word)| found != word), "{wait}");
    }
    assert_eq!(after(&COPY.replace("16, 16;", "16, 4;"), WAIT)[..8], [1, 0, 0, 0, 5, 0, 0, 0]);
}
