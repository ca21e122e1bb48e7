//! Plugin operators that show what the engine does on the GPU.

use std::sync::{Arc, Mutex};

use opweave::{DType, Engine, Graph, Node};
use opweave_plugin::{Call, DevicePtr, Launch, Operator, Port, Result};
use opweave_tests::models::Random;

use crate::{driver, graph, register};

/// `to[i] = a[i] + b[i]`, for `i` below `len`.
static ADD: &str = "
.version 6.0
.target sm_52
.address_size 64
.visible .entry add(.param .u64 to, .param .u64 a, .param .u64 b, .param .u32 len) {
    .reg .pred %p<2>;
    .reg .b32 %r<5>;
    .reg .f32 %f<3>;
    .reg .b64 %rd<5>;
    mov.u32 %r1, %ctaid.x;
    mov.u32 %r2, %tid.x;
    mad.lo.s32 %r3, %r1, 64, %r2;
    ld.param.u32 %r4, [len];
    setp.ge.u32 %p1, %r3, %r4;
    @%p1 bra DONE;
    mul.wide.u32 %rd4, %r3, 4;
    ld.param.u64 %rd1, [to];
    ld.param.u64 %rd2, [a];
    ld.param.u64 %rd3, [b];
    add.s64 %rd1, %rd1, %rd4;
    add.s64 %rd2, %rd2, %rd4;
    add.s64 %rd3, %rd3, %rd4;
    ld.global.f32 %f1, [%rd2];
    ld.global.f32 %f2, [%rd3];
    add.f32 %f1, %f1, %f2;
    st.global.f32 [%rd1], %f1;
DONE:
    ret;
}";

/// Enqueues the sum of two arrays that are as long as the first input.
///
/// # Safety
/// The call must be allowed to write the first address, and to read the others.
pub(crate) unsafe fn add(call: &Call, [to, a, b]: [DevicePtr; 3]) -> Result<()> {
    let len = call.input(0)?.len() as u32;
    let launch = Launch::new(ADD, "add", [len.div_ceil(64), 1, 1], [64, 1, 1]);
    // SAFETY: the function's parameters, and the caller's promise.
    unsafe { call.cuda()?.launch(launch, &[&to, &a, &b, &len]) }
}

/// The first input's address, and that of a new output of its shape.
pub(crate) fn ends(call: &Call) -> Result<(DevicePtr, DevicePtr)> {
    Ok((call.input(0)?.device_ptr()?, call.cuda()?.output(0, DType::F32, call.shape(0)?)?))
}

/// It declares its output's type, without which built-ins after it would run on the CPU.
pub(crate) fn unary(name: &str) -> Operator {
    Operator::new("test", name).input(Port::new("x")).output(Port::new("y").types(&[DType::F32]))
}

/// What a call found.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sighting {
    pub(crate) input: u64,
    pub(crate) stream: usize,
    pub(crate) context: usize,
}

#[derive(Clone, Default)]
pub(crate) struct Sightings(Arc<Mutex<Vec<Sighting>>>);

impl Sightings {
    fn note(&self, call: &Call) -> Result<()> {
        let (input, stream) = (call.input(0)?.device_ptr()?.0, call.cuda()?.stream()?.addr());
        self.0.lock().unwrap().push(Sighting { input, stream, context: driver::current() });
        Ok(())
    }

    pub(crate) fn take(&self) -> Vec<Sighting> {
        std::mem::take(&mut self.0.lock().unwrap())
    }

    /// How many different values of something have been seen since they were last taken.
    pub(crate) fn count<T: Ord>(&self, what: impl Fn(Sighting) -> T) -> usize {
        self.take().into_iter().map(what).collect::<std::collections::BTreeSet<_>>().len()
    }
}

/// Registers `test.Twice`, and `test.Double`, which doubles `x` in place once `after` are there.
pub(crate) fn register_doublers(engine: &Engine) -> Sightings {
    let sightings = Sightings::default();
    let [first, second] = [(); 2].map(|()| sightings.clone());
    let twice = move |call: &Call| {
        let (x, y) = first.note(call).and_then(|()| ends(call))?;
        // SAFETY: the call's output and input.
        unsafe { add(call, [y, x, x]) }
    };
    let double = move |call: &Call| {
        let x = second.note(call).and_then(|()| call.input(0)?.device_ptr())?;
        // SAFETY: the call's mutated input.
        unsafe { add(call, [x; 3]) }
    };
    let in_place = Operator::new("test", "Double")
        .input(Port::new("x").mutated())
        .input(Port::new("after").shape_only().variadic());
    let operators = [
        unary("Twice").never_blocks().cuda(move |_| Ok(twice.clone())),
        in_place.never_blocks().cuda(move |_| Ok(double.clone())),
    ];
    engine
        .register("doublers", |plugin| operators.into_iter().try_for_each(|op| plugin.add(op)))
        .unwrap();
    sightings
}

/// A chain of `test.Twice`.
pub(crate) fn doublings(links: usize) -> Graph {
    let link = |at: usize| {
        let before = at.checked_sub(1).map_or("x".into(), |before| before.to_string());
        Node::new(&at.to_string(), "test.Twice").inputs([before])
    };
    graph((0..links).map(link), &(links - 1).to_string())
}

/// Registers a CUDA kernel that is a function.
pub(crate) fn register_kernel(engine: &Engine, name: &str, kernel: fn(&Call) -> Result<()>) {
    register(engine, unary(name).cuda(move |_| Ok(kernel)));
}

/// The side of a square matrix whose product keeps the device busy while the host goes on.
pub(crate) fn slow_side() -> usize {
    if driver::is_simulated() { 24 } else { 1536 }
}

/// A graph from the square input `x`, whose node `slow` multiplies that by a matrix.
pub(crate) fn slow_graph() -> Graph {
    let side = slow_side();
    Graph::new()
        .input("x", DType::F32, [side, side])
        .constant("w", Random::new(1).tensor(&[side, side], 0.0, (side as f32).sqrt().recip()))
        .node(Node::new("slow", "MatMul").inputs(["x", "w"]))
}

/// An input for [`slow_graph`].
pub(crate) fn square(seed: u64) -> [(&'static str, opweave::Tensor); 1] {
    [("x", Random::new(seed).tensor(&[slow_side(); 2], 0.0, 1.0))]
}
