//! Operators for opweave, in the domain `audio`.

use opweave_plugin::{Attributes, Example, In, Out, Result, ensure, export_plugin, operator};

export_plugin!("audio", [snake]);

#[derive(Attributes)]
struct Attrs {
    /// The frequency of the ripple.
    #[attr(default = 1.0)]
    alpha: f32,
}

/// The Snake activation: x + sin²(αx) / α.
#[operator(
    domain = "audio",
    pure,
    never_blocks,
    example = Example::new().input([0.0_f32, 1.0]).output([0.0_f32, 1.708_073_4]),
)]
fn snake(attrs: &Attrs, x: In<f32>, y: Out<f32>) -> Result<()> {
    let alpha = attrs.alpha;
    ensure!(alpha != 0.0, "alpha must not be 0");
    for (y, x) in y.alloc(x.dims())?.iter_mut().zip(x.iter()) {
        *y = x + (alpha * x).sin().powi(2) / alpha;
    }
    Ok(())
}
