//! Takes the place of the crate through which cust's build scripts find and link the CUDA driver.
//!
//! opweave opens the driver when a GPU is first asked for, so its build needs none.

/// Links nothing.
pub fn include_cuda() {}
