//! Predictors, and what they say of their inputs and outputs.

use std::ffi::{CString, c_char};
use std::ptr;
use std::sync::Arc;

use opweave_abi::{self as abi, DataType as OpweaveDataType};
use opweave_plugin::__private::dtype_to_abi;
use runtime::scheduler::Result;
use runtime::{Dim, Graph, Predictor, PredictorOptions, ValueInfo};

use crate::boundary::{array, c_string, create, free, misuse, os_text, required, store, utf8};
use crate::engine::{Shared, named_device};
use crate::{OpweaveEngine, OpweaveError, options};

/// A planned graph. Many threads may run it at once. It keeps its engine alive.
pub struct OpweavePredictor {
    pub(crate) predictor: Predictor,
    inputs: Arc<[Described]>,
    outputs: Arc<[Described]>,
    /// Last, so that the engine ends after its predictors.
    pub(crate) shared: Arc<Shared>,
}

/// How a predictor is made.
#[repr(C)]
pub struct OpweavePredictorOptions {
    /// The size of this struct.
    pub size: usize,
    /// How many threads one operator may keep busy; 0 means `OPWEAVE_MATH_THREADS`.
    pub math_threads: usize,
    /// Where its nodes run: "cpu", "cuda" or "cuda:N"; null means `OPWEAVE_DEVICE`.
    pub device: *const c_char,
    /// What the seeds that operators see are derived from.
    pub seed: u64,
    /// The names of the outputs that stay on that device. One that ends in `*` stands for all that start so.
    pub device_outputs: *const *const c_char,
    /// How many.
    pub num_device_outputs: usize,
}

/// What is known of an input or an output before any run. Later versions may add fields.
#[repr(C)]
pub struct OpweaveValueInfo {
    /// Its name.
    pub name: *const c_char,
    /// Its element type, or zeros if that is unknown.
    pub dtype: OpweaveDataType,
    /// Its rank, or -1 if that is unknown.
    pub ndim: i32,
    /// The size of each axis, or -1 if that is not fixed.
    pub shape: *const i64,
    /// The name of each axis' size, such as "batch", or null. Sizes of one name are equal.
    pub size_names: *const *const c_char,
    /// What a container holds, from the outside in: for a sequence its items' type, and for a map its
    /// keys' and its values'. A sequence of maps thus has three.
    pub item_types: *const OpweaveDataType,
    /// How many those are; 0 if they are not known.
    pub num_item_types: i32,
    /// 1 if it may be none, and else 0. A run may leave out such an input.
    pub is_optional: i32,
}

/// A description, and what it points at.
struct Described {
    info: OpweaveValueInfo,
    _owned: (CString, Vec<i64>, Vec<Option<CString>>, Vec<*const c_char>),
    _item_types: Vec<OpweaveDataType>,
}

// SAFETY: it points only at what it owns, and never changes.
unsafe impl Send for Described {}
// SAFETY: as above.
unsafe impl Sync for Described {}

impl Described {
    fn new(ValueInfo { name, dtype, shape, item_types, is_optional, .. }: &ValueInfo) -> Self {
        let (dims, types) = (shape.as_deref(), item_types.iter().copied().map(dtype_to_abi));
        let item_types: Vec<_> = types.collect();
        let split = |dim: &Dim| match dim {
            Dim::Fixed(size) => (*size as i64, None),
            Dim::Named(name) => (-1, Some(c_string(name))),
            _ => (-1, None),
        };
        let (shape, names): (Vec<_>, Vec<_>) = dims.unwrap_or_default().iter().map(split).unzip();
        let pointer = |name: &Option<CString>| name.as_ref().map_or(ptr::null(), |n| n.as_ptr());
        let (name, pointers) = (c_string(name), names.iter().map(pointer).collect::<Vec<_>>());
        let info = OpweaveValueInfo {
            name: name.as_ptr(),
            dtype: dtype.map_or(abi::Tensor::ABSENT.dtype, dtype_to_abi),
            ndim: dims.map_or(-1, |dims| dims.len() as i32),
            shape: shape.as_ptr(),
            size_names: pointers.as_ptr(),
            item_types: item_types.as_ptr(),
            num_item_types: item_types.len() as i32,
            is_optional: i32::from(*is_optional),
        };
        Self { info, _owned: (name, shape, names, pointers), _item_types: item_types }
    }
}

