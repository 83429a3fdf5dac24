//! The types of AMD's `vdi_agent_amd.h`, version 1.0.
#![allow(missing_docs, reason = "each has the name that AMD gives it")]

use std::ffi::c_void;
use std::mem::offset_of;

pub use opencl_sys::cl_icd::cl_icd_dispatch as Table;

pub const AGENT_INTERFACE_VERSION: i32 = 100;

/// The size of the OpenCL 2.2 table. The runtime has no more, and does not check the requested
/// size.
pub const DISPATCH_TABLE_BYTES: usize = offset_of!(Table, clCreateBufferWithProperties);

pub const CONTEXT_EVENTS: u64 = 1;
pub const COMMAND_QUEUE_EVENTS: u64 = 2;
pub const EVENT_EVENTS: u64 = 4;

pub const ADD_CAPABILITIES: u32 = 0;
pub const RELINQUISH_CAPABILITIES: u32 = 1;

#[repr(C)]
pub struct VdiAgent {
    pub get_version_number: unsafe extern "C" fn(*const Self, *mut i32) -> i32,
    pub get_platform: unsafe extern "C" fn(*const Self, *mut *mut c_void) -> i32,
    pub get_time: unsafe extern "C" fn(*const Self, *mut i64) -> i32,
    pub set_callbacks: unsafe extern "C" fn(*const Self, *const VdiAgentCallbacks, usize) -> i32,
    pub get_potential_capabilities: unsafe extern "C" fn(*const Self, *mut u64) -> i32,
    pub get_capabilities: unsafe extern "C" fn(*const Self, *mut u64) -> i32,
    pub set_capabilities: unsafe extern "C" fn(*const Self, *const u64, u32) -> i32,
    pub get_icd_dispatch_table: unsafe extern "C" fn(*const Self, *mut Table, usize) -> i32,
    pub set_icd_dispatch_table: unsafe extern "C" fn(*const Self, *const Table, usize) -> i32,
}

/// The first 7 of 18 callbacks. The runtime initializes the others to null, and never calls them.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct VdiAgentCallbacks {
    pub context_create: Option<extern "C" fn(*const VdiAgent, usize)>,
    pub context_free: Option<extern "C" fn(*const VdiAgent, usize)>,
    pub command_queue_create: Option<extern "C" fn(*const VdiAgent, usize)>,
    pub command_queue_free: Option<extern "C" fn(*const VdiAgent, usize)>,
    pub event_create: Option<extern "C" fn(*const VdiAgent, usize, u32)>,
    pub event_free: Option<extern "C" fn(*const VdiAgent, usize)>,
    pub event_status_changed: Option<extern "C" fn(*const VdiAgent, usize, i32, i64)>,
}
