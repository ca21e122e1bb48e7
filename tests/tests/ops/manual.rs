//! Keeps the table in `docs/operators.md` in step with the registry. `UPDATE=1` rewrites it.

use std::{env, fs};

use opweave::{DType, OperatorInfo};

const HEAD: &str = "| Operator | Opsets | Types | CUDA | What it does |\n|---|---|---|---|---|\n";

fn row(versions: &[OperatorInfo]) -> String {
    let newest @ OperatorInfo { doc, .. } = versions.last().unwrap();
    let opsets: Vec<_> = versions.iter().map(|it| it.first_opset.max(1).to_string()).collect();
    let types = newest.inputs.first().map_or(String::new(), |port| summary(&port.types));
    let cuda = if newest.devices.contains(&"cuda") { "yes" } else { "" };
    format!("| `{newest}` | {} | {types} | {cuda} | {doc} |\n", opsets.join(", "))
}

fn summary(types: &[DType]) -> String {
    let kinds = [("any", DType::ALL.len()), ("numbers", 12), ("signed", 8), ("floats", 4), ("", 0)];
    let is_covered =
        |&(_, count): &(_, usize)| DType::ALL[..count].iter().all(|it| types.contains(it));
    let (kind, count) =
        if types.is_empty() { kinds[0] } else { kinds.into_iter().find(is_covered).unwrap() };
    let all_narrow = DType::NARROW.iter().all(|it| types.contains(it));
    let others =
        [&DType::ALL[count..], if all_narrow { &[] } else { DType::NARROW }, DType::CONTAINERS];
    let others = others.into_iter().flatten().filter(|dtype| types.contains(dtype));
    let names = (count > 0).then_some(kind).into_iter().chain(all_narrow.then_some("narrow"));
    let names = names.chain(others.map(|dtype| dtype.name()));
    names.collect::<Vec<_>>().join(", ")
}

#[test]
fn the_table_matches_the_registry() {
    let mut operators = crate::engine(|_| ()).operators();
    operators.retain(|operator| operator.domain != "opweave.private");
    operators.sort_by_key(|operator| {
        (operator.domain.clone(), operator.name.to_lowercase(), operator.first_opset)
    });
    let rows: String = operators.chunk_by(|a, b| a.to_string() == b.to_string()).map(row).collect();

    let path = opweave_tests::root().join("docs/operators.md");
    let page = fs::read_to_string(&path).unwrap();
    let wanted = [&page[..page.find("| Operator |").unwrap()], HEAD, &rows].concat();
    if env::var_os("UPDATE").is_some() {
        return fs::write(path, wanted).unwrap();
    }
    assert!(page == wanted, "run `UPDATE=1 cargo test --test ops`");
}
