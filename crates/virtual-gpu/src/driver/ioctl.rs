//! The ioctls of `/dev/kfd`. The structs are the used prefixes of those in `linux/kfd_ioctl.h`.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::slice;
use std::time::Duration;

use aqlhook::host::virtual_gpu::print_diagnostic;
use aqlhook::sync::Mutex;

use super::events::{KfdEventData, SIGNAL_EVENT};
use super::memory::{ADDRESS_LIMIT, BufferObject, PAGE_BYTES};
use super::queues::CreateQueueArgs;
use super::{Driver, Errno, clock, topology};

const GET_VERSION: u8 = 0x01;
const CREATE_QUEUE: u8 = 0x02;
const DESTROY_QUEUE: u8 = 0x03;
const SET_MEMORY_POLICY: u8 = 0x04;
const GET_CLOCK_COUNTERS: u8 = 0x05;
const UPDATE_QUEUE: u8 = 0x07;
const CREATE_EVENT: u8 = 0x08;
const DESTROY_EVENT: u8 = 0x09;
const SET_EVENT: u8 = 0x0A;
const RESET_EVENT: u8 = 0x0B;
const WAIT_EVENTS: u8 = 0x0C;
const SET_SCRATCH_BACKING_VA: u8 = 0x11;
const GET_TILE_CONFIG: u8 = 0x12;
const SET_TRAP_HANDLER: u8 = 0x13;
const GET_PROCESS_APERTURES_NEW: u8 = 0x14;
const ACQUIRE_VM: u8 = 0x15;
const ALLOC_MEMORY_OF_GPU: u8 = 0x16;
const FREE_MEMORY_OF_GPU: u8 = 0x17;
const MAP_MEMORY_TO_GPU: u8 = 0x18;
const UNMAP_MEMORY_FROM_GPU: u8 = 0x19;
const SET_CU_MASK: u8 = 0x1A;
const ALLOC_QUEUE_GWS: u8 = 0x1E;
const SET_XNACK_MODE: u8 = 0x21;
const AVAILABLE_MEMORY: u8 = 0x23;
/// ROCr 5.2 issues this at every start to query debugger support.
const OLD_DBG_TRAP: u8 = 0x82;

#[repr(C)]
struct UpdateQueueArgs {
    ring_base_address: u64,
    queue_id: u32,
    ring_size: u32,
    queue_percentage: u32,
}

#[repr(C)]
struct CreateEventArgs {
    event_page_offset: u64,
    event_trigger_data: u32,
    event_type: u32,
    auto_reset: u32,
    node_id: u32,
    event_id: u32,
    event_slot_index: u32,
}

#[repr(C)]
struct WaitEventsArgs {
    events_ptr: *mut KfdEventData,
    num_events: u32,
    wait_for_all: u32,
    timeout_millis: u32,
    wait_result: u32,
}

#[repr(C)]
struct GetProcessAperturesArgs {
    apertures: *mut ProcessDeviceApertures,
    num_of_nodes: u32,
}

/// Each aperture is its first and last address.
#[repr(C)]
struct ProcessDeviceApertures {
    lds: [u64; 2],
    scratch: [u64; 2],
    gpuvm: [u64; 2],
    gpu_id: u32,
}

#[repr(C)]
struct AllocMemoryOfGpuArgs {
    va_addr: u64,
    size: u64,
    handle: u64,
    /// On input, the host address of the memory to pin.
    mmap_offset: u64,
    gpu_id: u32,
    flags: u32,
}

#[repr(C)]
struct MapMemoryToGpuArgs {
    handle: u64,
    device_ids_array_ptr: u64,
    n_devices: u32,
    n_success: u32,
}

#[repr(C)]
struct AvailableMemoryArgs {
    available: u64,
    gpu_id: u32,
}

/// The numbers of the unsupported ioctls that have been reported, so that each is reported once.
#[derive(Default)]
pub(super) struct ReportedIoctls(Mutex<BTreeSet<u8>>);

impl Driver {
    /// Dispatches on `number` alone, because the size in a request code differs between releases.
    /// An error is an `errno` value.
    ///
    /// # Safety
    /// `arguments` points to the struct that `linux/kfd_ioctl.h` defines for `number`, and the
    /// memory that the struct names is valid as KFD requires.
    pub unsafe fn handle_ioctl(
        &'static self,
        number: u8,
        arguments: *mut c_void,
    ) -> Result<(), Errno> {
        // SAFETY: each arm casts `arguments` to a prefix of the struct for its `number`.
        unsafe {
            match number {
                // The first KFD version with which ROCr creates SDMA queues for an application.
                GET_VERSION => *arguments.cast() = [1u32, 17],
                GET_CLOCK_COUNTERS => {
                    let now = aqlhook::backend::read_boot_time();
                    *arguments.cast() =
                        [now / clock::NANOS_PER_TICK, now, now, clock::NANOS_PER_SECOND];
                }
                GET_PROCESS_APERTURES_NEW => self.get_apertures(&mut *arguments.cast()),
                SET_XNACK_MODE => match *arguments.cast::<i32>() {
                    1.. => return Err(libc::EPERM),
                    _ => *arguments.cast() = 0i32,
                },

                ALLOC_MEMORY_OF_GPU => self.allocate_memory(&mut *arguments.cast())?,
                FREE_MEMORY_OF_GPU => {
                    self.memory.free(*arguments.cast())?;
                    self.kernels.invalidate_caches();
                }
                MAP_MEMORY_TO_GPU | UNMAP_MEMORY_FROM_GPU => {
                    let arguments = &mut *arguments.cast::<MapMemoryToGpuArgs>();
                    if number == MAP_MEMORY_TO_GPU {
                        self.memory.map(arguments.handle)?;
                    }
                    arguments.n_success = arguments.n_devices;
                }
                AVAILABLE_MEMORY => {
                    let arguments = &mut *arguments.cast::<AvailableMemoryArgs>();
                    arguments.available =
                        self.memory.get_available_vram(self.find_gpu_index(arguments.gpu_id)?);
                }

                CREATE_EVENT => self.create_event(&mut *arguments.cast())?,
                DESTROY_EVENT => self.events.destroy(*arguments.cast())?,
                SET_EVENT => {
                    // A barrier may be waiting for this signal.
                    self.queues.wake_poller();
                    self.events.set(*arguments.cast())?;
                }
                RESET_EVENT => self.events.reset(*arguments.cast())?,
                WAIT_EVENTS => self.wait_events(&mut *arguments.cast())?,

                CREATE_QUEUE => self.create_queue(&mut *arguments.cast::<CreateQueueArgs>())?,
                UPDATE_QUEUE => {
                    let arguments = &*arguments.cast::<UpdateQueueArgs>();
                    self.queues
                        .set_suspended(arguments.queue_id, arguments.queue_percentage as u8 == 0)?;
                }
                DESTROY_QUEUE => self.queues.destroy(*arguments.cast())?,

                // These matter only to code that runs on a GPU.
                ACQUIRE_VM
                | SET_MEMORY_POLICY
                | SET_SCRATCH_BACKING_VA
                | SET_TRAP_HANDLER
                | SET_CU_MASK
                | ALLOC_QUEUE_GWS
                | GET_TILE_CONFIG => {}
                OLD_DBG_TRAP => return Err(libc::EINVAL),
                _ => return Err(self.reject_unsupported_ioctl(number)),
            }
        }
        Ok(())
    }

