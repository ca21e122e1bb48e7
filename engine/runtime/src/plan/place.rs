//! Creates each node's kernel on a device, and adds the copies between devices.

use std::collections::HashMap;
use std::sync::Arc;

use opweave_abi as abi;

use super::control::{Control, Flow};
use super::{Action, Flat, FlatNode, Plan, Recipe, Source, Step, ValueId};
use crate::base::{Device, ErrorKind, Result, list};
use crate::operator::PortInfo;
use crate::operator::Resources;
use crate::operator::host::{Kernel, Known, PredictorSettings, SharedBlocks};
use crate::tensor::memory::Reservation;
use crate::tensor::{DType, Identity, Tensor};

/// A tensor of at most this many elements is taken for a shape or a scalar.
const TINY: i64 = 64;
/// An operator that can use every thread keeps one thread busy for each this many of its weights.
const WEIGHTS_PER_THREAD: usize = 32 * 1024;

/// What the nodes of a graph and of its subgraphs share of the constants.
#[derive(Default)]
pub(super) struct Weights {
    /// Those that runs will read.
    placed: HashMap<(Identity, Device), Tensor>,
    packed: SharedBlocks,
    reservations: Vec<Reservation>,
}

impl Weights {
    pub(super) fn into_reservations(self) -> Vec<Reservation> {
        self.reservations
    }
}

pub(super) fn place(
    mut flat: Flat,
    settings: &PredictorSettings,
    weights: &mut Weights,
    survives_fork: bool,
) -> Result<Plan> {
    let resources = &settings.resources;
    let (nodes, outputs) = (std::mem::take(&mut flat.nodes), std::mem::take(&mut flat.outputs));
    let mut uses_left = vec![0_usize; flat.values.len()];
    let used = nodes.iter().flat_map(|node| node.inputs.iter().flatten());
    used.chain(outputs.iter().map(|(_, value)| value)).for_each(|&value| uses_left[value] += 1);

    let unused = flat.values.iter_mut().zip(&uses_left).filter(|(_, uses)| **uses == 0);
    unused.for_each(|(known, _)| known.constant = None);

    let devices = vec![Device::Cpu; flat.values.len()];
    let (steps, copies) = Default::default();
    let mut placer =
        Placer { settings, resources, flat, devices, steps, copies, weights, survives_fork };
    for mut node in nodes {
        let placed = match node.control.take() {
            Some(control) => placer.control(&node, *control),
            None => placer.node(&node),
        };
        placed.map_err(|error| node.spec.blame(error))?;
        // A weight that every reader has packed and released is freed before the next is packed.
        let spent = node.inputs.iter().flatten().filter_map(|&value| {
            uses_left[value] -= 1;
            placer.flat.values[value].constant.take_if(|_| uses_left[value] == 0)
        });
        placer.weights.packed.recycle(spent);
    }
    let outputs = outputs
        .into_iter()
        .map(|(name, value)| Ok((name, placer.source(value, Some(Device::Cpu))?)));
    let outputs = outputs.collect::<Result<Vec<_>>>()?;
    Ok(Plan::of_steps(placer.steps, outputs, placer.devices.len()))
}

pub(super) fn report(plan: &Plan, device: Device) {
    tracing::debug!("built-in operators use the instruction set {}", opweave_ops::simd_in_use());
    let mut steps = plan.all_steps();
    steps.retain(|step| step.flow().is_none());
    let (on_gpu, on_cpu): (Vec<_>, Vec<_>) =
        steps.iter().filter_map(|step| step.kernel()).partition(|kernel| kernel.gpu().is_some());
    if device == Device::Cpu && on_gpu.is_empty() {
        return;
    }
    let (copies, on_gpu) = (steps.len() - on_gpu.len() - on_cpu.len(), on_gpu.len());
    let on_cpu = list(on_cpu.iter().map(|kernel| &kernel.name));
    tracing::info!("{on_gpu} nodes run on the GPU, with {copies} copies; on the CPU: {on_cpu}");
}

