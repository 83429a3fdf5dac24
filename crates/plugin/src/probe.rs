//! The buffers that a clone writes its results to.

use std::marker::PhantomData;

use bytemuck::Pod;

use crate::Completion;

/// One dispatch's buffer of `T`s, from
/// [`Emitter::swap_with_probe`](crate::Emitter::swap_with_probe).
#[derive(Clone, Copy, Debug)]
pub struct Probe<T> {
    address: u64,
    count: usize,
    values: PhantomData<fn() -> T>,
}

impl<T: Pod> Probe<T> {
    pub(super) fn new(address: u64, count: usize) -> Self {
        const { assert!(align_of::<T>() <= 64, "a probe buffer is aligned to 64") };
        Self { address, count, values: PhantomData }
    }

    /// The buffer's GPU address, for a prologue or an epilogue.
    pub fn address(self) -> u64 {
        self.address
    }

    /// The buffer's contents after the dispatch.
    ///
    /// # Panics
    /// If `completion` belongs to another dispatch.
    #[track_caller]
    pub fn read(self, completion: &Completion) -> &[T] {
        let (index, offset) = self.find_buffer(completion);
        let start = completion.read_buffer(index)[offset..].as_ptr();
        // SAFETY: `count` values lie in that slice at a multiple of 64, and any bytes are a `T`.
        unsafe { std::slice::from_raw_parts(start.cast(), self.count) }
    }

    /// The index of the buffer of `completion` that contains this probe, and the probe's offset in
    /// it.
    #[track_caller]
    fn find_buffer(self, completion: &Completion) -> (usize, usize) {
        let end = self.address + (self.count * size_of::<T>()) as u64;
        let found = completion.buffers().iter().enumerate().find_map(|(index, buffer)| {
            let offset = self.address.checked_sub(buffer.bytes as u64)?;
            (end <= buffer.bytes as u64 + buffer.size as u64).then_some((index, offset as usize))
        });
        found.expect("the probe does not belong to the dispatch of `completion`")
    }
}

/// One kernel's buffer of `T`s, from
/// [`Emitter::swap_with_shared_probe`](crate::Emitter::swap_with_shared_probe).
#[derive(Clone, Copy, Debug)]
pub struct SharedProbe<T>(pub(super) Probe<T>);

impl<T: Pod> SharedProbe<T> {
    /// The buffer's GPU address, for a prologue or an epilogue.
    pub fn address(self) -> u64 {
        self.0.address
    }

    /// The buffer's current contents. Later launches may be writing to it concurrently.
    ///
    /// # Panics
    /// If the dispatch of `completion` did not use this buffer.
    #[track_caller]
    pub fn read(self, completion: &Completion) -> impl ExactSizeIterator<Item = T> {
        self.0.find_buffer(completion);
        let start = self.0.address as *const T;
        // SAFETY: `completion` keeps the buffer allocated, and any bytes are a `T`.
        (0..self.0.count).map(move |index| unsafe { start.add(index).read_volatile() })
    }
}
