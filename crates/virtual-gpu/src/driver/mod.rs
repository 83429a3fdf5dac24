//! An in-process implementation of the KFD kernel driver, on which unmodified ROCr and HIP run.
//!
//! It executes no GPU code. `ioctl` dispatches ROCr's calls to `memory`, `events` and `queues`. One
//! thread polls the queues, which are AQL (`compute`) or copy queues (`sdma`).

mod builtin;
mod clock;
mod compute;
mod control;
mod events;
mod ioctl;
mod kernels;
mod memory;
mod queues;
mod scratch;
mod sdma;
mod symbols;
mod topology;

use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::ptr;
use std::sync::Once;
use std::sync::atomic::{AtomicPtr, Ordering};

use aqlhook::host::virtual_gpu::{
    Architecture, OPTIONS_VARIABLE, VirtualGpuOptions, print_diagnostic,
};

pub use clock::TICKS_PER_SECOND;
pub use control::{CONTROL_TABLE, ControlTable};
use events::KfdEventTable;
use kernels::KernelResolver;
use memory::{BadAddress, GpuAddressSpace};
use queues::KfdQueueTable;
pub use topology::TOPOLOGY_PATH;

static CURRENT_DRIVER: AtomicPtr<Driver> = AtomicPtr::new(ptr::null_mut());

/// An `errno` value.
type Errno = i32;

/// The GPUs of one process.
pub struct Driver {
    options: VirtualGpuOptions,
    memory: GpuAddressSpace,
    events: KfdEventTable,
    queues: KfdQueueTable,
    kernels: KernelResolver,
    reported_ioctls: ioctl::ReportedIoctls,
}

impl Driver {
    /// Returns this process's driver, if it is initialized.
    pub fn current() -> Option<&'static Self> {
        // SAFETY: a driver that was stored in `CURRENT_DRIVER` is never freed.
        unsafe { CURRENT_DRIVER.load(Ordering::Acquire).as_ref() }
    }

    /// Returns this process's driver. If initialization fails, prints the error to stderr once.
    pub fn get_or_init() -> Option<&'static Self> {
        if Self::current().is_none() {
            // ROCr opens several files before it fails.
            static REPORT: Once = Once::new();
            let report_error =
                |cause| REPORT.call_once(|| print_diagnostic(format_args!("{cause}")));
            let driver = Self::new().map_err(report_error).ok()?;
            let driver = Box::into_raw(Box::new(driver));
            let order = (Ordering::AcqRel, Ordering::Acquire);
            // SAFETY: the handlers take no arguments, and a driver that lost the race is unshared.
            unsafe {
                match CURRENT_DRIVER.compare_exchange(ptr::null_mut(), driver, order.0, order.1) {
                    Ok(_) => {
                        libc::pthread_atfork(None, None, Some(reset_after_fork));
                        libc::atexit(report_unused_faults);
                    }
                    Err(_) => drop(Box::from_raw(driver)),
                }
            }
        }
        Self::current()
    }

    fn new() -> aqlhook::Result<Self> {
        let options_text = std::env::var_os(OPTIONS_VARIABLE).unwrap_or_default();
        let options = VirtualGpuOptions::parse(&options_text.to_string_lossy())
            .map_err(|cause| format!("{OPTIONS_VARIABLE}: {cause}"))?;
        if options.architecture == Architecture::Gfx942 && is_rocr_older_than_5_6() {
            return Err("this ROCr is too old for arch=gfx942; use ROCm 6, or arch=gfx90a".into());
        }
        Ok(Self {
            memory: GpuAddressSpace::new(options.gpu_count)
                .map_err(|cause| format!("cannot create the GPU address space: {cause}"))?,
            events: KfdEventTable::default(),
            queues: KfdQueueTable::default(),
            kernels: KernelResolver::new(&options.faults),
            reported_ioctls: ioctl::ReportedIoctls::default(),
            options,
        })
    }

    /// Opens a descriptor that emulates `/dev/kfd` or a render node.
    pub fn open_device(&self) -> io::Result<OwnedFd> {
        self.memory.file().try_clone().map(OwnedFd::from)
    }

    /// Whether `descriptor` came from [`Self::open_device`].
    pub fn is_device(&self, descriptor: RawFd) -> bool {
        self.memory.is_backing_file(descriptor)
    }

    fn raise_memory_fault(&self, gpu_index: usize, BadAddress(address): BadAddress) {
        self.events.raise_memory_fault(topology::get_gpu_id(gpu_index), address);
    }

    fn reset_gpu(&self, gpu_index: usize) {
        self.queues.suspend_all_on_gpu(gpu_index);
        if !self.events.raise_hw_exception(topology::get_gpu_id(gpu_index)) {
            print_diagnostic(format_args!(
                "GPU {gpu_index} has been reset; this ROCr has no event for that, so the program sees a hang"
            ));
        }
    }
}

/// ROCr before 5.6 does not recognize gfx942, and then crashes.
fn is_rocr_older_than_5_6() -> bool {
    // SAFETY: `RTLD_NOLOAD` runs no constructor, and `dlclose` releases only our reference.
    unsafe {
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
        let rocr = libc::dlopen(c"libhsa-runtime64.so.1".as_ptr(), flags);
        !rocr.is_null() && {
            let symbol_since_5_6 =
                libc::dlsym(rocr, c"hsa_amd_memory_async_copy_on_engine".as_ptr());
            libc::dlclose(rocr);
            symbol_since_5_6.is_null()
        }
    }
}

/// The parent's threads and queues do not exist in a child, which initializes its own driver.
extern "C" fn reset_after_fork() {
    CURRENT_DRIVER.store(ptr::null_mut(), Ordering::Release);
}

extern "C" fn report_unused_faults() {
    if let Some(driver) = Driver::current() {
        driver.kernels.report_unused_faults();
    }
}
