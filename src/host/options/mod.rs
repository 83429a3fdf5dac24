//! Parses and validates plugin options.
//!
//! `spec` splits the text `NAME[:key=value,…]`, `value` parses each value by its declared kind, and
//! `configuration` checks them against the plugin's definition. A running plugin reads the result
//! through `table`. `virtual_gpu` parses `--virtual-gpu=` with the same syntax.

pub(super) mod configuration;
pub(super) mod spec;
pub(super) mod value;
pub mod virtual_gpu;
