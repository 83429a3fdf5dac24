//! End-to-end tests of the `aqlhook` program, one module for each topic. Most tests compile a C, C++
//! or HIP program from `tests/fixtures`, and run it under real ROCr on the virtual GPU.
//!
//! ```text
//! cargo test -p aqlhook-cli --test e2e               # all tests
//! cargo test -p aqlhook-cli --test e2e lifecycle::   # one module
//! ```
//!
//! # Running one C++ case
//!
//! A C++ program defines its cases with `TEST(name)`. This command runs the case `name`, and fails
//! if no program defines it:
//!
//! ```text
//! AQLHOOK_TEST_CASE=name cargo test -p aqlhook-cli --test e2e -- --ignored run_selected_case
//! ```
//!
//! `run_selected_case` searches the test sources for the Rust tests that run the case, since they
//! supply its plugins and options, and runs those. A test that iterates over all cases of a program
//! skips the other cases. A test that names its cases explicitly runs in full.
//!
//! # Parallelism
//!
//! Tests run in parallel. A test that saturates the CPU, depends on a short timeout, or samples
//! memory and thread counts must hold [`support::lock_cpu`].

mod capture_replay;
mod case_filter;
mod code_objects;
mod command_line;
mod completion;
mod control_socket;
mod debug_log;
mod diagnostic_plugins;
mod doctor;
mod fault_injection;
mod instrument;
mod intercept_queue;
mod kernarg_memory;
mod launcher;
mod lifecycle;
mod opencl;
mod output_files;
mod plugin_sdk;
mod report;
mod rocr_compatibility;
mod soak;
mod stored_formats;
mod stress;
mod support;
mod tool_coexistence;
mod virtual_gpu;
