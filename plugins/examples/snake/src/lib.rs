//! Snake, an activation for periodic signals with a learnt frequency for each channel, and its
//! gradients. `train.py` trains a network through them.

use opweave_plugin::{
    Call, DType, Element, Example, Node, Operator, Port, Result, ensure, export_plugin,
};

export_plugin!("snake", [snake, snake_grad]);

/// `f64` is there for `torch.autograd.gradcheck`.
fn port(name: &str) -> Port {
    Port::new(name).types(&[DType::F32, DType::F64])
}

fn snake() -> Operator {
    let example = Example::new().input([0.0_f32, 1.0]).input([2.0_f32, 1.0]);
    Operator::new("snake", "Snake")
        .doc("x + sin²(αx) / α, with an α for each element of the last axis")
        .input(port("x"))
        .input(port("alpha").rank(1))
        .output(port("y"))
        .backward("SnakeGrad")
        .example(example.output([0.0_f32, 1.708_073_4]))
        .pure()
        .never_blocks()
        .infer(|node| like_inputs(node, 1))
        .cpu(|_| {
            Ok(|call: &Call| match call.dtype(0)? {
                DType::F32 => forward(call, |y| y as f32),
                _ => forward(call, |y| y),
            })
        })
}

fn snake_grad() -> Operator {
    Operator::new("snake", "SnakeGrad")
        .doc("The gradients of Snake")
        .input(port("x"))
        .input(port("alpha").rank(1))
        .input(port("y").shape_only())
        .input(port("y_grad"))
        .output(port("x_grad"))
        .output(port("alpha_grad").rank(1))
        .pure()
        .never_blocks()
        .infer(|node| like_inputs(node, 2))
        .cpu(|_| {
            Ok(|call: &Call| match call.dtype(0)? {
                DType::F32 => backward(call, |gradient| gradient as f32),
                _ => backward(call, |gradient| gradient),
            })
        })
}

/// Each of the first outputs has the type and shape of the input at its position.
fn like_inputs(node: &Node, count: usize) -> Result<()> {
    (0..count).try_for_each(|at| {
        let input = node.input(at)?;
        node.infer_output(at, input.dtype(), input.shape())
    })
}

/// Each element of `x`, with its channel and its α.
fn elements<'c, T: Element + Into<f64>>(
    call: &'c Call,
) -> Result<impl Iterator<Item = (f64, usize, f64)> + 'c> {
    let (x, alphas) = (call.input(0)?, call.input(1)?.data::<T>()?);
    let (shape, channels) = (x.shape(), alphas.len());
    ensure!(shape.last() == Some(&channels), "x is {shape:?}, but alpha has {channels} elements");
    ensure!(alphas.iter().all(|&alpha| alpha.into() != 0.0), "alpha must not be 0");
    let pairs = x.data::<T>()?.iter().zip(alphas.iter().enumerate().cycle());
    Ok(pairs.map(|(&x, (channel, &alpha))| (x.into(), channel, alpha.into())))
}

fn forward<T: Element + Into<f64>>(call: &Call, round: fn(f64) -> T) -> Result<()> {
    for ((x, _, alpha), y) in elements::<T>(call)?.zip(call.output(0, call.shape(0)?)?) {
        *y = round(x + (alpha * x).sin().powi(2) / alpha);
    }
    Ok(())
}

fn backward<T: Element + Into<f64>>(call: &Call, round: fn(f64) -> T) -> Result<()> {
    ensure!(call.shape(3)? == call.shape(0)?, "y_grad must have the shape of x");
    let grads = call.input(3)?.data::<T>()?.iter().zip(call.output(0, call.shape(0)?)?);
    let mut sums = vec![0.0; call.shape(1)?[0]];
    for ((x, channel, alpha), (&y_grad, x_grad)) in elements::<T>(call)?.zip(grads) {
        let (y_grad, (sin, cos)) = (y_grad.into(), (alpha * x).sin_cos());
        *x_grad = round(y_grad * (1.0 + 2.0 * sin * cos));
        sums[channel] += y_grad * sin * (2.0 * x * cos - sin / alpha) / alpha;
    }
    for (alpha_grad, sum) in call.output(1, call.shape(1)?)?.iter_mut().zip(sums) {
        *alpha_grad = round(sum);
    }
    Ok(())
}