fn describe(values: &[Described], index: usize) -> Result<*const OpweaveValueInfo> {
    let beyond = || misuse(format_args!("`index` is {index}, but must be below {}", values.len()));
    Ok(&values.get(index).ok_or_else(beyond)?.info)
}

/// Reads and plans an ONNX model (.onnx) or a pipeline (.toml), from a file or an `hf://` path. An
/// engine's first predictor loads the plugins of `CUSTOM_OP_PATH`; a graph never loads any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_predictor_new(
    engine: *mut OpweaveEngine,
    graph: *const c_char,
    options: *const OpweavePredictorOptions,
    out: *mut *mut OpweavePredictor,
) -> *mut OpweaveError {
    let make = || {
        // SAFETY: the contract.
        let (OpweaveEngine(shared), graph, given) = unsafe {
            (required(engine, "engine")?, os_text(graph, "graph")?, options::read(options)?)
        };
        let mut options = PredictorOptions::default();
        options.math_threads = Some(given.math_threads).filter(|&threads| threads > 0);
        // SAFETY: the contract.
        options.device = unsafe { named_device(given.device) }?;
        options.seed = given.seed;
        // SAFETY: the contract.
        unsafe {
            for &name in array(given.device_outputs, given.num_device_outputs, "device_outputs")? {
                options.device_outputs.push(utf8(name, "a device output")?.into());
            }
        }
        // SAFETY: the contract.
        unsafe { shared.load_custom_op_path() }?;
        let predictor = shared.engine.predictor_with(Graph::load(graph)?, &options)?;
        let (inputs, outputs) = (predictor.inputs().iter(), predictor.outputs().iter());
        Ok(OpweavePredictor {
            inputs: inputs.map(|input| Described::new(&input.into())).collect(),
            outputs: outputs.map(Described::new).collect(),
            predictor,
            shared: shared.clone(),
        })
    };
    // SAFETY: the contract.
    unsafe { create(out, make) }
}

/// Makes a predictor that shares the plan and the weights, and has its own ordered operator state,
/// which starts anew.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_predictor_clone(
    predictor: *const OpweavePredictor,
    out: *mut *mut OpweavePredictor,
) -> *mut OpweaveError {
    let clone = |original: &OpweavePredictor| OpweavePredictor {
        predictor: original.predictor.clone(),
        inputs: original.inputs.clone(),
        outputs: original.outputs.clone(),
        shared: original.shared.clone(),
    };
    // SAFETY: the contract.
    unsafe { create(out, || required(predictor, "predictor").map(clone)) }
}

/// Returns how many inputs a run must be given unless they may be none, or 0 for null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_predictor_num_inputs(predictor: *const OpweavePredictor) -> usize {
    // SAFETY: the contract.
    unsafe { predictor.as_ref() }.map_or(0, |predictor| predictor.inputs.len())
}

/// Returns how many outputs a run gives, or 0 for null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_predictor_num_outputs(
    predictor: *const OpweavePredictor,
) -> usize {
    // SAFETY: the contract.
    unsafe { predictor.as_ref() }.map_or(0, |predictor| predictor.outputs.len())
}

/// Describes an input. The description lives as long as the predictor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_predictor_input(
    predictor: *const OpweavePredictor,
    index: usize,
    out: *mut *const OpweaveValueInfo,
) -> *mut OpweaveError {
    // SAFETY: the contract.
    unsafe { store(out, || describe(&required(predictor, "predictor")?.inputs, index)) }
}

/// Describes an output, as far as it can be inferred. The description lives as long as the predictor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_predictor_output(
    predictor: *const OpweavePredictor,
    index: usize,
    out: *mut *const OpweaveValueInfo,
) -> *mut OpweaveError {
    // SAFETY: the contract.
    unsafe { store(out, || describe(&required(predictor, "predictor")?.outputs, index)) }
}

/// Frees a predictor; null is allowed. Runs with a callback go on, and outputs stay valid. If nothing
/// else keeps its engine alive, that ends as `opweave_engine_free` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_predictor_free(predictor: *mut OpweavePredictor) {
    // SAFETY: the contract.
    unsafe { free(predictor) }
}
