//! A build without CUDA, in which no GPU can be opened. `driver` documents each of these.

use std::sync::{Arc, Weak};

use opweave_abi as abi;

use super::{Access, Delivery, Done, Feed};
use crate::base::{Device, Error, Result};
use crate::tensor::Tensor;
use crate::tensor::memory::{Hoard, Limit, Pool, Storage};
use crate::trace::{GpuWork, Meter};

pub(crate) enum Gpu {}

pub(crate) enum Uses {}

pub(crate) enum Tape {}

pub(crate) enum Recording {}

/// Methods that nothing can call.
macro_rules! unreachable_methods {
    ($(fn $name:ident($($parameter:ty),*) -> $result:ty;)*) => {$(
        pub(crate) fn $name(&self, $(_: $parameter),*) -> $result {
            match *self {}
        }
    )*};
}

impl Gpu {
    pub(crate) fn open(
        _index: u16,
        _limits: &(Arc<Limit>, usize),
        _is_naive: bool,
        _tracer: Option<&Arc<Meter>>,
    ) -> Result<Self> {
        Err(absent())
    }

    unreachable_methods! {
        fn device() -> Device;
        fn capacity() -> usize;
        fn add_hoard(Weak<dyn Hoard>) -> ();
        fn adopt(&Tensor) -> Result<Tensor>;
        fn resident(&Tensor) -> Option<Tensor>;
        fn check() -> Result<()>;
        fn is_inherited() -> bool;
        fn enter() -> Result<Uses>;
        fn enter_when_idle(&Uses) -> Uses;
        fn new_uses() -> Uses;
        fn owns(&Tensor) -> bool;
        fn place() -> abi::Device;
        fn pinned(usize) -> Result<Storage>;
        fn storage_ahead(usize) -> Result<Storage>;
        fn is_free_ahead(&Uses) -> bool;
        fn storage(usize, usize) -> Result<Storage>;
        fn follow(usize, &Uses, Access) -> Result<()>;
        fn finish(usize, &mut dyn Iterator<Item = (&Uses, Access)>) -> Result<()>;
        fn signal(usize) -> Result<()>;
        fn time(usize, GpuWork, &dyn Fn()) -> ();
        fn report_times() -> ();
        fn wait_for(&Uses) -> Result<()>;
        fn upload_weight(&Tensor) -> Result<Tensor>;
        fn upload(&Tensor) -> Result<Tensor>;
        fn upload_ahead(&Tensor, Storage) -> Result<Tensor>;
        fn copy_to(&Self, &Tensor, usize) -> Result<Tensor>;
        fn download(&Tensor, usize, &Arc<Pool>, Box<dyn FnOnce(Result<Tensor>) + Send>) -> ();
    }
}

impl Tape {
    pub(crate) fn new(gpu: &Arc<Gpu>, _: &[Feed<'_>]) -> Result<(Self, Vec<Tensor>)> {
        match **gpu {}
    }

    unreachable_methods! {
        fn storage(usize) -> Result<Storage>;
        fn upload(&Tensor) -> Result<Tensor>;
        fn finish(&mut dyn Iterator<Item = (&Uses, Access)>) -> ();
        fn launches() -> usize;
        fn record(&[(Tensor, Delivery)]) -> Result<Recording>;
    }
}

impl Recording {
    pub(crate) unsafe fn replay(
        &self,
        _: usize,
        _: &[Feed<'_>],
        _: &Arc<Pool>,
        _: impl FnOnce(Vec<Tensor>) -> Option<(Done, bool)>,
    ) -> Result<()> {
        match *self {}
    }

    unreachable_methods! {
        fn bytes() -> usize;
        fn is_idle() -> bool;
    }
}

pub(super) fn copy_to_host(_: &Tensor, _: u16, _: &mut [u8]) -> Result<()> {
    Err(absent())
}

pub(super) unsafe fn lend(_: Tensor, _: Option<usize>) -> Result<Tensor> {
    Err(absent())
}

fn absent() -> Error {
    Error::unsupported("this build has no CUDA support; turn on opweave's Cargo feature `cuda`")
}
