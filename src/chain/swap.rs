//! An emitter's swaps, prologues and epilogues.

use std::sync::Arc;
use std::{ptr, slice};

use aqlhook_abi::KernelRef;
use aqlhook_abi::text::escape_unprintable;

use super::deferred_copy::DeferredCopy;
use super::edit_error::{EditError, EditResult};
use super::emitter::Emitter;
use super::replacement::PacketList;
use crate::abi::{NEEDS_KERNELS, RawBytes, RawSideKernel, RawSwap};
use crate::aql::{FenceScope, KernelDispatch, Packet, QueueType};
use crate::completion::PacketBuffer;
use crate::registry::{Kernel, UNNAMED_REASON};
use crate::swap::LaunchRequest;

/// The prologues and epilogues of the current input.
#[derive(Default)]
pub(super) struct SideKernelPackets {
    prologues: Vec<Packet>,
    epilogues: Vec<Packet>,
}

impl SideKernelPackets {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.prologues.is_empty() && self.epilogues.is_empty()
    }

    /// Puts them around `packets`. Each waits for the one before it, and sees its writes.
    #[inline(never)]
    pub fn insert_around(&mut self, packets: &mut PacketList) {
        packets.insert_from_slice_copy(0, &self.prologues);
        packets.extend(&self.epilogues);
        self.prologues.clear();
        self.epilogues.clear();
        for (index, packet) in packets.iter_mut().enumerate() {
            let header = packet.header();
            let ordered = header.with_barrier(header.barrier() || index > 0);
            *packet = with_system_fences(packet.with_header(ordered));
        }
    }
}

/// The host has written what the packet reads, and will read what it writes.
fn with_system_fences(packet: Packet) -> Packet {
    let header = packet.header().with_acquire(FenceScope::System).with_release(FenceScope::System);
    packet.with_header(header)
}

/// # Safety
/// `start` is `count` values that are valid for `'a`. It may be null if there are none.
#[inline]
unsafe fn iter_raw_values<'a>(
    start: *const RawBytes,
    count: usize,
) -> impl Iterator<Item = &'a [u8]> + Clone {
    // SAFETY: `start` points to `count` values, and `index` is below `count`.
    (0..count).map(move |index| match unsafe { start.add(index).read() } {
        RawBytes { size: 0, .. } => &[][..],
        // SAFETY: each value points to `size` bytes that are valid for `'a`.
        RawBytes { bytes, size } => unsafe { slice::from_raw_parts(bytes.cast(), size) },
    })
}

