//! A build without CUDA, in which no GPU can be opened. `driver` documents each of these.

use std::sync::Arc;

use opweave_abi as abi;

use super::Access;
use crate::base::{Device, Error, Result};
use crate::tensor::Tensor;
use crate::tensor::memory::{Limit, Pool, Storage};
use crate::trace::{GpuWork, Meter};

pub(crate) enum Gpu {}

pub(crate) enum Uses {}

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
        _limit: &Arc<Limit>,
        _is_naive: bool,
        _tracer: Option<&Arc<Meter>>,
    ) -> Result<Self> {
        Err(Error::unsupported(
            "this build has no CUDA support; build opweave with the Cargo feature `cuda` \
             (cargo build --release -p opweave-cli --features cuda)",
        ))
    }

    unreachable_methods! {
        fn device() -> Device;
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
