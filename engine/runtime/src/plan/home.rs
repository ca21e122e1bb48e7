//! Which values belong on the host when a graph runs on a GPU, and where a plan can take its inputs.

use std::sync::Arc;

use opweave_abi as abi;

use super::control::Kind;
use super::{Action, Flat, FlatNode, Plan, Source, ValueId};
use crate::base::Device;
use crate::device::Gpu;
use crate::tensor::DType;

/// Where an input may be, apart from host memory.
#[derive(Clone)]
pub(crate) enum Home {
    /// Only its shape is read.
    Anywhere,
    Gpu(Arc<Gpu>),
    Host,
}

impl Home {
    fn and(&self, other: &Self) -> Self {
        match (self, other) {
            (Self::Anywhere, only) | (only, Self::Anywhere) => only.clone(),
            (Self::Gpu(a), Self::Gpu(b)) if Arc::ptr_eq(a, b) => self.clone(),
            _ => Self::Host,
        }
    }
}

impl Plan {
    /// The home of each slot that no step fills.
    pub(super) fn find_homes(&self) -> Vec<Home> {
        let filled = self.steps.iter().flat_map(|step| &step.outputs).min();
        let mut homes = vec![Home::Anywhere; filled.copied().unwrap_or(self.reads.len())];
        let mut note = |source: &Source, home: Home| {
            if let Source::Slot(slot) = *source
                && let Some(known) = homes.get_mut(slot)
            {
                *known = known.and(&home);
            }
        };
        self.outputs.iter().for_each(|(_, source)| note(source, Home::Host));
        for step in &self.steps {
            for (at, source) in step.inputs.iter().enumerate() {
                let home = match &step.action {
                    Action::Upload(gpu) => Home::Gpu(gpu.clone()),
                    Action::Control(flow) => flow.home(at),
                    _ if step.reads_only_the_shape(at) => Home::Anywhere,
                    _ => Home::Host,
                };
                note(source, home);
            }
        }
        homes
    }
}

impl super::Flow {
    /// That of an input of its step. Only a branch takes what it captures on a GPU.
    pub(super) fn home(&self, input: usize) -> Home {
        let body = self.bodies.iter().find(|body| body.captures.contains(&input));
        let home = body.filter(|_| matches!(self.kind, Kind::If)).and_then(|body| {
            body.plan.as_ref().ok()?.homes.get(input - body.captures.start).cloned()
        });
        home.unwrap_or(Home::Host)
    }
}

/// What the nodes of a graph have to do with shapes and indices.
pub(super) struct Arithmetic {
    /// For each value: whether shapes and constants alone decide it.
    from_shapes: Vec<bool>,
    /// Whether the host would have to wait for it if it were computed on a GPU.
    is_wanted: Vec<bool>,
}

impl Arithmetic {
    pub(super) fn of(flat: &Flat, default: Device) -> Self {
        let none = vec![false; flat.values.len()];
        let mut this = Self { from_shapes: none.clone(), is_wanted: none };
        for node in flat.nodes.iter().filter(|node| node.is_plain()) {
            let is_constant = |value: ValueId| flat.values[value].constant.is_some();
            // What follows from constants alone and is not folded is a weight.
            let is_from_shapes = read(node).all(|it| this.from_shapes[it] || is_constant(it))
                && !node.inputs.iter().flatten().all(|&value| is_constant(value));
            node.outputs.iter().for_each(|&value| this.from_shapes[value] = is_from_shapes);
        }
        for node in flat.nodes.iter().rev() {
            let operator = &node.spec.operator;
            let is_on_host = node.device.unwrap_or(default) == Device::Cpu
                || operator.kernel(abi::DEVICE_CUDA).is_none()
                || this.suits_the_host(flat, node);
            for (at, input) in node.inputs.iter().enumerate() {
                let is_read_there = match &node.control {
                    Some(_) => true,
                    None if operator.input(at).has(abi::PORT_SHAPE_ONLY) => false,
                    None => is_on_host || operator.input(at).has(abi::PORT_HOST),
                };
                input.inspect(|&value| this.is_wanted[value] |= is_read_there);
            }
        }
        this
    }

    pub(super) fn is_on_shapes(&self, node: &FlatNode) -> bool {
        node.outputs.first().is_some_and(|&value| self.from_shapes[value])
    }

    /// Whether a node should stay on the host if its inputs are there.
    pub(super) fn suits_the_host(&self, flat: &Flat, node: &FlatNode) -> bool {
        let is_wanted = node.outputs.iter().any(|&value| self.is_wanted[value]);
        let reasons = [self.is_on_shapes(node), gives_indices(flat, node), is_wanted];
        node.is_plain() && reasons.into_iter().filter(|&holds| holds).count() >= 2
    }
}

/// The values whose elements a node reads.
pub(super) fn read(node: &FlatNode) -> impl Iterator<Item = ValueId> {
    let is_read = |at| !node.spec.operator.input(at).has(abi::PORT_SHAPE_ONLY);
    node.inputs.iter().enumerate().filter_map(move |(at, input)| input.filter(|_| is_read(at)))
}

/// Whether its outputs have the types of sizes, indices and masks.
pub(super) fn gives_indices(flat: &Flat, node: &FlatNode) -> bool {
    let mut types = node.outputs.iter().map(|&value| flat.values[value].dtype);
    types.all(|dtype| matches!(dtype, Some(DType::I64 | DType::I32 | DType::Bool)))
}
