//! Single instructions at their edges. Each row leaves its result in `%r0` or `%d0`.

use crate::gpu::{Gpu, Launch, kernel, ok};

fn check(rows: &[(&str, u64)]) {
    let gpu = Gpu::new();
    for &(code, expected) in rows {
        let store = if code.contains("%d0") { "u64 [%a], %d0" } else { "u32 [%a], %r0" };
        let function = gpu.function(&kernel("", &format!("{code}; st.global.{store};")));
        let out = gpu.upload(&[0; 2]);
        ok(Launch::new(function, 1).start(&[out], &[0]));
        let words = gpu.download(out, 2);
        let found = u64::from(words[1]) << 32 | u64::from(words[0]);
        assert_eq!(found, expected, "{code} gave {found:#x}");
    }
}

fn int(value: i32) -> u64 {
    (value as u32).into()
}

fn float(value: f32) -> u64 {
    value.to_bits().into()
}

#[test]
fn integers() {
    check(&[
        ("add.u32 %r1, -1, 2; cvt.u64.u32 %d0, %r1", 1),
        ("sub.s32 %r0, 010, 0xaU", int(-2)),
        ("mul.wide.s32 %d0, -3, 0x40000000", (-3_i64 << 30) as u64),
        ("mul.wide.u32 %d0, -1, 2", 0x1_ffff_fffe),
        ("mul.hi.s32 %r0, -1, 2", int(-1)),
        ("mul.hi.u64 %d0, -1, -1", u64::MAX - 1),
        ("mad.lo.s32 %r0, -3, 4, 5", int(-7)),
        ("mad.hi.u32 %r0, -1, 4, 5", 8),
        ("mul24.lo.s32 %r0, 0x1ffffff, 3", int(-3)),
        ("dp4a.s32.s32 %r0, 0x80ff0102, 0x7f02fe03, 10", int(10 + 6 - 2 - 2 - 128 * 127)),
        ("dp4a.u32.s32 %r0, 0xff, 0xff, 0", int(-255)),
        ("div.s32 %r0, -7, 2", int(-3)),
        ("rem.s32 %r0, -7, 2", int(-1)),
        ("div.u32 %r0, -7, 2", 0x7fff_fffc),
        ("rem.u64 %d0, -1, 10", 5),
        ("div.s64 %d0, 0x8000000000000000, -1", 1 << 63),
        ("div.u32 %r0, 1, 0", int(-1)),
        ("min.s32 %r0, -1, 1", int(-1)),
        ("max.u32 %r0, -1, 1", int(-1)),
        ("abs.s32 %r0, -5", 5),
        ("neg.s64 %d0, 1", u64::MAX),
        ("add.cc.u32 %r1, -1, 1; addc.u32 %r0, 5, 5", 11),
        ("sub.cc.u32 %r1, 0, 1; subc.u32 %r0, 5, 1", 3),
        ("mad.lo.cc.u32 %r1, -1, 2, 2; madc.hi.u32 %r0, -1, 2, 0", 2),
    ]);
}

#[test]
fn bits() {
    check(&[
        ("or.b32 %r1, 12, 6; xor.b32 %r1, %r1, 3; not.b32 %r1, %r1; and.b32 %r0, %r1, 15", 2),
        ("shl.b32 %r0, 1, 32", 0),
        ("shl.b64 %d0, 1, 63", 1 << 63),
        ("shr.u32 %r0, -8, 1", 0x7fff_fffc),
        ("shr.s32 %r0, -8, 200", int(-1)),
        ("shf.l.wrap.b32 %r0, 0xf0000000, 1, 36", 0x1f),
        ("shf.r.clamp.b32 %r0, 1, 2, 36", 2),
        ("bfe.u32 %r0, 0xf80, 4, 4", 8),
        ("bfe.s32 %r0, 0xf80, 4, 4", int(-8)),
        ("bfe.s32 %r0, 0x80000000, 30, 8", int(-2)),
        ("bfe.s32 %r0, -1, 4, 0", 0),
        ("bfi.b32 %r0, 0xa5, 0xffff, 4, 4", 0xff5f),
        ("bfind.s32 %r0, -9", 3),
        ("bfind.shiftamt.u32 %r0, 16", 27),
        ("brev.b32 %r0, 6", 0x6000_0000),
        ("clz.b32 %r0, 0", 32),
        ("popc.b32 %r0, -2", 31),
        ("prmt.b32 %r0, 0x44832211, 0x88776655, 0x4a10", 0x55ff_2211),
        ("lop3.b32 %r0, 0xf0, 0xcc, 0xaa, 0x1a", 0x1a),
        ("mov.b64 %d0, {-1, 2}", 0x2_ffff_ffff),
        ("mov.b64 {_, %r0}, 0x700000003", 7),
    ]);
}

