//! From PTX text to kernels that are ready to run: lex, parse, then lower and decode.
//!
//! All of a module is decoded at load. Whatever is not understood, down to a single modifier, is
//! refused then with its line. Operand types are not checked against register declarations.

mod decode;
mod kernel;
mod lex;
mod lower;
mod parse;
mod syntax;
mod types;

use std::collections::HashMap;

use crate::status::{Error, Result, Status};
pub(crate) use kernel::*;
pub(crate) use types::{Space, Type};

fn invalid(line: u32, message: impl std::fmt::Display) -> Error {
    Status::InvalidPtx.because(format!("line {line}: {message}"))
}

/// Decodes a module's kernels. `place` gives each `.global` and `.const` variable an address, from
/// its size and its leading initial bytes.
pub(crate) fn compile(
    text: &str,
    capability: u32,
    mut place: impl FnMut(usize, &[u8]) -> Result<u64>,
) -> Result<Vec<Kernel>> {
    let module = parse::parse(lex::lex(text)?, capability)?;
    let mut addresses = HashMap::new();
    for variable in &module.variables {
        if matches!(variable.space, Space::Global | Space::Const) {
            addresses.insert(variable.id, place(variable.size, &variable.initial)?);
        }
    }
    let mut kernels = Vec::new();
    for function in &module.functions {
        let kernel = lower::lower(&module, function, addresses.clone())?;
        kernels.extend(function.is_entry.then_some(kernel));
    }
    Ok(kernels)
}
