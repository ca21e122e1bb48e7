//! `LRN`, local response normalisation.

use opweave_plugin::{Attr, Call, Dim, Kernel, Node, Operator, Port, Result, ensure};

use super::batch::channels;
use crate::support::cpu::Cpu;
use crate::support::number::{Convert, FLOATS, Number};
use crate::support::wide::{self, with_float};
use crate::support::{infer_like_input, known_shape, onnx, shape};

pub(super) fn operator() -> Operator {
    let doc = "Divides each element by (`bias` + `alpha` · s / `size`) to the power `beta`, where s \
               is the sum of squares over the nearest channels.";
    let number =
        |name, default: f32| Attr::new::<f64>(name).doc("See the formula.").default(default);
    onnx("LRN", doc)
        .costly()
        .input(Port::new("X").doc("A batch, channels and spatial axes.").types(FLOATS))
        .output(Port::new("Y").doc("The result, in the same type and shape.").types(FLOATS))
        .attr(number("alpha", 1e-4))
        .attr(number("beta", 0.75))
        .attr(number("bias", 1.0))
        .attr(Attr::new::<i64>("size").doc("How many channels a sum spans."))
        .infer(|node| known_shape(node, 0).map_or(Ok(()), check).and(infer_like_input(node)))
        .cpu(Lrn::new)
}

fn check(x: &[Dim]) -> Result<()> {
    ensure!(x.len() >= 2, "{x:?} is not a batch, channels and spatial axes");
    Ok(())
}

struct Lrn {
    alpha: f64,
    beta: f64,
    bias: f64,
    size: usize,
}

impl Lrn {
    fn new(node: &Node<'_>) -> Result<Self> {
        let [alpha, beta, bias] = ["alpha", "beta", "bias"].map(|name| node.attr(name));
        let size: i64 = node.attr("size")?;
        ensure!(size > 0, "`size` must be positive, not {size}");
        Ok(Self { alpha: alpha?, beta: beta?, bias: bias?, size: size as usize })
    }

    fn divisor(&self, squares: f64) -> f64 {
        let base = self.bias + self.alpha / self.size as f64 * squares;
        // Nearly every model has the default, for which two roots are much quicker than a power.
        if self.beta == 0.75 { (base * base.sqrt()).sqrt() } else { base.powf(self.beta) }
    }

    fn normalise<T: Number>(&self, call: &Call<'_>, shape: &[usize]) -> Result<()> {
        let (x, (channels, len)) = (wide::input::<T>(call, 0)?, channels(shape));
        let fill_plane = |plane: usize, out: &mut [T]| {
            let channel = plane % channels;
            let first = plane - channel.min((self.size - 1) / 2);
            let last = plane + (channels - 1 - channel).min(self.size / 2);
            out.fill(T::default());
            for near in x[first * len..(last + 1) * len].chunks_exact(len) {
                out.iter_mut().zip(near).for_each(|(sum, &x)| *sum = sum.add(x.mul(x)));
            }
            for (out, x) in out.iter_mut().zip(&x[plane * len..]) {
                *out = (x.cast::<f64>() / self.divisor(out.cast())).cast();
            }
        };
        wide::output(call, shape, |out| {
            Cpu::of(call).split(out, len, 64, &|start, out| {
                (start / len..)
                    .zip(out.chunks_exact_mut(len))
                    .for_each(|(i, out)| fill_plane(i, out));
                Ok(())
            })
        })
    }
}

impl Kernel for Lrn {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let shape = call.shape(0)?;
        check(&shape::dims(shape))?;
        with_float!(call.dtype(0)?, T => self.normalise::<T>(call, shape))
    }
}
