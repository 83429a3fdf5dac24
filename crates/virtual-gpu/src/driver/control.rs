//! The C interface for tests. `include/aqlhook_virtual_gpu.h` describes it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;

use aqlhook::aql::{AmdQueue, Packet};

use super::Driver;
use super::kernels::ResolvedKernel;

type PacketCallbackFn = unsafe extern "C" fn(*const PacketInfo, *mut c_void);

/// `aqlhook_gpu_packet`.
#[repr(C)]
pub(super) struct PacketInfo {
    bytes: Packet,
    queue: *const AmdQueue,
    queue_id: u64,
    packet_id: u64,
    kernel_name: *const c_char,
    arguments: u64,
}

impl PacketInfo {
    /// The result points into `kernel.name`, so it must not outlive `kernel`.
    ///
    /// # Safety
    /// `queue` points to a live [`AmdQueue`].
    pub unsafe fn new(
        queue: *const AmdQueue,
        packet_id: u64,
        packet: &Packet,
        kernel: Option<&ResolvedKernel>,
    ) -> Self {
        let name = kernel.and_then(|kernel| kernel.name.as_deref());
        Self {
            bytes: *packet,
            queue,
            // SAFETY: `queue` points to a live `AmdQueue`.
            queue_id: unsafe { (*queue).hsa_queue.id },
            packet_id,
            kernel_name: name.map_or(ptr::null(), CStr::as_ptr),
            arguments: packet.launch().map_or(0, |launch| launch.kernarg_address()),
        }
    }
}

/// A callback that a test registered, and the address of its user data.
#[derive(Clone, Copy)]
pub(super) struct PacketCallback(PacketCallbackFn, usize);

impl PacketCallback {
    fn new(function: Option<PacketCallbackFn>, user_data: *mut c_void) -> Option<Self> {
        function.map(|function| Self(function, user_data as usize))
    }

    pub fn call(self, packet_info: &PacketInfo) {
        // SAFETY: the callback was registered with this user data, for calls from any thread.
        unsafe { self.0(packet_info, self.1 as *mut c_void) };
    }
}

/// `aqlhook_virtual_gpu`.
#[repr(C)]
pub struct ControlTable {
    size: usize,
    bind: unsafe extern "C" fn(*const c_char, Option<PacketCallbackFn>, *mut c_void) -> c_int,
    observe: unsafe extern "C" fn(Option<PacketCallbackFn>, *mut c_void) -> c_int,
    pause: extern "C" fn(u64) -> c_int,
    resume: extern "C" fn(u64) -> c_int,
    step: extern "C" fn(u64, u64) -> i64,
}

/// The table that the library exports as `aqlhook_virtual_gpu_control`.
pub const CONTROL_TABLE: ControlTable = ControlTable {
    size: size_of::<ControlTable>(),
    bind: bind_kernel,
    observe: set_observer,
    pause: pause_queue,
    resume: resume_queue,
    step: step_queue,
};

fn to_status_code(outcome: Option<()>) -> c_int {
    outcome.map_or(-1, |()| 0)
}

unsafe extern "C" fn bind_kernel(
    name: *const c_char,
    function: Option<PacketCallbackFn>,
    user_data: *mut c_void,
) -> c_int {
    let Some(driver) = Driver::get_or_init().filter(|_| !name.is_null()) else { return -1 };
    // SAFETY: `name` is not null, and the header requires a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    driver.kernels.bind_callback(&name, PacketCallback::new(function, user_data));
    0
}

unsafe extern "C" fn set_observer(
    function: Option<PacketCallbackFn>,
    user_data: *mut c_void,
) -> c_int {
    let Some(driver) = Driver::get_or_init() else { return -1 };
    driver.kernels.set_observer(PacketCallback::new(function, user_data));
    0
}

fn set_paused(queue_id: u64, is_paused: bool) -> Option<()> {
    let queues = &Driver::current()?.queues;
    queues.find_by_hsa_id(queue_id)?.set_paused(is_paused);
    queues.wake_poller();
    Some(())
}

extern "C" fn pause_queue(queue_id: u64) -> c_int {
    to_status_code(set_paused(queue_id, true))
}

extern "C" fn resume_queue(queue_id: u64) -> c_int {
    to_status_code(set_paused(queue_id, false))
}

extern "C" fn step_queue(queue_id: u64, packet_limit: u64) -> i64 {
    let queue = Driver::current().and_then(|driver| driver.queues.find_by_hsa_id(queue_id));
    queue.and_then(|queue| queue.run_packets(packet_limit)).map_or(-1, |count| count as i64)
}
