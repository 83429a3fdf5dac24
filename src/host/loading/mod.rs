//! Loads plugins.
//!
//! `library` opens a shared library and negotiates the interface version. `definition` validates
//! and copies the `RawPlugin` that a library or a built-in plugin exports.

pub(super) mod definition;
mod library;
