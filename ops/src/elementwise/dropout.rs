//! `Dropout`, which outside training passes its input on.

use opweave_plugin::{Attr, Call, DType, Kernel, Node, Operator, Port, Result, ensure};
use rand_mt::Mt;

use crate::support::number::FLOATS;
use crate::support::{check_scalar, infer_like_input, wide};

const BOOL_MASK_SINCE: i64 = 10;
const TRAINING_SINCE: i64 = 12;

pub(super) fn operators() -> [Operator; 2] {
    let ratio = "The share of elements to drop in training. Without it, a half.";
    let training = "Whether to drop elements, and scale up the others.";
    let seed =
        "Makes the first run drop what NumPy's `RandomState(seed)` picks. Later runs differ.";
    let operator = || {
        Operator::new("", "Dropout")
            .doc("Passes a tensor on, or in training replaces some elements by zero.")
            .never_blocks()
            .predictable()
            .input(Port::new("data").doc("A tensor of any shape.").types(FLOATS))
            .output(Port::new("output").doc("The result.").types(FLOATS).view())
            .output(Port::new("mask").doc("Which elements were kept.").optional())
            .infer(infer)
            .cpu(Dropout::new)
    };
    [
        operator()
            .pure()
            .opsets(7..TRAINING_SINCE)
            .attr(Attr::new::<Option<f32>>("ratio").doc(ratio)),
        (operator().random().opsets(TRAINING_SINCE..))
            .input(Port::new("ratio").doc(ratio).types(FLOATS).optional())
            .input(Port::new("training_mode").doc(training).types(&[DType::Bool]).optional())
            .attr(Attr::new::<Option<i64>>("seed").doc(seed)),
    ]
}

fn infer(node: &Node<'_>) -> Result<()> {
    check_scalar(node, 1, "ratio")?;
    check_scalar(node, 2, "training_mode")?;
    if node.num_outputs() > 1 {
        let data = node.input(0)?;
        node.infer_output(1, Dropout::new(node)?.mask_type.or(data.dtype()), data.shape())?;
    }
    infer_like_input(node)
}

struct Dropout {
    /// Without one, the mask has the input's.
    mask_type: Option<DType>,
    seed: Option<i64>,
}

impl Dropout {
    fn new(node: &Node<'_>) -> Result<Self> {
        Ok(Self {
            mask_type: (node.opset() >= BOOL_MASK_SINCE).then_some(DType::Bool),
            seed: if node.opset() >= TRAINING_SINCE { node.attr("seed")? } else { None },
        })
    }

    /// Sets the first output, and fills `mask` with ones and zeros if it is not empty.
    fn drop_some(&self, call: &Call<'_>, ratio: f64, mask: &mut [f32]) -> Result<()> {
        ensure!(
            (0.0..1.0).contains(&ratio),
            "in training, `ratio` must be from 0 to below 1, not {ratio}"
        );
        let halves = |seed: u64| [seed as u32, (seed >> 32) as u32];
        let mut random = match (self.seed, call.run_seed()) {
            (None, _) => Mt::new_with_key(halves(call.seed())),
            (Some(own), 0) => Mt::new(own as u32),
            (Some(own), run) => Mt::new_with_key([halves(own as u64), halves(run)].concat()),
        };
        let (data, mut mask) = (wide::input::<f64>(call, 0)?, mask.iter_mut());
        wide::output(call, call.shape(0)?, |out| {
            for (out, x) in out.iter_mut().zip(data) {
                // The generator's usual fraction of 53 bits.
                let bits =
                    u64::from(random.next_u32() >> 5) << 26 | u64::from(random.next_u32() >> 6);
                let kept = f32::from(bits as f64 / (1_u64 << 53) as f64 >= ratio);
                *out = x * f64::from(kept) / (1.0 - ratio);
                *mask.next().unwrap_or(&mut 0.0) = kept;
            }
            Ok(())
        })
    }
}

impl Kernel for Dropout {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (data, has_mask) = (call.input(0)?, call.num_outputs() > 1);
        let mask = call.scratch(if has_mask { data.len() } else { 0 })?;
        let ratio = wide::scalar(call, 1, "ratio")?.unwrap_or(0.5);
        if wide::scalar::<i64>(call, 2, "training_mode")? == Some(1) && ratio != 0.0 {
            self.drop_some(call, ratio, mask)?;
        } else {
            mask.fill(1.0);
            call.forward(0, 0)?;
        }
        match has_mask {
            true => {
                wide::write(call, 1, self.mask_type.unwrap_or(data.dtype()), data.shape(), mask)
            }
            false => Ok(()),
        }
    }
}
