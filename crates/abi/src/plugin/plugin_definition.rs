//! How a plugin describes itself.

use std::ffi::{c_char, c_void};

use super::{DiscardFn, Failure, RawEvent, RawHost, RawQueue, RawRewriter, RewriteFn};

/// The version of this interface. It is incremented whenever a field or a constant is added.
pub const INTERFACE_VERSION: u32 = 2;

/// The only function that a plugin's library exports, under the name `aqlhook_negotiate`. It
/// receives the host's `INTERFACE_VERSION`, and returns a description that stays valid.
pub type NegotiateFn = unsafe extern "C" fn(host_version: u32) -> *const RawPlugin;

/// The plugin writes to the file that its `out` option names, or to stderr.
pub const NEEDS_OUTPUT: u64 = 1;
/// Dispatches carry their kernels, and code objects raise events.
pub const NEEDS_KERNELS: u64 = 2;
/// The plugin uses completions, gates or buffers.
pub const NEEDS_COMPLETION: u64 = 4;
/// Packets carry the thread and the time of their doorbells.
pub const NEEDS_ORIGIN: u64 = 8;
/// OpenCL calls raise events, and the host's `opencl_call` finds the call that caused a dispatch.
pub const NEEDS_OPENCL_CALLS: u64 = 16;
/// OpenCL's objects raise events, except `cl_event`s.
pub const NEEDS_OPENCL_OBJECTS: u64 = 32;
/// `cl_event`s raise events. The OpenCL runtime then profiles every command.
pub const NEEDS_OPENCL_EVENTS: u64 = 64;
/// Each packet that has a marker of this plugin, and that has no completion signal, is counted for
/// the host's `incomplete_count`. Such packets of a queue share one signal; no packet is added.
pub const NEEDS_COMPLETION_COUNT: u64 = 128;

/// Any text.
pub const OPTION_TEXT: u32 = 0;
/// An integer.
pub const OPTION_INTEGER: u32 = 1;
/// On or off, read as 1 or 0. The key alone means on.
pub const OPTION_FLAG: u32 = 2;
/// A duration with a unit, read as nanoseconds.
pub const OPTION_DURATION: u32 = 3;
/// A size, with or without a unit, read as bytes.
pub const OPTION_SIZE: u32 = 4;
/// A file path, read as an absolute path.
pub const OPTION_PATH: u32 = 5;
/// A regular expression.
pub const OPTION_PATTERN: u32 = 6;

/// One option that a plugin accepts.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RawOption {
    /// The key that users type.
    pub name: *const c_char,
    /// One of the `OPTION_` constants.
    pub kind: u32,
    /// One line of help.
    pub about: *const c_char,
    /// The value when none is given, as a user would type it. May be null.
    pub default_value: *const c_char,
}

/// Receives the reply to a command. Valid during one call.
#[derive(Debug)]
#[repr(C)]
pub struct RawReply {
    /// Appends text. With `is_error`, `aqlhook ctl` prints the whole reply on stderr and fails.
    pub write: unsafe extern "C" fn(
        reply: *mut RawReply,
        text: *const c_char,
        size: usize,
        is_error: bool,
    ),
}

/// Describes a plugin. Any function may be null.
///
/// The host serializes the functions that take the plugin's `state`, so `state` needs no lock.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RawPlugin {
    /// The size of this struct in bytes. Later versions append to it.
    pub size: usize,
    /// The oldest `INTERFACE_VERSION` that the plugin can run on.
    pub interface_version: u32,
    /// The name in messages.
    pub name: *const c_char,
    /// A one-line description of the plugin.
    pub about: *const c_char,
    /// The `NEEDS_` constants of the services that the plugin uses.
    pub needs: u64,
    /// The plugin's options.
    pub options: *const RawOption,
    /// The length of `options`.
    pub option_count: usize,
    /// Help text with one line for each command. May be null.
    pub commands: *const c_char,
    /// Starts the plugin, and may set `state`. `host` is valid until `destroy` has returned.
    /// Without this function, the plugin's state is its host.
    pub create: Option<
        unsafe extern "C-unwind" fn(host: *const RawHost, state: *mut *mut c_void) -> Failure,
    >,
    /// The rewriter of every queue, with the host as its state, unless `create_rewriter` replaces
    /// it.
    pub rewrite: RewriteFn,
    /// Sets up `rewriter` for a new queue. On entry, `rewriter` has `rewrite` as its function and
    /// the host as its state. `queue` is valid until the rewriter is destroyed.
    pub create_rewriter: Option<
        unsafe extern "C-unwind" fn(
            state: *mut c_void,
            queue: *const RawQueue,
            rewriter: *mut RawRewriter,
        ) -> Failure,
    >,
    /// Handles an event of a queue, a GPU, a code object or OpenCL.
    pub event:
        Option<unsafe extern "C-unwind" fn(state: *mut c_void, event: *const RawEvent) -> Failure>,
    /// Called at the interval that the host's `tick_every` has set.
    pub tick: Option<unsafe extern "C-unwind" fn(state: *mut c_void) -> Failure>,
    /// Handles a command of `count` words from `aqlhook ctl`.
    pub command: Option<
        unsafe extern "C-unwind" fn(
            state: *mut c_void,
            words: *const *const c_char,
            count: usize,
            reply: *mut RawReply,
        ) -> Failure,
    >,
    /// Called at process exit, after the plugin's rewriters have been destroyed.
    pub finish: Option<unsafe extern "C-unwind" fn(state: *mut c_void) -> Failure>,
    /// Frees the state, in hosts that outlive their plugins.
    pub destroy: DiscardFn,
    /// With `NEEDS_OUTPUT`, the value of `out` when none is given. Null for stderr.
    pub default_output: *const c_char,
}
