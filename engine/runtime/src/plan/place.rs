//! Creates each node's kernel on a device, and adds the copies between devices.

use std::collections::HashMap;
use std::iter;
use std::sync::Arc;

use opweave_abi as abi;

use super::control::{Control, Flow, Kind};
use super::home::{self, Arithmetic, Home};
use super::{Action, Flat, FlatNode, HostWork, Plan, Recipe, Source, Step, ValueId};
use crate::base::{Device, Error, ErrorKind, Result, ensure, list};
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

/// Where the predictor's options want each output of the outermost graph.
pub(super) fn output_devices(flat: &Flat, settings: &PredictorSettings) -> Result<Vec<Device>> {
    let names = || flat.outputs.iter().map(|(name, _)| &**name);
    let matches = |pattern: &str, name: &str| {
        pattern.strip_suffix('*').map_or(pattern == name, |start| name.starts_with(start))
    };
    for pattern in settings.device_outputs.iter() {
        ensure!(
            names().any(|name| matches(pattern, name)),
            "`device_outputs` names `{pattern}`, but the graph's outputs are {}; a final `*` stands for any ending",
            list(names())
        );
    }
    let device = |(name, value): &(Arc<str>, ValueId)| {
        let stays = settings.device_outputs.iter().any(|pattern| matches(pattern, name));
        let device = if stays { settings.device } else { Device::Cpu };
        let refused =
            flat.values[*value].dtype.filter(|it| *it == DType::String || it.is_container());
        match refused.filter(|_| device != Device::Cpu) {
            Some(dtype) => {
                Err(Error::invalid(format!("output `{name}` is {dtype}, which cannot be on a GPU")))
            }
            None => Ok(device),
        }
    };
    flat.outputs.iter().map(device).collect()
}

/// Outputs beyond `output_devices` go to the host.
pub(super) fn place(
    mut flat: Flat,
    output_devices: &[Device],
    settings: &PredictorSettings,
    weights: &mut Weights,
    survives_fork: bool,
) -> Result<Plan> {
    let resources = &settings.resources;
    let is_on_gpu = |node: &FlatNode| node.device.unwrap_or(settings.device) != Device::Cpu;
    let arithmetic =
        flat.nodes.iter().any(is_on_gpu).then(|| Arithmetic::of(&flat, settings.device));
    let (nodes, outputs) = (std::mem::take(&mut flat.nodes), std::mem::take(&mut flat.outputs));
    let mut uses_left = vec![0_usize; flat.values.len()];
    let used = nodes.iter().flat_map(|node| node.inputs.iter().flatten());
    used.chain(outputs.iter().map(|(_, value)| value)).for_each(|&value| uses_left[value] += 1);

    let unused = flat.values.iter_mut().zip(&uses_left).filter(|(_, uses)| **uses == 0);
    unused.for_each(|(known, _)| known.constant = None);

    let devices = vec![Device::Cpu; flat.values.len()];
    let (steps, copies) = Default::default();
    let mut placer = Placer {
        settings,
        resources,
        flat,
        arithmetic,
        devices,
        steps,
        copies,
        weights,
        survives_fork,
    };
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
    let devices = output_devices.iter().copied().chain(iter::repeat(Device::Cpu));
    let outputs = (outputs.into_iter().zip(devices))
        .map(|((name, value), device)| Ok((name, placer.source(value, Some(device))?)));
    let outputs = outputs.collect::<Result<Vec<_>>>()?;
    Ok(Plan::of_steps(placer.steps, outputs, placer.devices.len()))
}

pub(super) fn report(plan: &Plan, device: Device) {
    tracing::debug!("built-in operators use the instruction set {}", opweave_ops::simd_in_use());
    let mut steps = plan.all_steps();
    steps.retain(|step| step.flow().is_none());
    let kernels = || steps.iter().filter_map(|step| Some((step.kernel()?, step.host_work)));
    let on_gpu = kernels().filter(|(kernel, _)| kernel.gpu().is_some()).count();
    if device == Device::Cpu && on_gpu == 0 {
        return;
    }
    let (copies, arithmetic) =
        (steps.len() - kernels().count(), kernels().flat_map(|it| it.1).count());
    let others = kernels().filter(|(kernel, work)| kernel.gpu().is_none() && work.is_none());
    tracing::info!(
        "nodes on the GPU: {on_gpu}; copies between devices: {copies}; nodes on the CPU for shapes, \
         indices and other integers: {arithmetic}; other nodes on the CPU: {}",
        list(others.map(|(kernel, _)| &kernel.name))
    );
}

