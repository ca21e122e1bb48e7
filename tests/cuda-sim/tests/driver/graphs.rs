//! Graphs of launches, whose edges alone order them.

use std::ptr;

use opweave_cuda_sim::Status::*;
use opweave_cuda_sim::*;

use crate::gpu::{Gpu, kernel, ok, output};

const WRITE: &str = "st.global.u32 [%a], 7;";
const DOUBLE: &str = "ld.global.u32 %r0, [%a]; add.u32 %r0, %r0, %r0; st.global.u32 [%a], %r0;";

/// A graph that can be launched. Each node is a body, and the positions of those that it waits for.
fn graph(gpu: &Gpu, word: u64, nodes: &[(&str, &[usize])]) -> Handle {
    // SAFETY: `output` passes valid places, and each kernel has two parameters of 64 bits.
    unsafe {
        let (graph, mut handles) = (output(|out| cuGraphCreate(out, 0)), Vec::new());
        for &(body, after) in nodes {
            let arguments = [ptr::from_ref(&word).cast_mut().cast(); 2];
            let node = KernelNode {
                function: gpu.function(&kernel("", body)),
                grid: [1; 3],
                block: [1; 3],
                shared_bytes: 0,
                arguments: arguments.as_ptr(),
                extra: ptr::null(),
            };
            let after: Vec<Handle> = after.iter().map(|&at| handles[at]).collect();
            handles.push(output(|out| {
                cuGraphAddKernelNode(out, graph, after.as_ptr(), after.len(), &raw const node)
            }));
        }
        let ready = output(|out| cuGraphInstantiateWithFlags(out, graph, 0));
        ok(cuGraphDestroy(graph));
        ready
    }
}

#[test]
fn a_graph_runs_in_its_stream_as_often_as_it_is_launched() {
    let gpu = Gpu::new();
    let (word, stream) = (gpu.allocate(1), gpu.stream());
    let ready = graph(&gpu, word, &[(DOUBLE, &[]), (DOUBLE, &[0])]);
    gpu.launch(stream, WRITE, word, 0);
    (0..2).for_each(|_| ok(cuGraphLaunch(ready, stream)));
    ok(cuGraphExecDestroy(ready));
    gpu.launch(stream, DOUBLE, word, 0);
    ok(cuStreamSynchronize(stream));
    assert_eq!(gpu.download(word, 1), [7 << 5]);
}

#[test]
fn a_missing_edge_is_a_race() {
    for (after, is_sound) in [(&[1, 2][..], true), (&[0, 1], false), (&[], false)] {
        let gpu = Gpu::new();
        let nodes = [(WRITE, &[][..]), ("", &[0]), (DOUBLE, &[0]), (DOUBLE, after)];
        ok(cuGraphLaunch(graph(&gpu, gpu.allocate(1), &nodes), gpu.stream()));
        assert_eq!(cuCtxSynchronize() == Success, is_sound, "{after:?}");
    }
}

#[test]
fn launches_on_two_streams_race_unless_an_event_orders_them() {
    for is_ordered in [true, false] {
        let gpu = Gpu::new();
        let (ready, first, second) =
            (graph(&gpu, gpu.allocate(1), &[(WRITE, &[])]), gpu.stream(), gpu.stream());
        ok(cuGraphLaunch(ready, first));
        if is_ordered {
            gpu.order(first, second);
        }
        ok(cuGraphLaunch(ready, second));
        assert_eq!(cuCtxSynchronize() == Success, is_ordered);
    }
}
