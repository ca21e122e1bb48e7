//! Running in an engine whose table of services is shorter than this SDK's.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use opweave_abi as abi;

/// The host's table, with a stand-in for each service that it is too old to have.
///
/// # Safety
/// `host` is a table of version 1.0 or later that lives as long as the process.
pub(crate) unsafe fn complete(host: *const abi::Host) -> &'static abi::Host {
    // SAFETY: the caller's promise. No reference to a short table is made. Its copy gets the
    // fields of version 1.0 from it, and the later ones here.
    unsafe {
        let size = (*host).size as usize;
        if size >= size_of::<abi::Host>() {
            return &*host;
        }
        let table = Box::leak(Box::new(MaybeUninit::<abi::Host>::uninit())).as_mut_ptr();
        (&raw mut (*table).run_seed).write((*host).seed);
        (&raw mut (*table).secret_option).write((*host).option);
        (&raw mut (*table).block_share).write(share_nothing);
        (&raw mut (*table).block_find).write(find_nothing);
        table.cast::<u8>().copy_from_nonoverlapping(host.cast(), size);
        &*table
    }
}

/// With these two, each node has a block of its own.
pub(crate) extern "C" fn share_nothing(_: *mut abi::Node, _: u64, _: abi::Str, _: *mut abi::Block) {
}

pub(crate) extern "C" fn find_nothing(
    _: *mut abi::Node,
    _: u64,
    _: abi::Str,
    _: *mut *mut abi::Block,
    _: *mut *mut c_void,
) -> u32 {
    0
}

/// A copy of the table of CUDA services, in which an older host knows nothing of its GPU.
///
/// # Safety
/// `table` must point at as many bytes as its first field says, and at those of version 1.0.
pub(crate) unsafe fn cuda(table: *const abi::Cuda) -> abi::Cuda {
    extern "C" fn unknown(_: *mut abi::Node) -> u32 {
        0
    }

    let mut copy = MaybeUninit::<abi::Cuda>::uninit();
    // SAFETY: the caller's promise. The copy gets the later fields here, and the others from `table`.
    unsafe {
        let (to, size) = (copy.as_mut_ptr(), table.cast::<usize>().read());
        if size >= size_of::<abi::Cuda>() {
            return table.read();
        }
        (&raw mut (*to).compute_capability).write(unknown);
        (&raw mut (*to).multiprocessors).write(unknown);
        to.cast::<u8>().copy_from_nonoverlapping(table.cast(), size);
        copy.assume_init()
    }
}

/// A copy with zeros for the fields that the host does not know.
///
/// # Safety
/// `args` must point at as many bytes as its first field says.
pub(crate) unsafe fn node_args(args: *const abi::NodeArgs) -> abi::NodeArgs {
    let mut copy = std::mem::MaybeUninit::<abi::NodeArgs>::zeroed();
    // SAFETY: the caller's promise, and zeros are valid in every field.
    unsafe {
        let size = args.cast::<usize>().read().min(size_of::<abi::NodeArgs>());
        copy.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(args.cast(), size);
        copy.assume_init()
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;
    use std::ptr::{self, fn_addr_eq};

    use super::*;
    use crate::testing::TABLE;

    #[test]
    fn a_table_of_version_1_0_gets_stand_ins() {
        assert!(!fn_addr_eq(TABLE.run_seed, TABLE.seed));
        let old = abi::Host { size: offset_of!(abi::Host, run_seed) as u64, ..TABLE };
        // SAFETY: both tables outlive their use here.
        let (current, completed) = unsafe { (complete(&TABLE), complete(&old)) };
        assert!(ptr::eq(current, &TABLE));
        assert!(fn_addr_eq(completed.run_seed, old.seed));
        assert!(fn_addr_eq(completed.time_left, old.time_left));
    }
}