struct Placer<'r> {
    settings: &'r PredictorSettings,
    resources: &'r Resources,
    flat: Flat,
    /// There is none for a graph that runs on the CPU alone.
    arithmetic: Option<Arithmetic>,
    /// For each slot.
    devices: Vec<Device>,
    steps: Vec<Step>,
    /// The slots of values' copies on other devices.
    copies: HashMap<(ValueId, Device), ValueId>,
    weights: &'r mut Weights,
    survives_fork: bool,
}

impl Placer<'_> {
    /// Values go into and out of a subgraph in host memory, except that a branch's floats stay on a GPU.
    fn control(&mut self, node: &FlatNode, Control { kind, subgraphs }: Control) -> Result<()> {
        let own = node.device.unwrap_or(self.settings.device);
        for &value in node.outputs.iter().filter(|_| matches!(kind, Kind::If)) {
            let known = &self.flat.values[value];
            if matches!(known.dtype, Some(DType::F32 | DType::F16 | DType::BF16)) && !is_tiny(known)
            {
                self.devices[value] = own;
            }
        }
        let devices: Vec<_> = node.outputs.iter().map(|&value| self.devices[value]).collect();
        let mut plan =
            |flat| place(flat, &devices, self.settings, self.weights, self.survives_fork);
        let bodies = subgraphs.into_iter().map(|it| it.plan(&mut plan)).collect::<Result<_>>()?;
        let spec = &node.spec;
        let flow = Flow { kind, origin: spec.operator.origin(spec.name.as_str()), bodies };
        let source = |(at, input): (usize, &Option<ValueId>)| {
            let Some(value) = *input else { return Ok(Source::Omitted) };
            let stays = match flow.home(at) {
                Home::Anywhere => true,
                Home::Gpu(gpu) => gpu.device() == self.devices[value],
                Home::Host => false,
            };
            self.source(value, (!stays).then_some(Device::Cpu))
        };
        let inputs = node.inputs.iter().enumerate().map(source).collect::<Result<_>>()?;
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
            match create(gpu.as_ref().filter(|_| !self.belongs_on_the_host(node))) {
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
        let host_work = self.host_work(node).filter(|_| kernel.gpu().is_none());
        let action = Action::Call(kernel, pooled);
        let step = Step::new(spec.name.clone(), action, inputs, node.outputs.clone());
        let (number, has_channels_last) = (node.number, node.has_channels_last);
        self.steps.push(Step {
            number,
            has_channels_last,
            recipe,
            is_light,
            fills_the_pool,
            host_work,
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

    /// Whether it computes with shapes or indices that are on the host, where its readers want the result.
    fn belongs_on_the_host(&self, node: &FlatNode) -> bool {
        let is_size = |&value: &ValueId| self.flat.values[value].dtype == Some(DType::I64);
        let suits = self.arithmetic.as_ref().is_some_and(|it| it.suits_the_host(&self.flat, node));
        (suits || self.is_light(node) && node.outputs.iter().all(is_size))
            && home::read(node).all(|value| self.devices[value] == Device::Cpu)
    }

    /// What a node on the CPU does for a GPU.
    fn host_work(&self, node: &FlatNode) -> Option<HostWork> {
        let (arithmetic, operator) = (self.arithmetic.as_ref()?, &node.spec.operator);
        (node.is_plain() && operator.is_predictable()).then_some(())?;
        if arithmetic.is_on_shapes(node) {
            return Some(HostWork::Shapes);
        }
        let is_brief = !operator.declares(abi::OPERATOR_HINT_COSTLY);
        (is_brief && home::gives_indices(&self.flat, node)).then_some(HostWork::Indices)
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
