//! A plugin's handle to the framework.

use std::ffi::{CStr, CString, OsStr};
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use crate::abi::{HostTable, RawHost, RawValue};
use crate::{Agent, FromOption, Output, Result};

/// Gives a plugin its options and the framework's services. Clone the handle to store it.
pub struct Host(*const RawHost);

// SAFETY: any thread may call the host's table.
unsafe impl Send for Host {}
// SAFETY: as for `Send`.
unsafe impl Sync for Host {}

impl Host {
    /// # Safety
    /// `raw` is a valid host.
    pub(super) unsafe fn retain_raw(raw: *const RawHost) -> Self {
        let host = Self(raw);
        // SAFETY: `raw` points to a valid host.
        unsafe { (host.table().retain)(raw) };
        host
    }

    pub(super) fn raw(&self) -> *const RawHost {
        self.0
    }

    pub(super) fn table(&self) -> &HostTable {
        // SAFETY: this reference keeps the host valid.
        unsafe { &*(*self.0).table }
    }

    /// Reads one of the plugin's options. Use an `Option` for `T` if the option has no default.
    ///
    /// # Errors
    /// If the option is missing, out of `T`'s range, or not declared in the plugin's
    /// [`Info`](crate::Info).
    pub fn option<T: FromOption>(&self, name: &str) -> Result<T> {
        let mut value = RawValue { text: std::ptr::null(), number: 0 };
        // SAFETY: `self` retains the host, the name is a C string, and `value` is writable.
        if !unsafe { (self.table().option)(self.0, CString::new(name)?.as_ptr(), &mut value) } {
            return Err(format!("option `{name}` is not declared in the plugin's `Info`").into());
        }
        if value.text.is_null() {
            return T::absent().ok_or_else(|| format!("missing required option `{name}`").into());
        }
        // SAFETY: `self` retains the host, which owns this C string.
        let text = unsafe { CStr::from_ptr(value.text) }.to_string_lossy();
        T::from_option(&text, value.number)
            .ok_or_else(|| format!("`{name}={text}` is out of range").into())
    }

    /// The file that `out=PATH` names, or stderr. The option needs
    /// [`Needs::OUTPUT`](crate::Needs::OUTPUT).
    pub fn output(&self) -> Output {
        Output(self.clone())
    }

    /// The resolved path of the output file: placeholders are expanded, and it may be a sibling of
    /// the requested path. `None` for stderr, and after a write error.
    ///
    /// Like the first write, it creates the file or replaces an earlier run's.
    pub fn output_path(&self) -> Option<&Path> {
        // SAFETY: `self` retains the host, which owns the returned C string.
        let path = unsafe {
            let path = (self.table().output_path)(self.0);
            (!path.is_null()).then(|| CStr::from_ptr(path))?
        };
        Some(OsStr::from_bytes(path.to_bytes()).as_ref())
    }

    /// Prints one line on stderr, after the plugin's name.
    pub fn warn(&self, text: impl fmt::Display) {
        // SAFETY: `self` retains the host, and the C string outlives the call.
        unsafe {
            (self.table().warn)(self.0, aqlhook_abi::text::to_c_string(&text.to_string()).as_ptr())
        }
    }

    /// Writes `text` in one piece to the stderr that the process had when the runtime started, even
    /// if the program has since reused descriptor 2.
    pub fn write_stderr(&self, text: &str) {
        // SAFETY: `self` retains the host, which only reads `text`.
        unsafe { (self.table().write_stderr)(self.0, text.as_ptr().cast(), text.len()) }
    }

    /// The id that all processes of this run share, for telling apart the outputs of several runs.
    pub fn run_id(&self) -> &str {
        // SAFETY: the result is a C string that lives as long as the host, which `self` retains.
        let run_id = unsafe { CStr::from_ptr((self.table().run_id)(self.0)) };
        run_id.to_str().unwrap_or_default()
    }

    /// Records that the plugin has found an error in the application, for `--error-exitcode`.
    pub fn count_finding(&self) {
        // SAFETY: `self` retains the host.
        unsafe { (self.table().count_finding)(self.0) }
    }

    /// Sets the interval between calls of [`Plugin::tick`](crate::Plugin::tick). A `period` of zero
    /// stops the calls.
    pub fn tick_every(&self, period: Duration) {
        // SAFETY: `self` retains the host.
        unsafe {
            (self.table().tick_every)(self.0, period.as_nanos().try_into().unwrap_or(u64::MAX))
        }
    }

    /// The host's clock, `CLOCK_BOOTTIME`, in nanoseconds. All timestamps use this clock.
    pub fn now(&self) -> u64 {
        // SAFETY: `self` retains the host.
        unsafe { (self.table().now)(self.0) }
    }

    /// A clock for timeouts, in nanoseconds. It advances only while [`Self::tick_every`] has
    /// enabled ticks, and excludes the time for which job control or a debugger stops the process.
    ///
    /// A stop is detected by a tick that is more than 100 ms late, so choose a tick period well
    /// below the timeout.
    pub fn running_time(&self) -> u64 {
        // SAFETY: this handle holds a reference to the host.
        unsafe { (self.table().running_time)(self.0) }
    }

    /// The GPUs that are visible to the process.
    pub fn agents(&self) -> impl Iterator<Item = &'static Agent> {
        // SAFETY: `self` retains the host, and agents are valid for the life of the process.
        (0..).map_while(|index| unsafe { Agent::from_raw((self.table().agent)(self.0, index)) })
    }

    /// Converts a reading of a GPU's clock, such as one that a kernel has stored, to the host's.
    pub fn gpu_ticks_to_time(&self, agent: &Agent, ticks: u64) -> u64 {
        // SAFETY: `self` retains the host, and `agent` is one of its agents.
        unsafe { (self.table().gpu_ticks_to_time)(self.0, agent.raw(), ticks) }
    }

    /// Copies host or device memory. A copy from the device waits for the GPU, so call this from a
    /// callback such as [`Edit::before_resume`](crate::Edit::before_resume), not from a rewriter.
    ///
    /// # Errors
    /// If the range at `address` is not mapped.
    pub fn read_memory<T: bytemuck::Pod>(&self, address: u64, values: &mut [T]) -> Result {
        let size = size_of_val(values);
        // SAFETY: `self` retains the host, `values` has `size` bytes, and any bytes are a valid
        // `T`.
        match unsafe {
            (self.table().read_memory)(self.0, address, values.as_mut_ptr().cast(), size)
        } {
            true => Ok(()),
            false => Err(format!("cannot read {size} bytes at {address:#x}").into()),
        }
    }
}

impl Clone for Host {
    fn clone(&self) -> Self {
        // SAFETY: this reference keeps the host valid.
        unsafe { Self::retain_raw(self.0) }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // SAFETY: `self` owns one reference count, and is not used again.
        unsafe { (self.table().release)(self.0) };
    }
}
