//! `text.PickToken`: from a decoder's logits to its next token.

use opweave_plugin::{Array, Attributes, Call, Error, Example, In, Out, Result, ensure, operator};

#[derive(Attributes)]
struct Attrs {
    /// The tokens that end the text.
    stop: Vec<i64>,
    /// 0 picks the likeliest token. Otherwise one is drawn from `softmax(logits / temperature)`.
    #[attr(default = 0.0)]
    temperature: f32,
}

/// Picks the next token, and says whether the text goes on.
#[operator(domain = "text", random, never_blocks, example = example())]
pub(crate) fn pick_token(
    attrs: &Attrs,
    call: &Call,
    /// `[1, length, vocabulary]`. Only the last position counts.
    logits: In<f32, 3>,
    /// The tokens that earlier steps have picked, `[1, steps]`.
    picked: In<i64, 2>,
    /// The tokens that each step may pick, `[rows, vocabulary]`. The last row serves all later steps.
    allowed: Option<In<bool, 2>>,
    /// `picked` with the new token, `[1, steps + 1]`.
    tokens: Out<i64, 2>,
    /// False if the new token is one of `stop`.
    goes_on: Out<bool, 0>,
) -> Result<()> {
    let ([batch, length, vocabulary], [rows, steps]) = (logits.shape(), picked.shape());
    let temperature = attrs.temperature;
    ensure!(temperature >= 0.0, "`temperature` must be 0 or more, but is {temperature}");
    ensure!(batch == 1 && rows == 1, "`logits` and `picked` must each have one row");
    ensure!(length > 0, "`logits` has no positions");
    let allowed = allowed.map(|allowed| row_for(steps, &allowed, vocabulary)).transpose()?;
    let logits = &logits.row(0)[(length - 1) * vocabulary..];
    ensure!(!logits.iter().any(|logit| logit.is_nan()), "a logit is NaN");

    // With Gumbel noise added, the highest score is a draw from the softmax.
    let mut random = fastrand::Rng::with_seed(call.seed() ^ steps as u64);
    let mut noise = || match temperature {
        0.0 => 0.0,
        _ => -f64::from(temperature) * (-random.f64().ln()).ln(),
    };
    let candidates = (0..vocabulary).filter(|&id| allowed.is_none_or(|allowed| allowed[id]));
    let scores = candidates.map(|id| (id as i64, f64::from(logits[id]) + noise()));
    let best = scores.reduce(|best, next| if next.1 > best.1 { next } else { best });
    let (token, _) = best.ok_or_else(|| Error::invalid("no token is allowed"))?;

    tokens.alloc([1, steps + 1])?.copy_from_slice(&[picked.row(0), &[token]].concat());
    goes_on.alloc([])?.fill(!attrs.stop.contains(&token));
    Ok(())
}

fn row_for<'a>(step: usize, allowed: &In<'a, bool, 2>, vocabulary: usize) -> Result<&'a [bool]> {
    let [rows, width] = allowed.shape();
    ensure!(
        rows > 0 && width == vocabulary,
        "`allowed` must have rows of {vocabulary}, but has {rows} of {width}"
    );
    Ok(allowed.row(step.min(rows - 1)))
}

fn example() -> Example {
    let logits = Array::new([1, 1, 3], [0.5_f32, 1.0, 2.0]);
    let call = Example::new().attr("stop", [0]).input(logits).input([[2_i64]]);
    call.input([[true, true, false]]).output([[2_i64, 1]]).output(true)
}

#[cfg(test)]
mod tests {
    use opweave_plugin::testing;

    use super::*;

    fn pick(temperature: f64, logits: &[f32], steps: usize) -> Result<i64> {
        let node = testing::node(pick_token()).attr("stop", [0]);
        let logits = Array::new([1, 1, logits.len()], logits);
        let inputs = [logits, Array::new([1, steps], vec![0_i64; steps])];
        Ok(node.attr("temperature", temperature).run(inputs)?[0].view().data::<i64>()?[steps])
    }

    #[test]
    fn the_first_of_equal_logits_wins() {
        assert_eq!(pick(0.0, &[1.0, 3.0, 3.0], 0).unwrap(), 1);
    }

    #[test]
    fn draws_follow_the_softmax() {
        // At this temperature the odds are 1 to 3.
        let logits = [0.0, 2.0 * 3_f32.ln(), f32::NEG_INFINITY];
        let mut counts = [0; 3];
        (0..1000).for_each(|step| counts[pick(2.0, &logits, step).unwrap() as usize] += 1);
        assert!(matches!(counts, [200..300, _, 0]), "{counts:?}");
    }

    #[test]
    fn nonsense_is_refused() {
        let refusal = |temperature, logits| pick(temperature, logits, 0).unwrap_err().to_string();
        assert!(refusal(0.0, &[1.0, f32::NAN]).contains("NaN"));
        assert!(refusal(-1.0, &[1.0]).contains("`temperature` must be 0 or more"));
        assert!(refusal(0.0, &[]).contains("no token is allowed"));
    }
}
