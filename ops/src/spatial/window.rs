//! The geometry of a window that slides along the spatial axes. Its elements are called *taps*.

use opweave_plugin::{Attr, Dim, Error, Node, Operator, Result, ensure};

use crate::support::choice;
use crate::support::shape::{self, Dims, PerAxis};

/// No stride, dilation or padding is larger, so that sums of them and of sizes cannot overflow.
const LIMIT: i64 = i32::MAX as i64;

/// Adds the attributes that every operator with a window has, but for `kernel_shape`.
pub(crate) fn declare(operator: Operator, has_dilations: bool) -> Operator {
    let auto_pad = "`NOTSET` uses `pads`, and `VALID` none. `SAME_UPPER` and `SAME_LOWER` pad so \
                    that only strides change sizes, with an odd element at the end or the start.";
    let auto_pad = Attr::new::<String>("auto_pad").doc(auto_pad).default("NOTSET");
    declare_distances(operator.attr(auto_pad), has_dilations)
}

/// The same without `auto_pad`.
pub(super) fn declare_distances(operator: Operator, has_dilations: bool) -> Operator {
    let list = |name, doc| Attr::new::<Option<Vec<i64>>>(name).doc(doc);
    let operator = operator
        .costly()
        .attr(list("pads", "The padding before each spatial axis, and then after each."))
        .attr(list("strides", "The distance between windows on each axis. Without it, 1."));
    match has_dilations {
        true => operator.attr(list("dilations", "The distance between taps. Without it, 1.")),
        false => operator,
    }
}

/// An attribute with a number for each axis, none of them below `least`.
pub(super) fn sizes(node: &Node<'_>, name: &str, least: i64) -> Result<Option<Vec<usize>>> {
    let Some(items) = node.attr::<Option<Vec<i64>>>(name)? else { return Ok(None) };
    if let Some(item) = items.iter().find(|item| !(least..=LIMIT).contains(item)) {
        return Err(Error::invalid(format!(
            "`{name}` must be from {least} to {LIMIT}, not {item}"
        )));
    }
    Ok(Some(items.into_iter().map(|item| item as usize).collect()))
}