#[test]
fn floats() {
    check(&[
        ("sub.f32 %r0, 1.5, 0f40000000", float(-0.5)),
        ("add.rn.f32 %r0, 1.0, 0f00000001", float(1.0)),
        ("add.rp.f32 %r0, 1.0, 0f00000001", float(1.0) + 1),
        ("sub.rz.f32 %r0, 1.0, 0f00000001", float(1.0) - 1),
        ("sub.rm.f32 %r0, 1.0, 1.0", float(-0.0)),
        ("add.rm.f64 %d0, -1.0, -0d0000000000000001", (-1_f64).to_bits() + 1),
        ("mul.rz.f32 %r0, 0f7F7FFFFF, 2.0", float(f32::MAX)),
        ("mul.ftz.f32 %r0, 0f80800000, 0.5", float(-0.0)),
        ("mul.f32 %r0, 0f7F800000, 0.0", 0x7fff_ffff),
        ("add.sat.f32 %r0, 0.75, 0.75", float(1.0)),
        ("fma.rn.f32 %r0, 0f3F800001, 0f3F800001, 0fBF800002", 0x2880_0000),
        ("fma.rm.f32 %r0, 0f00000001, -1.0, 1.0", float(1.0) - 1),
        ("fma.rn.f64 %d0, 2.0, 3.0, 0.5", 6.5_f64.to_bits()),
        ("div.rn.f32 %r0, 1.0, 3.0", 0x3eaa_aaab),
        ("div.rz.f32 %r0, 1.0, 3.0", 0x3eaa_aaaa),
        ("div.approx.f32 %r0, 0f7F000000, 0f7F000000", 0),
        ("sqrt.rn.f32 %r0, 2.0", float(std::f32::consts::SQRT_2)),
        ("rsqrt.approx.f32 %r0, 4.0", float(0.5)),
        ("rcp.rn.f32 %r0, -0.0", float(f32::NEG_INFINITY)),
        ("ex2.approx.ftz.f32 %r0, -130.0", 0),
        ("ex2.approx.f32 %r0, 3.0", float(8.0)),
        ("lg2.approx.f32 %r0, 8.0", float(3.0)),
        ("min.f32 %r0, 0f7FC00000, 2.0", float(2.0)),
        ("min.f32 %r0, 0.0, -0.0", float(-0.0)),
        ("max.f32 %r0, -0.0, 0.0", 0),
        ("max.f32 %r0, -1.0, 2.0", float(2.0)),
        ("abs.f32 %r1, -2.0; neg.f32 %r0, %r1", float(-2.0)),
        ("copysign.f32 %r0, -1.0, 3.0", float(-3.0)),
    ]);
}

#[test]
fn conversions() {
    check(&[
        ("cvt.s32.s8 %r0, 0x180", int(-128)),
        ("cvt.u64.u16 %d0, -1", 0xffff),
        ("cvt.sat.u8.s32 %r0, 300", 255),
        ("cvt.rni.s32.f32 %r0, 2.5", 2),
        ("cvt.rzi.s32.f32 %r0, -2.7", int(-2)),
        ("cvt.rmi.f32.f32 %r0, -2.2", float(-3.0)),
        ("cvt.rpi.s32.f32 %r0, 2.2", 3),
        ("cvt.rzi.s32.f32 %r0, 0f7F800000", int(i32::MAX)),
        ("cvt.rzi.u32.f32 %r0, -5.0", 0),
        ("cvt.rzi.s32.f32 %r0, 0f7FC00000", 0),
        ("cvt.rn.f32.s32 %r0, 16777219", float(16_777_220.0)),
        ("cvt.rz.f32.s32 %r0, -16777219", float(-16_777_218.0)),
        // Just above a tie, by less than an `f64` can hold.
        ("cvt.rn.f32.u64 %r0, 0x8000008000000001", 0x5f00_0001),
        ("cvt.rp.f64.u64 %d0, 0x8000000000000001", 0x43e0_0000_0000_0001),
        ("cvt.rm.f32.f64 %r0, 0.1", float(0.1) - 1),
        ("cvt.f64.f32 %d0, 1.5", 1.5_f64.to_bits()),
        ("cvt.sat.f32.f32 %r0, 0f7FC00000", 0),
        ("cvt.rn.f16.f32 %h0, 2049.5; cvt.f32.f16 %r0, %h0", float(2050.0)),
        ("cvt.rz.f16.f32 %h0, 100000.0; cvt.f32.f16 %r0, %h0", float(65504.0)),
        ("st.global.u8 [%a], 254; ld.global.s8 %r0, [%a]", int(-2)),
    ]);
}

#[test]
fn comparisons() {
    for (test, holds) in [
        ("setp.lt.s32 %p0, -1, 1", true),
        ("setp.lt.u32 %p0, -1, 1", false),
        ("setp.hs.u64 %p0, 3, 3", true),
        ("setp.eq.b16 %p0, -1, 0xffff", true),
        ("setp.eq.f32 %p0, 0.0, -0.0", true),
        ("setp.ne.f32 %p0, 0f7FC00000, 1.0", false),
        ("setp.neu.f32 %p0, 0f7FC00000, 1.0", true),
        ("setp.gtu.f64 %p0, 1.0, 2.0", false),
        ("setp.gt.ftz.f32 %p0, 0f00000001, 0.0", false),
        ("mov.pred %p1, -1; setp.eq.and.s32 %p0, 1, 1, !%p1", false),
        ("testp.finite.f32 %p0, 0f7F800000", false),
        ("set.le.f32.s32 %r1, 1, 1; setp.eq.f32 %p0, %r1, 1.0", true),
    ] {
        check(&[(&format!("{test}; selp.u32 %r0, 1, 0, %p0"), holds.into())]);
    }
}
