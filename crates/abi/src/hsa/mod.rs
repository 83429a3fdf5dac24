//! Every entry of ROCr's core and AMD extension tables, for `HsaTables`.
//!
//! Each C name is both a constant, which names the entry, and a type, which is its signature. An
//! enumeration is a `u32`, and a pointer to a struct with no type here is a pointer to `c_void`.

#![allow(non_camel_case_types, non_upper_case_globals)]

use std::ffi::{CStr, c_char, c_void};

pub use crate::aql::{Condition, HsaQueue, Signal};

/// Defines the signature type and the [`Function`] constant of each entry of one table.
macro_rules! define_table_entries {
    (in $table:ident; $($offset:literal $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        $(#[doc = concat!("The signature of `", stringify!($name), "`.")]
        pub type $name = unsafe extern "C-unwind" fn($($argument),*) $(-> $result)?;

        #[doc = concat!("The entry `", stringify!($name), "`. Its [signature](type@", stringify!($name), ").")]
        pub const $name: Function<$name> = Function::new(
            concat!(stringify!($name), "\0"),
            TableOffset::$table($offset),
            <$name as thunks::HasThunks<{ thunks::get_entry_index(TableOffset::$table($offset)) }>>::THUNKS,
        );)*

        pub(super) const ENTRIES: &[(&CStr, TableOffset)] = &[$(($name.name, $name.offset)),*];

        #[cfg(feature = "cpp-signatures")]
        pub(super) const SIGNATURES: &[fn() -> String] =
            &[$(<$name as super::cpp_signatures::CppType>::get_cpp_type_name),*];
    };
}

mod amd_table;
mod core_table;
#[cfg(feature = "cpp-signatures")]
#[doc(hidden)]
pub mod cpp_signatures;
mod thunks;
mod types;
#[cfg(target_arch = "x86_64")]
mod unwind;

pub use amd_table::*;
pub use core_table::*;
pub use types::*;

/// Names an entry of the tables. `F` is its function pointer type.
#[derive(Clone, Copy, Debug)]
pub struct Function<F> {
    #[doc(hidden)]
    pub name: &'static CStr,
    #[doc(hidden)]
    pub offset: TableOffset,
    #[doc(hidden)]
    pub thunks: thunks::Thunks<F>,
}

impl<F> Function<F> {
    const fn new(name: &'static str, offset: TableOffset, thunks: thunks::Thunks<F>) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { unreachable!() };
        Self { name, offset, thunks }
    }

    /// The name of the C function.
    pub const fn name(&self) -> &'static CStr {
        self.name
    }
}

/// An entry's table, and its byte offset in the newest layout of that table.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub enum TableOffset {
    Core(usize),
    Amd(usize),
    Tools(usize),
}

/// Yields the name and the offset of every entry.
#[doc(hidden)]
pub fn iter_entries() -> impl Iterator<Item = (&'static CStr, TableOffset)> {
    core_table::ENTRIES.iter().chain(amd_table::ENTRIES).copied()
}
