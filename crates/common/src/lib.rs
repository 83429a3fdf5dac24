//! Code shared by the `aqlhook` program and the tool library: the list of built-in plugins, the
//! `tracing` subscriber, and the constants on which both must agree.

pub mod builtin_plugins;
pub mod diagnostics;
pub mod rocprofiler;
pub mod self_test;
