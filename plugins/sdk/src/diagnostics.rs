//! Traits through which the macros take an author's items, so that a wrong one gets an error that
//! says what to write.

use serde_core::de::DeserializeOwned;

use crate::{Attr, AttrValue, Error, Node, Operator, Plugin, Result};

/// What an operator's function returns.
#[diagnostic::on_unimplemented(
    message = "an operator returns `opweave_plugin::Result<()>`, not `{Self}`",
    label = "write `Result<()>`",
    note = "a result goes into a parameter such as `y: Out<f32>`"
)]
pub trait Returned {
    /// Converts the error as `?` does.
    fn into_result(self) -> Result<()>;
}

#[diagnostic::do_not_recommend]
impl<E: Into<Error>> Returned for Result<(), E> {
    #[inline]
    fn into_result(self) -> Result<()> {
        self.map_err(E::into)
    }
}

/// A field of a struct that derives `Attributes`.
#[diagnostic::on_unimplemented(
    message = "an attribute cannot have the type `{Self}`",
    label = "not a number, `bool`, `String` or `Bytes`, or an `Option`, `Vec` or array of one",
    note = "an enum of plain variants will do if it derives `serde::Deserialize`"
)]
pub trait Field: Sized {
    /// Its declaration.
    fn declare(name: &str) -> Attr;

    /// Its value in a node.
    fn read(node: &Node<'_>, name: &str) -> Result<Self>;
}

#[diagnostic::do_not_recommend]
impl<T: DeserializeOwned> Field for T {
    fn declare(name: &str) -> Attr {
        Attr::new::<T>(name)
    }

    fn read(node: &Node<'_>, name: &str) -> Result<T> {
        node.attr(name)
    }
}

/// The value of `#[attr(default = ...)]`.
#[diagnostic::on_unimplemented(
    message = "a default cannot have the type `{Self}`",
    label = "write an `i64`, a float, a `bool`, a string or a list, as a pipeline would",
    note = "an enum's default is the name of a variant, in quotes; an `Option` needs none"
)]
pub trait DefaultValue {
    /// The value.
    fn lower(self) -> AttrValue;
}

#[diagnostic::do_not_recommend]
impl<T: Into<AttrValue>> DefaultValue for T {
    fn lower(self) -> AttrValue {
        self.into()
    }
}

/// What `export_plugin!` can be given. `Like` only tells the implementations apart.
#[diagnostic::on_unimplemented(
    message = "this item of `export_plugin!` is not an operator",
    label = "name a function that is marked `#[operator]`, or that returns an `Operator`",
    note = "a set-up function is `fn(&mut Plugin) -> Result<()>`"
)]
pub trait Export<Like> {
    /// Adds it to a plugin.
    fn add_to(self, plugin: &mut Plugin<'_>) -> Result<()>;
}

#[diagnostic::do_not_recommend]
impl<T: Into<Operator>> Export<Operator> for T {
    fn add_to(self, plugin: &mut Plugin<'_>) -> Result<()> {
        plugin.add(self.into())
    }
}

#[diagnostic::do_not_recommend]
impl<F: FnOnce() -> Operator> Export<fn() -> Operator> for F {
    fn add_to(self, plugin: &mut Plugin<'_>) -> Result<()> {
        plugin.add(self())
    }
}

#[diagnostic::do_not_recommend]
impl<F: FnOnce(&mut Plugin<'_>) -> Result<()>> Export<Plugin<'static>> for F {
    fn add_to(self, plugin: &mut Plugin<'_>) -> Result<()> {
        self(plugin)
    }
}

/// The rank parameter of a port.
pub struct Rank<const R: usize>;

/// A rank that a port names.
#[diagnostic::on_unimplemented(
    message = "`shape()` needs a port that names its rank, such as `In<f32, 2>`",
    label = "call `dims()` to allow any rank"
)]
pub trait Fixed {}

macro_rules! fixed {
    ($($rank:literal)*) => {$(
        #[diagnostic::do_not_recommend]
        impl Fixed for Rank<$rank> {}
    )*};
}

fixed!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32);
