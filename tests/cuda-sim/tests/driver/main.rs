//! Tests the simulator through its exported functions.

mod contexts;
mod devices;
mod faults;
mod gpu;
mod graphs;
mod instructions;
mod kernels;
mod memory;
mod modules;
mod order;
mod races;
mod streams;
mod tensor_cores;