struct Placer<'r> {
    settings: &'r PredictorSettings,
    resources: &'r Resources,
    flat: Flat,
    /// For each slot.
    devices: Vec<Device>,
    steps: Vec<Step>,
    /// The slots of values' copies on other devices.
    copies: HashMap<(ValueId, Device), ValueId>,
    weights: &'r mut Weights,
    survives_fork: bool,
}

impl Placer<'_> {
    /// Values go into and out of a subgraph in host memory.
    fn control(&mut self, node: &FlatNode, Control { kind, subgraphs }: Control) -> Result<()> {
        let mut plan = |flat| place(flat, self.settings, self.weights, self.survives_fork);
        let bodies = subgraphs.into_iter().map(|it| it.plan(&mut plan)).collect::<Result<_>>()?;
        let source = |input: &Option<ValueId>| {
            input.map_or(Ok(Source::Omitted), |value| self.source(value, Some(Device::Cpu)))
        };
        let (spec, inputs) = (&node.spec, node.inputs.iter().map(source).collect::<Result<_>>()?);
        let flow = Flow { kind, origin: spec.operator.origin(spec.name.as_str()), bodies };
        let action = Action::Control(Arc::new(flow));
        let step = Step::new(spec.name.clone(), action, inputs, node.outputs.clone());
        self.steps.push(Step { number: node.number, ..step });
        Ok(())
    }

    fn node(&mut self, node: &FlatNode) -> Result<()> {
        let (spec, operator) = (&node.spec, &node.spec.operator);
        let known = self.flat.known_inputs(node);
        let create =
            |gpu| Kernel::create(spec, self.settings, &known, gpu, Some(&self.weights.packed));
        let gpu = self.resources.gpus.get(node.device.unwrap_or(self.settings.device))?;
        let (mut kernel, released) =
            match create(gpu.as_ref().filter(|_| !self.is_shape_arithmetic(node))) {
                Err(error)
                    if error.kind() == ErrorKind::Unsupported
                        && gpu.is_some()
                        && operator.kernel(abi::DEVICE_CPU).is_some() =>
                {
                    tracing::debug!("node `{}` runs on the CPU: {}", spec.name, error.message());
                    create(None)
                }
                created => created,
            }?;
        let outputs = node.outputs[..spec.num_outputs].iter().map(|&at| &self.flat.values[at]);
        if operator.has_unproven_inference() && self.resources.checks_inference {
            kernel.expect(&known, outputs.clone());
        }
        let needs_recipe = self.survives_fork && operator.info.plugin.is_some();
        let recipe = needs_recipe.then(|| Arc::new(Recipe::new(spec, &known, outputs, &released)));
        let kernel = Arc::new(kernel);
        let device_at =
            |port: &PortInfo| if kernel.is_on_host(port) { Device::Cpu } else { kernel.device() };

        let mut inputs = Vec::new();
        for (position, input) in node.inputs.iter().enumerate() {
            let port = operator.input(position);
            let place = (!port.has(abi::PORT_SHAPE_ONLY)).then(|| device_at(port));
            let is_unread =
                (place.is_none() || released.contains(&position)) && !port.has(abi::PORT_MUTATED);
            inputs.push(match input.map(|value| (value, &self.flat.values[value].constant)) {
                None => Source::Omitted,
                Some((_, Some(constant))) if is_unread => Source::Constant(constant.released()),
                Some((value, _)) => self.source(value, place)?,
            });
        }
        let mutated =
            (0..inputs.len()).filter(|&at| node.inputs[at].is_some()).map(|at| operator.input(at));
        let ports = (0..spec.num_outputs).map(|at| operator.output(at));
        for (port, &value) in
            ports.chain(mutated.filter(|port| port.has(abi::PORT_MUTATED))).zip(&node.outputs)
        {
            self.devices[value] = device_at(port);
        }

        let pooled = kernel.new_pooled_states(&self.resources.reaper);
        let only_enqueues = kernel.gpu().is_some() && operator.is_predictable();
        let is_light = only_enqueues || self.is_light(node);
        let fills_the_pool = kernel.gpu().is_none() && self.fills_the_pool(node);
        let action = Action::Call(kernel, pooled);
        let step = Step::new(spec.name.clone(), action, inputs, node.outputs.clone());
        let (number, has_channels_last) = (node.number, node.has_channels_last);
        self.steps.push(Step {
            number,
            has_channels_last,
            recipe,
            is_light,
            fills_the_pool,
            ..step
        });
        Ok(())
    }

    /// Where to find a value on a device, or wherever it is.
    fn source(&mut self, value: ValueId, device: Option<Device>) -> Result<Source> {
        let device = device.unwrap_or(self.devices[value]);
        if let Some(constant) = self.flat.values[value].constant.clone() {
            return self.constant(&constant, device).map(Source::Constant);
        }
        if let Some(&copy) = self.copies.get(&(value, device)) {
            return Ok(Source::Slot(copy));
        }
        let gpus = &self.resources.gpus;
        let (name, action) = match (gpus.get(self.devices[value])?, gpus.get(device)?) {
            (None, Some(to)) => ("upload", Action::Upload(to)),
            (Some(from), None) => ("download", Action::Download(from)),
            (Some(from), Some(to)) if !Arc::ptr_eq(&from, &to) => {
                ("transfer", Action::Transfer(from, to))
            }
            _ => return Ok(Source::Slot(value)),
        };
        let (copy, is_light) = (self.devices.len(), !matches!(action, Action::Download(_)));
        self.devices.push(device);
        self.copies.insert((value, device), copy);
        let step = Step::new(name.into(), action, vec![Source::Slot(value)], vec![copy]);
        self.steps.push(Step { is_light, ..step });
        Ok(Source::Slot(copy))
    }

    /// A constant on a device, where it is put once for all nodes and all clones.
    fn constant(&mut self, constant: &Tensor, device: Device) -> Result<Tensor> {
        let key = (constant.identity(), device);
        if let Some(known) = self.weights.placed.get(&key) {
            return Ok(known.clone());
        }
        let placed = match self.resources.gpus.get(device)? {
            Some(gpu) => gpu.upload_weight(constant)?,
            None => constant.clone(),
        };
        if !placed.is_pooled() && !placed.dtype().is_container() {
            self.weights.reservations.push(self.resources.host.reserve(placed.raw()?.len())?);
        }
        self.weights.placed.insert(key, placed.clone());
        Ok(placed)
    }

    /// Whether it only computes something tiny from something tiny.
    fn is_light(&self, node: &FlatNode) -> bool {
        let operator = &node.spec.operator;
        let is_tiny = |&value: &ValueId| is_tiny(&self.flat.values[value]);
        let mut inputs = node.inputs.iter().enumerate();
        operator.is_predictable()
            && node.outputs.iter().all(is_tiny)
            && inputs.all(|(at, input)| {
                operator.input(at).has(abi::PORT_SHAPE_ONLY) || input.iter().all(is_tiny)
            })
    }

    /// Whether it keeps the whole compute pool busy by itself.
    fn fills_the_pool(&self, node: &FlatNode) -> bool {
        let (operator, pool_threads) = (&node.spec.operator, self.resources.pool_threads);
        let inputs = node.inputs.iter().flatten();
        let mut weights = inputs.filter_map(|&value| self.flat.values[value].constant.as_ref());
        operator.is_predictable()
            && operator.declares(abi::OPERATOR_HINT_USES_EVERY_THREAD)
            && self.settings.threads >= pool_threads
            && weights.any(|weights| weights.len() >= pool_threads * WEIGHTS_PER_THREAD)
    }

    /// Whether it computes with shapes that are on the host, where its readers will want the result.
    fn is_shape_arithmetic(&self, node: &FlatNode) -> bool {
        self.is_light(node)
            && node.outputs.iter().all(|&value| self.flat.values[value].dtype == Some(DType::I64))
            && node.inputs.iter().flatten().all(|&value| self.devices[value] == Device::Cpu)
    }
}

fn is_tiny(known: &Known) -> bool {
    let count = |count: i64, &size: &i64| count.checked_mul(size).filter(|_| size >= 0);
    known
        .shape
        .as_ref()
        .and_then(|shape| shape.iter().try_fold(1, count))
        .is_some_and(|count| count <= TINY)
}
