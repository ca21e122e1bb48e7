//! Writing outputs as JSON, and as the raw tensors that may follow it.

use serde::Serialize;

use crate::deployment::VERSION;
use crate::infer::Answer;
use crate::refusal::Result;
use crate::values;

/// Also returns the length of the JSON, if any output is raw.
pub(crate) fn encode(Answer { model, id, outputs }: Answer) -> Result<(Vec<u8>, Option<usize>)> {
    let (mut out, mut raws) = (Vec::with_capacity(512), vec![]);
    put(&mut out, r#"{"model_name":"#, &model.name);
    put(&mut out, r#","model_version":"#, VERSION);
    put(&mut out, r#","id":"#, &id);
    out.extend(br#","outputs":["#);
    for (name, is_raw, tensor) in &outputs {
        put(&mut out, r#"{"name":"#, name);
        put(&mut out, r#","datatype":"#, values::name_of(tensor.dtype()));
        put(&mut out, r#","shape":"#, tensor.shape());
        if *is_raw {
            let raw = values::raw(tensor)?;
            put(&mut out, r#","parameters":{"binary_data_size":"#, raw.len());
            out.push(b'}');
            raws.push(raw);
        } else {
            out.extend(br#","data":"#);
            values::write_json(tensor, &mut out)
                .map_err(|it| it.context(format_args!("output `{name}`")))?;
        }
        out.extend(b"},");
    }
    out.pop_if(|last| *last == b',');
    out.extend(b"]}\n");
    let json_length = (!raws.is_empty()).then_some(out.len());
    raws.iter().for_each(|raw| out.extend_from_slice(raw));
    Ok((out, json_length))
}

fn put(out: &mut Vec<u8>, before: &str, value: impl Serialize) {
    out.extend_from_slice(before.as_bytes());
    _ = serde_json::to_writer(out, &value);
}
