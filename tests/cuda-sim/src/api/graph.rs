//! Graphs of kernels, which are built node by node. A node's handle is its position plus one.

use std::ffi::c_void;
use std::sync::Arc;

use super::launch::read_arguments;
use super::{Handle, put, require, require_device, with_context};
use crate::exec::Launch;
use crate::status::Status;

/// `CUDA_KERNEL_NODE_PARAMS`.
#[repr(C)]
#[allow(missing_docs, reason = "they are the arguments of `cuLaunchKernel`")]
pub struct KernelNode {
    pub function: Handle,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub arguments: *const *mut c_void,
    pub extra: *const *mut c_void,
}

/// Creates an empty graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuGraphCreate(out: *mut Handle, flags: u32) -> Status {
    with_context("cuGraphCreate", |mut context| {
        require(flags == 0, "the flags must be 0")?;
        // SAFETY: the caller passes null or a place for the result.
        unsafe { put(out, || Ok(context.primary().graphs.insert(vec![]))) }
    })
}

/// Adds a launch, whose arguments are read during the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuGraphAddKernelNode(
    out: *mut Handle,
    graph: Handle,
    after: *const Handle,
    count: usize,
    node: *const KernelNode,
) -> Status {
    with_context("cuGraphAddKernelNode", |mut context| {
        require(!node.is_null() && (count == 0 || !after.is_null()), "an argument is null")?;
        // SAFETY: neither is null where it is read, and the caller passes `count` nodes.
        let (node, after) = unsafe {
            (&*node, (0..count).map(|at| after.add(at).read().wrapping_sub(1)).collect::<Vec<_>>())
        };
        require(node.extra.is_null(), "arguments in `extra` are not simulated")?;
        let kernel = Arc::clone(context.primary().functions.get(node.function)?);
        // SAFETY: the caller passes the arguments that the kernel declares.
        let arguments = unsafe { read_arguments(&kernel, node.arguments) }?;
        let (&KernelNode { grid, block, .. }, dynamic_shared) = (node, node.shared_bytes as usize);
        let launch = Launch { kernel, grid, block, dynamic_shared, arguments };
        launch.check_limits()?;
        let graph = context.primary().graphs.get(graph)?;
        let is_known =
            |(at, other): (usize, &usize)| *other < graph.len() && !after[..at].contains(other);
        require(
            after.iter().enumerate().all(is_known),
            "a dependency is unknown, or is given twice",
        )?;
        // SAFETY: the caller passes null or a place for the result.
        unsafe { put(out, || Ok(graph.len() + 1)) }.map(|()| graph.push((launch, after)))
    })
}

/// Destroys a graph. Its instances stay.
#[unsafe(no_mangle)]
pub extern "C" fn cuGraphDestroy(graph: Handle) -> Status {
    with_context("cuGraphDestroy", |mut context| context.primary().graphs.remove(graph).map(drop))
}

/// Makes a copy of a graph that can be launched.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuGraphInstantiateWithFlags(
    out: *mut Handle,
    graph: Handle,
    flags: u64,
) -> Status {
    with_context("cuGraphInstantiate", |mut context| {
        require(flags == 0, "the flags must be 0")?;
        let copy = context.primary().graphs.get(graph)?.clone();
        // SAFETY: the caller passes null or a place for the result.
        unsafe { put(out, || Ok(context.primary().ready_graphs.insert(copy))) }
    })
}

/// Enqueues an instance. Unlike the driver, it does not order two launches on different streams.
#[unsafe(no_mangle)]
pub extern "C" fn cuGraphLaunch(ready: Handle, stream: Handle) -> Status {
    with_context("cuGraphLaunch", |mut context| {
        let (stream, device) = context.stream(stream)?;
        require_device("stream", device, context.device)?;
        let graph = context.primary().ready_graphs.get(ready)?.clone();
        context.enqueue_graph(stream, graph);
        Ok(())
    })
}

/// Destroys an instance. Its pending launches still run.
#[unsafe(no_mangle)]
pub extern "C" fn cuGraphExecDestroy(ready: Handle) -> Status {
    with_context("cuGraphExecDestroy", |mut context| {
        context.primary().ready_graphs.remove(ready).map(drop)
    })
}
