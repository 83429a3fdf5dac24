//! How a rewriter swaps a kernel, and adds kernels around it.

use std::ptr;

use bytemuck::Pod;
use smallvec::SmallVec;

use crate::abi::{RawBytes, RawSideKernel, RawSwap};
use crate::{
    Arguments, Clones, Completion, Declined, Dispatch, Edit, Emitter, Kernel, Probe, SharedProbe,
};

#[inline]
fn to_raw_values(values: &[&[u8]]) -> SmallVec<RawBytes, 16> {
    values
        .iter()
        .map(|value| RawBytes { bytes: value.as_ptr().cast(), size: value.len() })
        .collect()
}

/// These methods need [`Needs::KERNELS`](crate::Needs::KERNELS),
/// [`Needs::COMPLETION`](crate::Needs::COMPLETION) and
/// [`Rewriter::with_swaps`](crate::Rewriter::with_swaps).
///
/// If a swap is declined, the dispatch is forwarded unchanged. A warning is printed once for each
/// kernel and reason, unless the reason is that the kernel has no clone.
impl<P> Emitter<'_, P> {
    /// Replaces the kernel with its clone, whose last argument points to `count` zeroed `T`s. Once
    /// the clone has completed, `callback` receives those values. `callback` may capture 80 bytes.
    #[inline]
    pub fn instrument<'d, T: Pod>(
        &mut self,
        dispatch: Dispatch<'d>,
        clones: &Clones,
        count: usize,
        callback: impl FnOnce(&mut P, &Completion, &[T]) + Send + 'static,
    ) -> Result<(), Declined<'d>> {
        let probe = self.swap_with_probe(dispatch, clones.of(dispatch.kernel())?, (), count)?;
        self.forward(dispatch).on_complete(move |plugin, completion| {
            callback(plugin, completion, probe.read(completion));
        });
        Ok(())
    }

    /// Runs `clone` instead of the dispatch's kernel, with `extra` after its arguments.
    #[inline]
    pub fn swap<'d>(
        &mut self,
        dispatch: Dispatch<'d>,
        clone: &Kernel,
        extra: impl Arguments,
    ) -> Result<(), Declined<'d>> {
        self.request_swap(dispatch, clone, extra, 0, false).map(|_| ())
    }

    /// Like [`Self::swap`], with the address of `count` zeroed `T`s as the last argument.
    ///
    /// # Panics
    /// If the probe's size would be 0.
    #[inline]
    pub fn swap_with_probe<'d, T: Pod>(
        &mut self,
        dispatch: Dispatch<'d>,
        clone: &Kernel,
        extra: impl Arguments,
        count: usize,
    ) -> Result<Probe<T>, Declined<'d>> {
        let address =
            self.request_swap(dispatch, clone, extra, compute_probe_size::<T>(count), false)?;
        Ok(Probe::new(address, count))
    }

    /// Like [`Self::swap_with_probe`], with one buffer for all of the kernel's launches. It is
    /// zeroed once, and is freed with the kernel.
    #[inline]
    pub fn swap_with_shared_probe<'d, T: Pod>(
        &mut self,
        dispatch: Dispatch<'d>,
        clone: &Kernel,
        extra: impl Arguments,
        count: usize,
    ) -> Result<SharedProbe<T>, Declined<'d>> {
        let address =
            self.request_swap(dispatch, clone, extra, compute_probe_size::<T>(count), true)?;
        Ok(SharedProbe(Probe::new(address, count)))
    }

    #[inline]
    fn request_swap<'d>(
        &mut self,
        dispatch: Dispatch<'d>,
        clone: &Kernel,
        extra: impl Arguments,
        probe_size: usize,
        probe_is_shared: bool,
    ) -> Result<u64, Declined<'d>> {
        let values = to_raw_values(extra.bytes().as_ref());
        let mut swap = RawSwap {
            size: size_of::<RawSwap>(),
            clone: clone.as_raw(),
            values: values.as_ptr(),
            value_count: values.len(),
            probe_size,
            probe_is_shared,
            probe: ptr::null_mut(),
            declined: ptr::null(),
        };
        // SAFETY: `out` is valid during the `rewrite` call, and `clone` and `values` outlive
        // `swap`.
        self.forward(dispatch)
            .apply_edit(|table, out, position| unsafe { (table.swap)(out, position, &mut swap) });
        match swap.declined.is_null() {
            true => Ok(swap.probe as u64),
            // SAFETY: `declined` is a C string that the dispatch's kernel owns.
            false => Err(unsafe { Declined::from_raw(swap.declined) }),
        }
    }
}

#[inline]
fn compute_probe_size<T>(count: usize) -> usize {
    let size = size_of::<T>().saturating_mul(count);
    assert!(size > 0, "the probe's size is 0; `count` and the size of `T` must not be 0");
    size
}

/// A launch of a plugin's own kernel, for [`Edit::prologue`] and [`Edit::epilogue`].
#[derive(Clone, Copy, Debug)]
pub struct SideKernel<'k> {
    /// A kernel that is loaded for the queue's GPU, such as the result of
    /// [`CodeFile::kernel`](crate::CodeFile::kernel).
    pub kernel: &'k Kernel,
    /// Work-items in the grid.
    pub grid_size: [u32; 3],
    /// Work-items in a workgroup.
    pub workgroup_size: [u16; 3],
    /// LDS bytes for each workgroup, beyond the kernel's own.
    pub dynamic_lds_size: u32,
}

impl<'k> SideKernel<'k> {
    /// A launch in one dimension, with a grid size of `work_items`.
    pub fn new(kernel: &'k Kernel, work_items: u32, workgroup_size: u16) -> Self {
        let (grid_size, workgroup_size) = ([work_items, 1, 1], [workgroup_size, 1, 1]);
        Self { kernel, grid_size, workgroup_size, dynamic_lds_size: 0 }
    }
}

/// These methods have the requirements of [`Emitter::swap`]. If `values` does not match the
/// kernel's arguments in number and size, the plugin is disabled.
impl<P> Edit<'_, '_, P> {
    /// Runs a kernel to completion before this packet starts.
    #[inline]
    pub fn prologue(self, launch: SideKernel<'_>, values: impl Arguments) -> Self {
        self.add_side_kernel(launch, values.bytes().as_ref(), false)
    }

    /// Runs a kernel after this packet has ended. The application's signal and the packet's
    /// completion callbacks wait for it, and their [`Completion`] describes the last epilogue.
    #[inline]
    pub fn epilogue(self, launch: SideKernel<'_>, values: impl Arguments) -> Self {
        self.add_side_kernel(launch, values.bytes().as_ref(), true)
    }

    fn add_side_kernel(self, launch: SideKernel<'_>, values: &[&[u8]], is_epilogue: bool) -> Self {
        let values = to_raw_values(values);
        let raw_launch = RawSideKernel {
            size: size_of::<RawSideKernel>(),
            kernel: launch.kernel.as_raw(),
            values: values.as_ptr(),
            value_count: values.len(),
            grid_size: launch.grid_size,
            workgroup_size: launch.workgroup_size,
            dynamic_lds_size: launch.dynamic_lds_size,
        };
        // SAFETY: `out` is valid during the `rewrite` call, and the kernel and `values` outlive
        // `raw_launch`.
        self.apply_edit(|table, out, position| unsafe {
            (table.side_kernel)(out, position, &raw_launch, is_epilogue)
        })
    }
}
