//! The C header, plugins in C and C++, and the layout of AQL types.
#![cfg(not(aqlhook_loom))]

mod aql_layout;
mod c_plugins;
mod header;
