//! `opweave ops` and `opweave env`.

use opweave::{Attr, AttrInfo, OperatorInfo, PortInfo, Setting};
use serde_json::{Value, json};

use crate::Failure;
use crate::summary::{printable, table};

pub(crate) fn settings(settings: &[Setting], as_json: bool) -> String {
    if as_json {
        let describe = |Setting { name, value, source, meaning, .. }: &Setting| json!({ "name": name, "value": value, "source": source, "meaning": meaning });
        return format!("{:#}\n", settings.iter().map(describe).collect::<Value>());
    }
    let rows = settings
        .iter()
        .map(|setting| [setting.name, &setting.value, setting.source, setting.meaning]);
    let rows = [["SETTING", "VALUE", "FROM", "MEANING"]].into_iter().chain(rows);
    table(&rows.map(|row| row.map(String::from).into()).collect::<Vec<_>>())
}

/// The operators that have one of `names` in theirs, in any case; all if there are none.
pub(crate) fn select(
    mut operators: Vec<OperatorInfo>,
    names: &[String],
) -> Result<Vec<OperatorInfo>, Failure> {
    let has = |operator: &OperatorInfo, name: &String| {
        operator.to_string().to_lowercase().contains(&name.to_lowercase())
    };
    if let Some(name) = names.iter().find(|name| !operators.iter().any(|it| has(it, name))) {
        return Err(Failure::usage(format_args!("no operator has `{name}` in its name")));
    }
    operators.retain(|operator| names.is_empty() || names.iter().any(|name| has(operator, name)));
    Ok(operators)
}

/// Plugins' operators come last, where a terminal still shows them.
pub(crate) fn operators(operators: &[OperatorInfo], as_json: bool) -> String {
    let mut operators: Vec<_> = operators.iter().collect();
    operators.sort_by_key(|operator| operator.plugin.is_some());
    if as_json {
        return format!("{:#}\n", operators.into_iter().map(operator_json).collect::<Value>());
    }
    operators.into_iter().map(operator_text).collect::<Vec<_>>().join("\n")
}

fn operator_text(operator: &OperatorInfo) -> String {
    let first = operator.first_opset;
    let mut facts = vec![
        operator.plugin.as_ref().map_or("built in".into(), |name| format!("plugin {name}")),
        operator
            .last_opset
            .map_or(format!("opset {first} and later"), |last| format!("opset {first} to {last}")),
        operator.devices.join(" and "),
        if operator.never_blocks { "compute pool" } else { "custom-op pool" }.into(),
    ];
    facts.extend(operator.pure.then(|| "pure".into()));
    facts.extend(operator.open_attrs.then(|| "any attributes".into()));
    facts.extend(operator.backward.as_ref().map(|name| format!("backward {name}")));
    let mut lines = vec![format!("{operator} ({})", facts.join(", "))];
    lines.extend(operator.doc.lines().map(|line| format!("  {line}")));

    let row = |role: &str, name: &str, kind, doc: &str| {
        vec![format!("  {role}"), name.into(), kind, doc.replace('\n', " ")]
    };
    let port = |role, port: &PortInfo| row(role, &port.name, port_text(port), &port.doc);
    let rows: Vec<_> = (operator.inputs.iter().map(|input| port("in", input)))
        .chain(operator.outputs.iter().map(|output| port("out", output)))
        .chain(
            operator.attrs.iter().map(|attr| row("attr", &attr.name, attr_text(attr), &attr.doc)),
        )
        .collect();
    lines.iter().map(|line| printable(line) + "\n").collect::<String>() + &table(&rows)
}

fn port_text(port: &PortInfo) -> String {
    fn join(items: &[impl ToString]) -> String {
        items.iter().map(ToString::to_string).collect::<Vec<_>>().join("|")
    }

    let mut parts = vec![if port.types.is_empty() { "any type".into() } else { join(&port.types) }];
    parts.extend((!port.ranks.is_empty()).then(|| format!("rank {}", join(&port.ranks))));
    parts.extend(port.optional.then(|| "optional".into()));
    parts.extend(port.variadic.then(|| "variadic".into()));
    parts.join(", ")
}

fn attr_text(attr: &AttrInfo) -> String {
    let kind = if attr.list { format!("list of {}", attr.kind) } else { attr.kind.into() };
    match &attr.default {
        Some(default) => format!("{kind} = {default}"),
        None if attr.required => kind,
        None => kind + ", optional",
    }
}

fn operator_json(operator: &OperatorInfo) -> Value {
    let port = |PortInfo { name, doc, types, ranks, optional, variadic, .. }: &PortInfo| {
        let types: Vec<_> = types.iter().map(|dtype| dtype.name()).collect();
        json!({ "name": name, "doc": doc, "types": types, "ranks": ranks, "optional": optional, "variadic": variadic })
    };
    let attr = |AttrInfo { name, doc, kind, list, required, default, .. }: &AttrInfo| {
        let default = default.as_ref().map(attr_json);
        json!({ "name": name, "doc": doc, "kind": kind, "list": list, "required": required, "default": default })
    };
    json!({
        "domain": operator.domain,
        "name": operator.name,
        "plugin": operator.plugin,
        "doc": operator.doc,
        "first_opset": operator.first_opset,
        "last_opset": operator.last_opset,
        "devices": operator.devices,
        "pure": operator.pure,
        "open_attrs": operator.open_attrs,
        "backward": operator.backward,
        "never_blocks": operator.never_blocks,
        "inputs": operator.inputs.iter().map(port).collect::<Value>(),
        "outputs": operator.outputs.iter().map(port).collect::<Value>(),
        "attrs": operator.attrs.iter().map(attr).collect::<Value>(),
    })
}

fn attr_json(value: &Attr) -> Value {
    match value {
        Attr::Bool(bool) => json!(bool),
        Attr::Int(int) => json!(int),
        Attr::Float(float) => json!(float),
        Attr::String(bytes) => json!(String::from_utf8_lossy(bytes)),
        Attr::List(values) => values.iter().map(attr_json).collect(),
        other => json!(other.to_string()),
    }
}
