//! Writing outputs as JSON, and as the raw tensors that may follow it.

use std::io::Write;

use serde_json::Value;

use crate::deployment::VERSION;
use crate::infer::Answer;
use crate::refusal::Result;
use crate::values;

/// Also returns the length of the JSON, if any output is raw.
pub(crate) fn encode(Answer { model, id, outputs }: Answer) -> Result<(Vec<u8>, Option<usize>)> {
    let (mut out, mut raws) = (Vec::with_capacity(512), vec![]);
    let (name, id) = (Value::from(&*model.name), Value::from(id));
    _ = write!(out, r#"{{"model_name":{name},"model_version":"{VERSION}","id":{id},"outputs":["#);
    for (name, is_raw, tensor) in &outputs {
        let (quoted, shape) = (Value::from(&**name), Value::from(tensor.shape()));
        let datatype = values::name_of(tensor.dtype()).unwrap_or_default();
        _ = write!(out, r#"{{"name":{quoted},"datatype":"{datatype}","shape":{shape},"#);
        if *is_raw {
            let raw = values::raw(tensor)?;
            _ = write!(out, r#""parameters":{{"binary_data_size":{}}}"#, raw.len());
            raws.push(raw);
        } else {
            out.extend(br#""data":"#);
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
