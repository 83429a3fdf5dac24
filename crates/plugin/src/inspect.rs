//! Queries of queues, signals and memory. They are safe for any handle or address.

use crate::abi::QueueIndices;
use crate::aql::Signal;
use crate::{CodeObject, Host, Queue};

impl Host {
    /// The indices of the hardware ring behind `queue`. `None` if the queue has been destroyed.
    pub fn queue_indices(&self, queue: &Queue) -> Option<QueueIndices> {
        let mut indices = QueueIndices { read: 0, write: 0 };
        // SAFETY: `self` retains the host, and both pointers come from references.
        unsafe { (self.table().queue_indices)(self.raw(), queue.raw(), &mut indices) }
            .then_some(indices)
    }

    /// How many counted packets of `queue` are on hardware and have not completed; see
    /// [`Needs::COMPLETION_COUNT`](crate::Needs::COMPLETION_COUNT). `None` if the queue has been
    /// destroyed, or has no count.
    pub fn incomplete_count(&self, queue: &Queue) -> Option<u64> {
        let mut count = 0;
        // SAFETY: this handle holds a reference to the host, and both pointers come from
        // references.
        unsafe { (self.table().incomplete_count)(self.raw(), queue.raw(), &mut count) }
            .then_some(count)
    }

    /// The value of `signal`. `None` if the handle is not a signal, or has been destroyed and not
    /// reused. Under ROCr it costs a system call.
    pub fn signal_value(&self, signal: Signal) -> Option<i64> {
        let mut value = 0;
        // SAFETY: `self` retains the host, and `value` is writable.
        unsafe { (self.table().signal_value)(self.raw(), signal.0, &mut value) }.then_some(value)
    }

    /// Copies memory that the host has mapped, such as a kernel's arguments. Unlike
    /// [`Self::read_memory`] it never waits for a GPU, so it works after a hang or a fault.
    pub fn peek_memory(&self, address: u64, size: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0u8; size];
        // SAFETY: `self` retains the host, and `bytes` has `size` elements.
        unsafe { (self.table().peek_memory)(self.raw(), address, bytes.as_mut_ptr().cast(), size) }
            .then_some(bytes)
    }

    /// The loaded code object whose image contains `address`. Needs
    /// [`Needs::KERNELS`](crate::Needs::KERNELS).
    pub fn code_object_at(&self, address: u64) -> Option<CodeObject> {
        // SAFETY: `self` retains the host, which returns null or a reference that the caller owns.
        unsafe { CodeObject::from_owned_raw((self.table().code_object_at)(self.raw(), address)) }
    }

    /// Whether the plugin is paused. Its rewriters then receive no packets; ticks and events
    /// continue.
    pub fn is_paused(&self) -> bool {
        // SAFETY: `self` retains the host.
        unsafe { (self.table().is_paused)(self.raw()) }
    }
}
