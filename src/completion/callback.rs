//! A plugin's closure, stored by the framework.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use crate::abi::{DiscardFn, Failure, MAX_CALLBACK_BYTES};
use crate::registry::PluginState;

/// A plugin's function with its data. It is either called or discarded, once.
///
/// It is initialized at its final address, and used there: a move would read all of it just after
/// parts were written, and that stalls the processor for longer than the rest of a launch takes.
#[repr(C)]
pub struct PluginCallback<F> {
    function: F,
    discard: DiscardFn,
    /// Not an `Arc`: the reference count would bounce between the launching thread and the worker.
    plugin: NonNull<PluginState>,
    size: usize,
    data: MaybeUninit<[u64; MAX_CALLBACK_BYTES / 8]>,
}

/// The data of a callback, where the plugin has it.
#[derive(Clone, Copy)]
pub struct CallbackData {
    pub discard: DiscardFn,
    pub data: *const c_void,
    pub size: usize,
}

impl<F: Copy> PluginCallback<F> {
    /// # Safety
    /// `plugin` outlives the callback, which is not called before it has been filled.
    #[inline(always)]
    pub unsafe fn without_data(function: F, plugin: &PluginState) -> Self {
        Self {
            function,
            discard: None,
            plugin: plugin.into(),
            size: 0,
            data: MaybeUninit::uninit(),
        }
    }

    /// # Safety
    /// `data` points at `size` bytes, no more than [`MAX_CALLBACK_BYTES`], which may be moved to
    /// another thread. `discard` may be called with a copy of them.
    #[inline(always)]
    pub unsafe fn set_data(&mut self, CallbackData { discard, data, size }: CallbackData) {
        (self.discard, self.size) = (discard, size);
        let destination = self.data.as_mut_ptr().cast();
        // SAFETY: `data` points to `size` bytes, which fit in `self.data`. The usual sizes avoid a
        // call of `memcpy`.
        unsafe {
            match size {
                0 => {}
                8 => data.copy_to_nonoverlapping(destination, 8),
                _ => data.copy_to_nonoverlapping(destination, size),
            }
        }
    }

    /// Moves the callback. `store` stores an empty callback at the destination, whose data is then
    /// set.
    ///
    /// # Safety
    /// `self` is not called or moved again.
    #[inline(always)]
    pub unsafe fn move_to<'a>(&mut self, store: impl FnOnce(Self) -> &'a mut Self)
    where
        F: 'a,
    {
        // SAFETY: `moved` inherits the plugin and the data of `self`, which is not used again.
        unsafe {
            let moved = store(Self::without_data(self.function, self.plugin()));
            let (discard, data) = (self.discard.take(), self.data.as_ptr().cast());
            moved.set_data(CallbackData { discard, data, size: self.size });
        }
    }

    /// Moves the callback out, where speed does not matter.
    ///
    /// # Safety
    /// As for [`Self::move_to`].
    pub unsafe fn take(&mut self) -> Self {
        Self { discard: self.discard.take(), ..*self }
    }

    /// Passes the function and its data to `call`, unless the plugin has ended meanwhile.
    ///
    /// # Safety
    /// `call` returns null or a C string, and this callback is not called again.
    #[inline]
    pub unsafe fn call(&mut self, call: impl FnOnce(F, *mut c_void) -> Failure) {
        if !self.plugin().has_ended() {
            self.discard = None;
            let failure = call(self.function, self.data.as_mut_ptr().cast());
            // SAFETY: `call` returns null or a C string.
            unsafe { self.plugin().check_failure(failure) };
        }
    }

    /// Like [`Self::call`], with sole use of the plugin's state, which `call` gets before the data.
    ///
    /// # Safety
    /// `call` returns null or a C string, and this callback is not called again.
    #[inline]
    pub unsafe fn call_with_state(
        &mut self,
        call: impl FnOnce(F, *mut c_void, *mut c_void) -> Failure,
    ) {
        // SAFETY: `call` returns null or a C string, and the plugin outlives the callback.
        unsafe {
            self.plugin.as_ref().call_with_state(|state| {
                self.discard = None;
                call(self.function, state, self.data.as_mut_ptr().cast())
            });
        }
    }
}

impl<F> PluginCallback<F> {
    #[inline]
    pub fn function(&self) -> &F {
        &self.function
    }

    #[inline]
    pub fn plugin(&self) -> &PluginState {
        // SAFETY: `without_data` requires the plugin to outlive the callback.
        unsafe { self.plugin.as_ref() }
    }
}

// SAFETY: `PluginState` is `Sync`, and `set_data` asks for data that may move between threads.
unsafe impl<F: Send> Send for PluginCallback<F> {}

impl<F> Drop for PluginCallback<F> {
    #[inline]
    fn drop(&mut self) {
        if let Some(discard) = self.discard {
            // SAFETY: the contract of `set_data` allows this call, and the data has not been used.
            unsafe { self.plugin.as_ref().check_failure(discard(self.data.as_mut_ptr().cast())) };
        }
    }
}