impl Emitter<'_> {
    fn check_launch_needs(&self) -> EditResult {
        self.check_needs_completion()?;
        match self.plugin().needs & NEEDS_KERNELS {
            0 => Err(EditError::KernelsNotDeclared),
            _ => Ok(()),
        }
    }

    /// A swap that is declined leaves no trace in the batch.
    ///
    /// # Safety
    /// The pointers in `swap` are as [`RawSwap`] says.
    pub unsafe fn swap_kernel(&mut self, plugin_index: usize, swap: &mut RawSwap) -> EditResult {
        let mut kernargs = std::mem::take(&mut self.staging().kernargs);
        // SAFETY: the caller guarantees that the pointers in `swap` are valid.
        let outcome = unsafe { self.swap_kernel_with_buffer(plugin_index, swap, &mut kernargs) };
        self.staging().kernargs = kernargs;
        outcome
    }

    /// # Safety
    /// As for [`Self::swap_kernel`].
    unsafe fn swap_kernel_with_buffer(
        &mut self,
        plugin_index: usize,
        swap: &mut RawSwap,
        kernargs: &mut Vec<u8>,
    ) -> EditResult {
        self.check_launch_needs()?;
        let input_index = self.resolve_input_index(plugin_index)?;
        let (note, launch) =
            (&self.input.notes[input_index], self.input.packets[input_index].launch());
        let launch = launch.ok_or(EditError::NotADispatch { index: plugin_index })?;
        // SAFETY: `swap.clone` is null or valid, and the batch keeps its kernels valid.
        let (original, clone) =
            unsafe { (Kernel::from_raw(note.kernel), Kernel::from_raw(swap.clone)) };
        let clone = clone.ok_or(EditError::MissingKernel { role: "a clone" })?;
        (swap.probe, swap.declined) = (ptr::null_mut(), ptr::null());
        let Some(original) = original else {
            swap.declined = UNNAMED_REASON.as_ptr();
            return Ok(());
        };

        let plan = original.get_swap_plan(clone);
        let source_size = plan.map_or(0, |plan| plan.source_size());
        kernargs.resize(source_size.min(note.kernarg_size as usize), 0);
        if !self.read_kernargs(plugin_index, kernargs)? {
            kernargs.clear();
        }
        // SAFETY: `swap.values` points to `value_count` values; and the stage, which outlives this
        // call, keeps the queue's description.
        let (values, queue) =
            unsafe { (iter_raw_values(swap.values, swap.value_count), &*self.queue()) };
        // SAFETY: a queue lives while it is drained.
        let is_cooperative = unsafe { (*queue.handle).queue_type } == QueueType::COOPERATIVE;
        let request = LaunchRequest { launch, kernargs, queue, is_cooperative };
        let has_probe = swap.probe_size > 0;
        let sizes = values.clone().map(<[u8]>::len).chain(has_probe.then_some(size_of::<u64>()));
        let checked = plan.and_then(|plan| match clone.is_unloaded() {
            true => Err(&plan.unloaded_error),
            false => plan.check_request(&request, sizes).map(|()| plan),
        });
        let plan = match checked {
            Ok(plan) => plan,
            Err(decline_reason) => {
                decline_reason.warn_once(self.plugin().name(), original);
                swap.declined = decline_reason.message().as_ptr();
                return Ok(());
            }
        };

        // One buffer for the arguments and the probe, so that a swap visits the pool once.
        self.begin_edit(plugin_index, 5)?;
        let own_probe_size = if swap.probe_is_shared { 0 } else { swap.probe_size };
        let buffer = self.add_buffer(plan.buffer_size().saturating_add(own_probe_size))?;
        if has_probe && swap.probe_is_shared {
            swap.probe = self.add_shared_probe(original, swap.probe_size)?;
        } else if has_probe {
            swap.probe = buffer.wrapping_byte_add(plan.buffer_size());
        }
        let probe = (swap.probe as u64).to_le_bytes();
        // SAFETY: the buffer is at least that large, and only this thread uses it until the packet
        // is forwarded.
        let buffer = unsafe { slice::from_raw_parts_mut(buffer.cast(), plan.buffer_size()) };
        let swapped =
            plan.build_launch(&request, values.chain(has_probe.then_some(&probe[..])), buffer);

        let annotator = &mut self.context.annotator;
        let (_, backend) = annotator.kernels.as_ref().expect("the dispatch has a kernel");
        let writes_first = || backend.writes_kernargs_before_publishing(queue.handle);
        let notes = &self.input.notes[..=input_index];
        if !kernargs.is_empty() && !annotator.kernarg_order.are_arguments_final(notes, writes_first)
        {
            let copy = DeferredCopy {
                // SAFETY: the batch keeps its kernels.
                _original: unsafe { KernelRef::retain(original.as_raw()) },
                plan,
                backend: Arc::clone(backend),
                buffer: buffer.as_mut_ptr(),
                source_address: launch.kernarg_address(),
            };
            copy.schedule(self, &launch);
        }
        self.replace([Ok(with_system_fences(swapped.into()))].into_iter())
    }

    fn add_shared_probe(
        &mut self,
        kernel: &Kernel,
        size: usize,
    ) -> EditResult<*mut std::ffi::c_void> {
        let pool = self.context.annotator.buffers.as_ref();
        let memory = kernel.get_shared_probe(self.plugin(), size, || pool?.allocate_unpooled(size));
        let memory = memory.ok_or(EditError::OutOfMemory { size })?;
        Ok(self.attach_buffer(PacketBuffer::from_shared(memory, size)))
    }

    /// Adds a prologue or an epilogue to the current input.
    ///
    /// # Safety
    /// The pointers in `side_kernel` are as [`RawSideKernel`] says.
    pub unsafe fn add_side_kernel(
        &mut self,
        side_kernel: &RawSideKernel,
        is_epilogue: bool,
    ) -> EditResult {
        self.check_launch_needs()?;
        // SAFETY: the kernel and the values of `side_kernel` are valid, and the stage keeps the
        // queue's description.
        let (kernel, values, queue) = unsafe {
            (
                Kernel::from_raw(side_kernel.kernel),
                iter_raw_values(side_kernel.values, side_kernel.value_count),
                &*self.queue(),
            )
        };
        let kernel =
            kernel.ok_or(EditError::MissingKernel { role: "a prologue or an epilogue" })?;
        let refuse = |reason: &str| {
            EditError::LaunchRefused(format!("{}: {reason}", escape_unprintable(kernel.names()[0])))
        };
        if kernel.is_unloaded() || kernel.agent() != queue.agent().handle {
            return Err(refuse("the kernel is not loaded for the queue's GPU"));
        }
        let grid_size = side_kernel.grid_size.map(|size| size.max(1));
        let workgroup_size = side_kernel.workgroup_size.map(|size| size.max(1));
        let is_used = |&axis: &usize| grid_size[axis] > 1 || workgroup_size[axis] > 1;
        let dispatch = KernelDispatch {
            setup: (0..3).rfind(is_used).unwrap_or(0) as u16 + 1,
            grid_size,
            workgroup_size,
            group_segment_size: side_kernel.dynamic_lds_size,
            ..KernelDispatch::new(0)
        };
        let launch = Packet::from(dispatch).launch().expect("it is a dispatch");
        let request = LaunchRequest { launch, kernargs: &[], queue, is_cooperative: false };
        let plan = kernel
            .get_standalone_plan()
            .and_then(|plan| {
                plan.check_request(&request, values.clone().map(<[u8]>::len)).map(|()| plan)
            })
            .map_err(|decline_reason| refuse(&decline_reason.message().to_string_lossy()))?;

        let buffer = self.add_buffer(plan.buffer_size())?;
        // SAFETY: the buffer is that large, and only this thread uses it until the packet is
        // forwarded.
        let buffer = unsafe { slice::from_raw_parts_mut(buffer.cast(), plan.buffer_size()) };
        let packet = plan.build_launch(&request, values, buffer).into();
        if !self.staging().is_replaced {
            self.replace([Ok(*self.current_packet())].into_iter())?;
        }
        let side_kernels = &mut self.staging().side_kernels;
        if is_epilogue { &mut side_kernels.epilogues } else { &mut side_kernels.prologues }
            .push(packet);
        Ok(())
    }
}