    fn reject_unsupported_ioctl(&self, number: u8) -> Errno {
        let name = match number {
            0x06 => "GET_PROCESS_APERTURES",
            0x0D..=0x10 | 0x26 => "DBG_*",
            0x1B => "GET_QUEUE_WAVE_STATE",
            0x1C => "GET_DMABUF_INFO",
            0x1D => "IMPORT_DMABUF",
            0x1F => "SMI_EVENTS",
            0x20 => "SVM",
            0x22 => "CRIU_OP",
            0x24 => "EXPORT_DMABUF",
            0x25 => "RUNTIME_ENABLE",
            0x80 => "IPC_IMPORT_HANDLE",
            0x81 => "IPC_EXPORT_HANDLE",
            0x83 => "CROSS_MEMORY_COPY",
            0x84 => "RLC_SPM",
            0x85 => "PC_SAMPLE",
            _ => "UNKNOWN",
        };
        if self.reported_ioctls.0.lock().insert(number) {
            print_diagnostic(format_args!(
                "the driver call {name} (ioctl {number:#04x}) is not modelled, and fails with EINVAL"
            ));
        }
        libc::EINVAL
    }

    /// # Safety
    /// `arguments.apertures` has room for `arguments.num_of_nodes` entries.
    unsafe fn get_apertures(&self, arguments: &mut GetProcessAperturesArgs) {
        let make_aperture = |start: u64| [start, start + u64::from(u32::MAX)];
        let aperture_count = self.options.gpu_count.min(arguments.num_of_nodes as usize);
        for gpu_index in 0..aperture_count {
            let apertures = ProcessDeviceApertures {
                lds: make_aperture(1 << 48),
                scratch: make_aperture(2 << 48),
                gpuvm: [4 * PAGE_BYTES, ADDRESS_LIMIT - 1],
                gpu_id: topology::get_gpu_id(gpu_index),
            };
            // SAFETY: `gpu_index < num_of_nodes`, the capacity of `arguments.apertures`.
            unsafe { arguments.apertures.add(gpu_index).write(apertures) };
        }
        arguments.num_of_nodes =
            if aperture_count == 0 { self.options.gpu_count } else { aperture_count } as u32;
    }

    fn allocate_memory(&self, arguments: &mut AllocMemoryOfGpuArgs) -> Result<(), Errno> {
        let AllocMemoryOfGpuArgs {
            va_addr: address,
            size,
            flags,
            mmap_offset: userptr_address,
            ..
        } = *arguments;
        let gpu_index = self.find_gpu_index(arguments.gpu_id)?;
        arguments.handle = self.memory.allocate(BufferObject {
            gpu_index,
            address,
            size,
            flags,
            userptr_address,
        })?;
        arguments.mmap_offset = address;
        Ok(())
    }

    fn create_event(&self, arguments: &mut CreateEventArgs) -> Result<(), Errno> {
        let id = self.events.create(arguments.event_type, arguments.auto_reset != 0)?;
        (arguments.event_id, arguments.event_slot_index, arguments.event_trigger_data) =
            (id, id, id);
        // ROCr gives the signal a mailbox only if `event_page_offset` is nonzero.
        arguments.event_page_offset = (arguments.event_type == SIGNAL_EVENT).into();
        Ok(())
    }

    /// # Safety
    /// `arguments.events_ptr` points to `arguments.num_events` entries.
    unsafe fn wait_events(&self, arguments: &mut WaitEventsArgs) -> Result<(), Errno> {
        // The caller has probably just rung a doorbell.
        self.queues.wake_poller();
        let event_data = match arguments.num_events {
            0 => &mut [],
            // SAFETY: `events_ptr` points to `count` entries that only this thread uses.
            count => unsafe { slice::from_raw_parts_mut(arguments.events_ptr, count as usize) },
        };
        let timeout = Duration::from_millis(arguments.timeout_millis.into());
        arguments.wait_result =
            (!self.events.wait(event_data, arguments.wait_for_all != 0, timeout)?).into();
        Ok(())
    }
}