/// The same, where an empty list stands for the default, as in ONNX Runtime.
pub(super) fn optional_sizes(
    node: &Node<'_>,
    name: &str,
    least: i64,
) -> Result<Option<Vec<usize>>> {
    Ok(sizes(node, name, least)?.filter(|sizes| !sizes.is_empty()))
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Padding {
    Given,
    None,
    SameUpper,
    SameLower,
}

/// A node's attributes.
pub(crate) struct Window {
    pub(crate) kernel: Option<Vec<usize>>,
    strides: Option<Vec<usize>>,
    dilations: Option<Vec<usize>>,
    pads: Option<Vec<usize>>,
    pub(super) padding: Padding,
    /// Whether a last window that overhangs the padding counts.
    rounds_up: bool,
    is_pool: bool,
}

impl Window {
    /// For a convolution.
    pub(super) fn new(node: &Node<'_>) -> Result<Self> {
        Self::read(node, true, false)
    }

    /// For a pool, whose `auto_pad` overrides `pads`.
    pub(crate) fn of_pool(node: &Node<'_>, has_dilations: bool, rounds_up: bool) -> Result<Self> {
        Ok(Self { rounds_up, ..Self::read(node, has_dilations, true)? })
    }

    /// For an operator without `auto_pad`.
    pub(super) fn explicit(
        node: &Node<'_>,
        kernel: Option<Vec<usize>>,
        has_dilations: bool,
    ) -> Result<Self> {
        Ok(Self {
            kernel,
            strides: optional_sizes(node, "strides", 1)?,
            dilations: if has_dilations { optional_sizes(node, "dilations", 1)? } else { None },
            pads: optional_sizes(node, "pads", 0)?,
            padding: Padding::Given,
            rounds_up: false,
            is_pool: false,
        })
    }

    fn read(node: &Node<'_>, has_dilations: bool, is_pool: bool) -> Result<Self> {
        let paddings = [
            ("NOTSET", Padding::Given),
            ("VALID", Padding::None),
            ("SAME_UPPER", Padding::SameUpper),
            ("SAME_LOWER", Padding::SameLower),
        ];
        // Some exporters write an empty string for the default.
        let is_unset = node.attr::<String>("auto_pad")?.is_empty();
        let padding = if is_unset { Padding::Given } else { choice(node, "auto_pad", &paddings)? };
        let given = Self::explicit(node, sizes(node, "kernel_shape", 1)?, has_dilations)?;
        let pads = given.pads.filter(|_| !is_pool || padding == Padding::Given);
        let has_pads = pads.iter().flatten().any(|&pad| pad != 0);
        ensure!(padding == Padding::Given || !has_pads, "`pads` and `auto_pad` exclude each other");
        Ok(Self { pads, padding, is_pool, ..given })
    }

    /// Whether both the windows and their taps are neighbours.
    pub(super) fn is_dense(&self) -> bool {
        self.strides.iter().chain(&self.dilations).flatten().all(|&distance| distance == 1)
    }

    /// All strides, dilations and padding that the attributes give.
    pub(super) fn distances(&self) -> impl Iterator<Item = &usize> {
        [&self.strides, &self.dilations, &self.pads].into_iter().flatten().flatten()
    }

    /// The spatial axes of an input, once the attributes have been found to fit them.
    pub(super) fn spatial<'a>(&self, input: &'a [Dim]) -> Result<&'a [Dim]> {
        ensure!(input.len() > 2, "{input:?} is not a batch, channels and spatial axes");
        let axes = input.len() - 2;
        for (name, list, len) in [
            ("kernel_shape", &self.kernel, axes),
            ("strides", &self.strides, axes),
            ("dilations", &self.dilations, axes),
            ("pads", &self.pads, 2 * axes),
        ] {
            let found = list.as_ref().map_or(len, Vec::len);
            ensure!(found == len, "`{name}` has length {found}, but {input:?} needs {len}");
        }
        Ok(&input[2..])
    }

    /// What the attributes say of one of the [`spatial`](Self::spatial) axes, but for its sizes.
    pub(super) fn stated(&self, axis: usize, taps: usize) -> Result<Slide> {
        ensure!((1..=LIMIT as usize).contains(&taps), "a kernel cannot have the size {taps}");
        let item = |list: &Option<Vec<usize>>| list.as_ref().map_or(1, |list| list[axis]);
        let pads = self.pads.as_ref().map(|pads| [pads[axis], pads[pads.len() / 2 + axis]]);
        let (stride, dilation) = (item(&self.strides), item(&self.dilations));
        Ok(Slide { input: 0, output: 0, taps, stride, dilation, pads: pads.unwrap_or_default() })
    }

    fn slide(&self, axis: usize, input: usize, taps: usize) -> Result<Slide> {
        let mut slide = Slide { input, ..self.stated(axis, taps)? };
        let (stride, extent) = (slide.stride, slide.extent());
        if matches!(self.padding, Padding::SameUpper | Padding::SameLower) {
            slide.output = input.div_ceil(stride);
            let total = (slide.output.saturating_sub(1) * stride + extent).saturating_sub(input);
            let before = (total + usize::from(self.padding == Padding::SameLower)) / 2;
            return Ok(Slide { pads: [before, total - before], ..slide });
        }
        let padded = input + slide.pads[0] + slide.pads[1];
        let overhang = if self.rounds_up { stride - 1 } else { 0 };
        slide.output = (padded + overhang).checked_sub(extent).map_or(0, |room| room / stride + 1);
        let mut fits = slide.output > 0 || input == 0;
        if !fits && self.is_pool {
            // As ONNX Runtime's division does, this rounds the negative room towards zero.
            let strides_short = (extent - padded) / stride;
            (slide.output, fits) = (usize::from(strides_short == 0), strides_short <= 1);
        }
        ensure!(
            fits,
            "a window of {extent} does not fit spatial axis {axis}, whose padded size is {padded}"
        );
        if self.rounds_up && slide.output > (input + slide.pads[0]).div_ceil(stride) {
            slide.output -= 1; // the last window would start in the padding at the end
        }
        Ok(slide)
    }

    /// Whether an axis of any size keeps it.
    fn keeps_size(&self, axis: usize, taps: usize) -> Result<bool> {
        let slide = self.stated(axis, taps)?;
        let is_same = matches!(self.padding, Padding::SameUpper | Padding::SameLower);
        let is_padded = slide.pads[0] + slide.pads[1] + 1 == slide.extent() && !self.rounds_up;
        Ok(slide.stride == 1 && (is_same || is_padded))
    }

    /// The shape of the output, for a kernel with as many axes as the input has spatial ones.
    pub(crate) fn shape(&self, input: &[Dim], channels: Dim, kernel: &[Dim]) -> Result<Dims> {
        let spatial = self.spatial(input)?;
        let mut shape = Dims::from_slice(&[input[0], channels]);
        for (axis, (size, taps)) in spatial.iter().zip(kernel).enumerate() {
            shape.push(match (size.size(), taps.size()) {
                (Some(size), Some(taps)) => shape::dim(self.slide(axis, size, taps)?.output)?,
                (None, Some(taps)) if self.keeps_size(axis, taps)? => *size,
                _ => Dim::UNKNOWN,
            });
        }
        shape::count(&shape)?;
        Ok(shape)
    }

    /// The geometry of a run whose [`shape`](Self::shape) has been found.
    pub(crate) fn slides(&self, input: &[usize], kernel: &[usize]) -> Result<Slides> {
        let axes = input[2..].iter().zip(kernel).enumerate();
        axes.map(|(axis, (&size, &taps))| self.slide(axis, size, taps)).collect()
    }
}

/// How the window slides along one axis: tap `t` of output `i` reads the input at
/// `i * stride + t * dilation - pads[0]`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slide {
    pub(crate) input: usize,
    pub(crate) output: usize,
    pub(crate) taps: usize,
    pub(crate) stride: usize,
    pub(crate) dilation: usize,
    pub(crate) pads: [usize; 2],
}

pub(crate) type Slides = PerAxis<Slide>;

impl Slide {
    /// The distance from the first tap to just past the last.
    pub(super) fn extent(&self) -> usize {
        (self.taps - 1) * self.dilation + 1
    }

    /// Of `count` padded positions, `step` apart from `first` on, those that are in the input.
    pub(crate) fn inside(&self, first: usize, step: usize, count: usize) -> std::ops::Range<usize> {
        let before = |position: usize| position.saturating_sub(first).div_ceil(step).min(count);
        before(self.pads[0])..before(self.pads[0] + self.input)
    }
}

/// The product of one size of each axis, or the greatest number if it is greater.
pub(crate) fn product(slides: &[Slide], size: fn(&Slide) -> usize) -> usize {
    slides.iter().map(size).fold(1, usize::saturating_mul)
}
