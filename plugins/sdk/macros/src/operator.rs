//! `#[operator]`.

use std::collections::HashSet;

use heck::ToUpperCamelCase;
use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::ext::IdentExt;
use syn::meta::ParseNestedMeta;
use syn::parse::Parser;
use syn::spanned::Spanned;
use syn::{Error, Expr, FnArg, Ident, Item, ItemFn, LitStr, Result, ReturnType, Signature, Token};

use crate::parameter::Parameter;
use crate::{doc_text, refuse, types, value};

pub(crate) const NOT_GENERIC: &str = "an operator cannot be generic: name one element type and \
    leave lifetimes out, or build it with `Operator::new` to accept several types";

/// The methods of `Operator` that take no argument.
const PROPERTIES: [&str; 7] =
    ["pure", "never_blocks", "random", "predictable", "costly", "uses_every_thread", "elementwise"];

#[derive(Default)]
struct Options {
    domain: Option<LitStr>,
    name: Option<LitStr>,
    /// Calls of the `Operator` methods that have the arguments' names.
    methods: Vec<TokenStream>,
    seen: HashSet<String>,
}

impl Options {
    fn parse(&mut self, meta: &ParseNestedMeta<'_>) -> Result<()> {
        let key = meta.path.require_ident()?;
        if key != "example" && !self.seen.insert(key.to_string()) {
            return refuse(key, format_args!("`{key}` is given twice: remove one"));
        }
        let mut method = |example| {
            let value: Expr = value(meta, example)?;
            self.methods.push(quote!(.#key(#value)));
            Ok::<_, Error>(())
        };
        match key.to_string().as_str() {
            "domain" => self.domain = Some(value(meta, "\"vision\"")?),
            "name" => self.name = Some(value(meta, "\"KeepBoxes\"")?),
            "opsets" => method("1..=3")?,
            "infer" => method("function")?,
            "backward" => method("\"SnakeGrad\"")?,
            "example" => method("Example::new().input(...)")?,
            flag if PROPERTIES.contains(&flag) && meta.input.peek(Token![=]) => {
                return refuse(key, format_args!("write `{key}` alone, or leave it out"));
            }
            flag if PROPERTIES.contains(&flag) => self.methods.push(quote!(.#key())),
            _ => {
                let properties = PROPERTIES.join("`, `");
                let known = format!(
                    "`domain`, `name`, `opsets`, `{properties}`, `infer`, `backward` or `example`"
                );
                return refuse(key, format_args!("there is no argument `{key}`: write {known}"));
            }
        }
        Ok(())
    }
}

pub(crate) fn expand(arguments: TokenStream, item: Item) -> TokenStream {
    let Item::Fn(function) = item else {
        let error = Error::new(Span::call_site(), "`#[operator]` goes on a function");
        let error = error.into_compile_error();
        return quote!(#error #item);
    };
    let (visibility, ident) = (function.vis.clone(), function.sig.ident.clone());
    expand_function(arguments, function).unwrap_or_else(|error| {
        // The function stays, so that its uses add no errors of their own.
        let error = error.into_compile_error();
        quote!(#visibility fn #ident() -> opweave_plugin::Operator { #error })
    })
}

fn expand_function(arguments: TokenStream, mut function: ItemFn) -> Result<TokenStream> {
    if let Ok(domain) = syn::parse2::<LitStr>(arguments.clone()) {
        return refuse(&domain, format_args!("write `domain = {:?}`", domain.value()));
    }
    let mut options = Options::default();
    syn::meta::parser(|meta| options.parse(&meta)).parse2(arguments)?;
    let no_domain =
        || Error::new(Span::call_site(), "add the domain: #[operator(domain = \"...\")]");
    let domain = options.domain.ok_or_else(no_domain)?;
    let ident = function.sig.ident.clone();
    let name = operator_name(options.name, &ident)?;
    check_signature(&function.sig)?;

    let [operator, call, cursor, attrs, node] = ["operator", "call", "cursor", "attrs", "node"]
        .map(|local| Ident::new(local, Span::mixed_site()));
    let sdk = quote!(opweave_plugin);
    let (mut declarations, mut arguments, mut read_attrs) = (Vec::new(), Vec::new(), None);
    let mut ports = HashSet::new();
    for parameter in &mut function.sig.inputs {
        let FnArg::Typed(parameter) = parameter else {
            let advice = "an operator is a free function: to keep data, implement `Kernel`";
            return refuse(parameter, advice);
        };
        let doc = doc_text(&parameter.attrs);
        parameter.attrs.retain(|attribute| !attribute.path().is_ident("doc"));
        match Parameter::of(parameter)? {
            Parameter::Call => arguments.push(quote!(#call)),
            Parameter::Attributes(ty) if read_attrs.is_some() => {
                return refuse(ty, "an operator has one struct of attributes: merge the two");
            }
            Parameter::Attributes(ty) => {
                declarations.push(quote!(#operator.attrs::<#ty>()));
                read_attrs = Some(quote!(let #attrs = <#ty as #sdk::Attributes>::read(#node)?;));
                arguments.push(quote!(&#attrs));
            }
            Parameter::Argument(port) => {
                let ty = &parameter.ty;
                // An input and an output may share a name.
                if !ports.insert((types::name(types::without_option(ty)), port.clone())) {
                    let advice = format!("two ports are named `{port}`: rename one");
                    return refuse(&parameter.pat, advice);
                }
                let argument = quote_spanned!(ty.span()=> <#ty as #sdk::__private::Argument>);
                declarations
                    .push(quote!(#argument::declare(#operator, #sdk::Port::new(#port).doc(#doc))));
                arguments.push(quote!(#argument::take(#call, &mut #cursor)?));
            }
        }
    }

    let ReturnType::Type(_, returned) = function.sig.output.clone() else {
        let after = function.sig.paren_token.span.close();
        return Err(Error::new(after, "add `-> Result<()>` here, and end the body with `Ok(())`"));
    };
    let (doc, methods) = (doc_text(&function.attrs), options.methods);
    let (docs, others): (Vec<_>, _) =
        function.attrs.into_iter().partition(|attribute| attribute.path().is_ident("doc"));
    function.attrs = others;
    let visibility = std::mem::replace(&mut function.vis, syn::Visibility::Inherited);
    Ok(quote! {
        #(#docs)*
        #visibility fn #ident() -> #sdk::Operator {
            #function

            let #operator = #sdk::Operator::new(#domain, #name).doc(#doc) #(#methods)*;
            #(let #operator = #declarations;)*
            #operator.cpu(|#node| {
                #read_attrs
                ::std::result::Result::Ok(move |#call: &#sdk::Call<'_>| -> #sdk::Result<()> {
                    let mut #cursor = #sdk::__private::Cursor::default();
                    <#returned as #sdk::__private::Returned>::into_result(#ident(#(#arguments),*))
                })
            })
        }
    })
}

fn operator_name(given: Option<LitStr>, function: &Ident) -> Result<String> {
    let derived =
        || LitStr::new(&function.unraw().to_string().to_upper_camel_case(), function.span());
    let name = given.unwrap_or_else(derived);
    match name.value().rsplit_once('.') {
        Some((domain, last)) => refuse(
            name,
            format_args!("a name has no dot: write `domain = {domain:?}, name = {last:?}`"),
        ),
        None if name.value().is_empty() => {
            refuse(name, "the operator's name is empty: write one such as `name = \"KeepBoxes\"`")
        }
        None => Ok(name.value()),
    }
}

fn check_signature(signature: &Signature) -> Result<()> {
    if let Some(token) = signature.asyncness {
        refuse(token, "an operator is not async: block, or take a `Completion` and finish it later")
    } else if let Some(token) = signature.unsafety {
        refuse(token, "an operator is a safe function: put an `unsafe` block inside it")
    } else if let Some(parameter) = signature.generics.params.first() {
        refuse(parameter, NOT_GENERIC)
    } else {
        Ok(())
    }
}
