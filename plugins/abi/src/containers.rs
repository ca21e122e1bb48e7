//! The `opweave.containers` extension, for sequences, maps and optional values.

use crate::{Call, DataType, Status, Value};

/// The name of the extension whose table is [`Containers`].
pub const CONTAINERS_EXTENSION: &str = "opweave.containers";

/// Since 1.1. The table of the extension `opweave.containers`. What a container holds is in host
/// memory, is shared and not copied, and must not be written again. Any thread.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Containers {
    /// The size of this struct.
    pub size: u64,
    /// Stores a new container: a sequence of the parts, a map of two parts, or none of no parts.
    /// A map's keys are 64-bit signed integers or strings. With a matrix of numbers as the values,
    /// it stores a sequence with a map for each row.
    pub make: unsafe extern "C" fn(
        call: *mut Call,
        dtype: DataType,
        parts: *const Value,
        num_parts: u64,
        value: *mut Value,
    ) -> *mut Status,
    /// Stores an item of a sequence, or with index 0 the keys of a map and with 1 its values.
    pub part: unsafe extern "C" fn(
        call: *mut Call,
        container: Value,
        index: u64,
        value: *mut Value,
    ) -> *mut Status,
    /// Stores the sequence that is an input followed by one more item. It takes constant time if
    /// nothing else refers to that input, not even a value of this call.
    pub append: unsafe extern "C" fn(
        call: *mut Call,
        input: u64,
        item: Value,
        value: *mut Value,
    ) -> *mut Status,
}
