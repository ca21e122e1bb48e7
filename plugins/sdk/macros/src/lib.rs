//! The macros of `opweave-plugin`. Use them through that crate.
//!
//! Their code says `opweave_plugin::` without a leading `::`, so that the name may also be imported
//! from the engine's re-export.

mod attributes;
mod operator;
mod parameter;
mod types;

use std::fmt::Display;

use proc_macro::TokenStream;
use quote::ToTokens;
use syn::meta::ParseNestedMeta;
use syn::parse::Parse;
use syn::{Attribute, Error, Expr, Lit, Meta, Result, parse_macro_input};

/// Turns a function into one of the same name that returns an `Operator` with a CPU kernel.
///
/// | Argument | Meaning |
/// |---|---|
/// | `domain = "vision"` | The operator's domain; required |
/// | `name = "NMS"` | Its name, in place of the function's name in `UpperCamelCase` |
/// | `opsets = 1..=3` | The versions of the domain that it serves, in place of all |
/// | `pure`, `never_blocks` | The promises of the `Operator` methods of these names |
/// | `infer = function` | Type and shape inference |
/// | `backward = "NMSGrad"` | The operator that computes its gradients |
/// | `example = Example::new()...` | An example; may be repeated |
///
/// Parameters come in any order: `In<T, RANK>`, `Option<In<T, RANK>>` and `Out<T, RANK>` are the
/// ports, `&Call` gives the engine's services, a `Completion` finishes the call later, and any
/// other reference is a struct that derives `Attributes`. Doc comments on the function and on its
/// parameters become the operator's description.
#[proc_macro_attribute]
pub fn operator(arguments: TokenStream, function: TokenStream) -> TokenStream {
    operator::expand(arguments.into(), parse_macro_input!(function)).into()
}

/// Makes each field of a struct an attribute, described by its doc comment.
///
/// A node must set a field unless it is an `Option` or has `#[attr(default = VALUE)]`.
/// `#[attr(name = "keepDims")]` gives the attribute a name other than the field's.
#[proc_macro_derive(Attributes, attributes(attr))]
pub fn derive_attributes(item: TokenStream) -> TokenStream {
    attributes::expand(&parse_macro_input!(item)).into()
}

/// An error that points at `tokens`.
fn refuse<T>(tokens: impl ToTokens, message: impl Display) -> Result<T> {
    Err(Error::new_spanned(tokens, message))
}

/// The value of an argument `key = value`, or an error that shows an `example` of one.
fn value<T: Parse>(meta: &ParseNestedMeta<'_>, example: &str) -> Result<T> {
    let advice = format!("write this as `{} = {example}`", meta.path.to_token_stream());
    let Ok(input) = meta.value() else { return refuse(&meta.path, advice) };
    input.parse().map_err(|error| Error::new(error.span(), format!("{error}: {advice}")))
}

/// The text of the doc comments among `attributes`.
fn doc_text(attributes: &[Attribute]) -> String {
    let lines = attributes.iter().filter_map(|attribute| match &attribute.meta {
        Meta::NameValue(pair) if pair.path.is_ident("doc") => match &pair.value {
            Expr::Lit(syn::ExprLit { lit: Lit::Str(line), .. }) => Some(line.value()),
            _ => None,
        },
        _ => None,
    });
    lines.map(|line| line.trim().to_owned()).collect::<Vec<_>>().join("\n")
}
