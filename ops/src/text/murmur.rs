//! `com.microsoft.MurmurHash3`.

use opweave_plugin::{Attr, Call, DType, Node, Operator, Port, Result};

use crate::support::{known_shape, microsoft};

pub(super) fn operator() -> Operator {
    use DType::*;
    let positive = "Whether the hashes are u32. Otherwise they are i32.";
    microsoft(
        "MurmurHash3",
        "Hashes the bytes of each element, by MurmurHash3's x86 variant of 32 bits.",
    )
    .input(
        Port::new("X").doc("A tensor of any shape.").types(&[I32, U32, I64, U64, F32, F64, String]),
    )
    .output(Port::new("Y").doc("The hashes.").types(&[I32, U32]))
    .attr(Attr::new::<i64>("positive").doc(positive).default(1))
    .attr(Attr::new::<i64>("seed").doc("The seed, of which the low 32 bits count.").default(0))
    .infer(|node| node.infer_output(0, Some(output_type(node)?), known_shape(node, 0)))
    .cpu(|node| {
        let (dtype, seed) = (output_type(node)?, node.attr::<i64>("seed")? as u32);
        Ok(move |call: &Call<'_>| run(call, dtype, seed))
    })
}

fn output_type(node: &Node<'_>) -> Result<DType> {
    Ok(if node.attr::<i64>("positive")? == 1 { DType::U32 } else { DType::I32 })
}

fn run(call: &Call<'_>, dtype: DType, seed: u32) -> Result<()> {
    let x = call.input(0)?;
    // SAFETY: the type is not `bool`.
    let out = unsafe { call.output_bytes(0, dtype, x.shape())? }.as_chunks_mut().0.iter_mut();
    let write = |(out, key): (&mut [u8; 4], &[u8])| *out = hash(key, seed).to_ne_bytes();
    match x.strings() {
        Ok(strings) => out.zip(strings.iter()).for_each(write),
        Err(_) => out.zip(x.bytes()?.chunks_exact(x.dtype().size())).for_each(write),
    }
    Ok(())
}

fn hash(key: &[u8], seed: u32) -> u32 {
    let scramble =
        |word: u32| word.wrapping_mul(0xcc9e_2d51).rotate_left(15).wrapping_mul(0x1b87_3593);
    let (words, rest) = key.as_chunks();
    let mut hash = words.iter().fold(seed, |hash, &word| {
        let mixed = hash ^ scramble(u32::from_le_bytes(word));
        mixed.rotate_left(13).wrapping_mul(5).wrapping_add(0xe654_6b64)
    });
    hash ^= scramble(rest.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte)));
    hash ^= key.len() as u32;
    hash = (hash ^ hash >> 16).wrapping_mul(0x85eb_ca6b);
    hash = (hash ^ hash >> 13).wrapping_mul(0xc2b2_ae35);
    hash ^ hash >> 16
}
