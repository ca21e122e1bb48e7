//! `Col2Im`.

use opweave_plugin::{Array, Call, Dim, Example, Node, Operator, Port, Result, ensure};

use super::conv_transpose::add_tap;
use super::window::{self, Window};
use crate::linalg::product::with_factor;
use crate::support::cpu::Cpu;
use crate::support::list::{ListSource, list_port};
use crate::support::number::{NUMBERS, Number};
use crate::support::shape::{self, Dims};
use crate::support::{known_shape, onnx, wide};

const LISTS: [ListSource; 2] = [ListSource::Input(1), ListSource::Input(2)];

pub(super) fn operator() -> Operator {
    let doc = "Adds overlapping windows together into images, as PyTorch's `fold` does.";
    let input = "A batch, the taps of each channel, and the windows.";
    let example = Example::new().input(Array::new([1, 2, 2], [1, 2, 3, 4])).input([3_i64]);
    window::declare_distances(onnx("Col2Im", doc), true)
        .opsets(18..)
        .input(Port::new("input").doc(input).types(NUMBERS).rank(3))
        .input(list_port("image_shape", "The spatial sizes of the output.").rank(1))
        .input(list_port("block_shape", "The taps of a window on each spatial axis.").rank(1))
        .output(Port::new("output").doc("A batch, channels and spatial axes.").types(NUMBERS))
        .example(example.input([2_i64]).output(Array::new([1, 1, 3], [1, 5, 4])))
        .infer(infer)
        .cpu(|node| {
            let window = Window::explicit(node, None, true)?;
            Ok(move |call: &Call<'_>| with_factor!(call.dtype(0)?, T => run::<T>(call, &window)))
        })
}

fn folded(window: &Window, input: &[Dim], image: &[Dim], block: &[Dim]) -> Result<Dims> {
    ensure!(input.len() == 3, "{input:?} is not a batch, taps and windows");
    ensure!(
        image.len() == block.len(),
        "the block {block:?} and the image {image:?} differ in rank"
    );
    shape::check_rank(image.len() + 2)?;
    let mut shape: Dims = [input[0], Dim::UNKNOWN].iter().chain(image).copied().collect();
    let windows = shape::product(&window.shape(&shape, 1.into(), block)?[2..])?;
    let fits = shape::unify(windows, input[2]).is_some();
    ensure!(fits, "the image has {windows:?} windows, but the input is {input:?}");
    if let Some((rows, taps @ 1..)) = input[1].size().zip(shape::count(block)?) {
        ensure!(rows % taps == 0, "{input:?} does not have {taps} taps for each channel");
        shape[1] = (rows / taps).into();
    }
    shape::count(&shape).map(|_| shape)
}

fn infer(node: &Node<'_>) -> Result<()> {
    let [image, block] = LISTS.map(|list| list.infer(node)?.shape());
    let input = known_shape(node, 0).unwrap_or(&[Dim::UNKNOWN; 3]);
    let window = Window::explicit(node, None, true)?;
    let shape = image?.zip(block?).map(|(image, block)| folded(&window, input, &image, &block));
    node.infer_output(0, node.input(0)?.dtype(), shape.transpose()?.as_deref())
}

fn run<T: Number>(call: &Call<'_>, window: &Window) -> Result<()> {
    let [image, block] = LISTS.map(|list| list.read(call)?.shape());
    let (image, block) = (image?.unwrap_or_default(), block?.unwrap_or_default());
    let shape = shape::sizes(&folded(window, &shape::dims(call.shape(0)?), &image, &block)?)?;
    let (x, slides) = (wide::input::<T>(call, 0)?, window.slides(&shape, &shape::sizes(&block)?)?);
    let (len, taps) = (shape[2..].iter().product(), window::product(&slides, |slide| slide.taps));
    let windows = call.shape(0)?[2];
    wide::output(call, &shape, |out| {
        Cpu::of(call).split(out, len, taps, &|start, out| {
            out.fill(T::default());
            for (channel, out) in (start / len..).zip(out.chunks_exact_mut(len)) {
                let parts = x[channel * taps * windows..].chunks_exact(windows).take(taps);
                parts.enumerate().for_each(|(tap, part)| add_tap(&slides, tap, part, out));
            }
            Ok(())
        })
    })
}
