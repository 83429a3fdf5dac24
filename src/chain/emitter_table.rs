//! The C entries of an [`Emitter`]. Each has the contract that [`EmitterTable`] gives it.

use std::ffi::c_void;

use super::edit_error::{EditError, EditResult};
use super::emitter::Emitter;
use super::emitter_handle::EmitterHandle;
use crate::abi::{
    CompletionFn, DiscardFn, EmitterTable, GateFn, MarkerFn, RawEmitter, RawSideKernel, RawSwap,
};
use crate::aql::Packet;
use crate::completion::{CallbackData, CompletionFunction};

pub(super) static EMITTER_TABLE: EmitterTable = EmitterTable {
    size: size_of::<EmitterTable>(),
    insert_before,
    insert_after,
    replace,
    marker: add_marker,
    flush,
    on_complete: add_completion,
    gate: add_gate,
    buffer: add_buffer,
    swap: swap_kernel,
    side_kernel: add_side_kernel,
    read_kernargs,
};

/// Runs `action` on the bound emitter, and disables the plugin if that returns an error.
///
/// # Safety
/// `raw_emitter` came from [`EmitterHandle::bind_emitter`], and its rewriter has not been dropped.
#[inline(always)]
unsafe fn with_emitter<T>(
    raw_emitter: *mut RawEmitter,
    action: impl FnOnce(&mut Emitter<'_>) -> EditResult<T>,
) -> Option<T> {
    // SAFETY: `raw_emitter` is a live handle, and a bound emitter is valid and used only by this
    // thread until `rewrite` returns.
    let emitter = unsafe { &mut *EmitterHandle::from_raw(raw_emitter).get_bound_emitter()? };
    if emitter.plugin().has_ended() {
        return None;
    }
    action(emitter).map_err(|error| error.disable_plugin(emitter.plugin())).ok()
}

/// Like [`with_emitter`], to make `count` additions to the packet at `index`.
///
/// # Safety
/// As for [`with_emitter`].
#[inline(always)]
unsafe fn edit_packet(
    raw_emitter: *mut RawEmitter,
    index: usize,
    count: usize,
    apply: impl FnOnce(&mut Emitter<'_>) -> EditResult,
) -> bool {
    // SAFETY: `raw_emitter` came from `bind_emitter`, and its rewriter has not been dropped.
    unsafe {
        with_emitter(raw_emitter, |emitter| {
            emitter.begin_edit(index, count).and_then(|()| apply(emitter))
        })
    }
    .is_some()
}

/// # Safety
/// `packet` is null or points at 64 bytes.
#[inline(always)]
unsafe fn read_packet(packet: *const Packet) -> EditResult<Packet> {
    // SAFETY: `packet` is not null, so it points to 64 bytes.
    (!packet.is_null())
        .then(|| unsafe { packet.read_unaligned() })
        .ok_or(EditError::NullPointer { parameter: "packet" })
}

unsafe extern "C-unwind" fn insert_before(
    raw_emitter: *mut RawEmitter,
    index: usize,
    packet: *const Packet,
) -> bool {
    // SAFETY: the plugin passes its emitter, and pointers that are valid as `EmitterTable`
    // requires.
    unsafe {
        edit_packet(raw_emitter, index, 1, |emitter| emitter.insert_before(read_packet(packet)?))
    }
}

unsafe extern "C-unwind" fn insert_after(
    raw_emitter: *mut RawEmitter,
    index: usize,
    packet: *const Packet,
) -> bool {
    // SAFETY: the plugin passes its emitter, and pointers that are valid as `EmitterTable`
    // requires.
    unsafe {
        edit_packet(raw_emitter, index, 1, |emitter| emitter.insert_after(read_packet(packet)?))
    }
}

unsafe extern "C-unwind" fn replace(
    raw_emitter: *mut RawEmitter,
    index: usize,
    packets: *const Packet,
    count: usize,
) -> bool {
    // SAFETY: the plugin passes its emitter, and pointers that are valid as `EmitterTable`
    // requires.
    unsafe {
        edit_packet(raw_emitter, index, count, |emitter| {
            emitter.replace((0..count).map(|offset| read_packet(packets.wrapping_add(offset))))
        })
    }
}

unsafe extern "C-unwind" fn add_marker(
    raw_emitter: *mut RawEmitter,
    index: usize,
    call: MarkerFn,
    discard: DiscardFn,
    data: *const c_void,
    size: usize,
) -> bool {
    // SAFETY: the plugin passes its emitter, and pointers that are valid as `EmitterTable`
    // requires.
    unsafe {
        edit_packet(raw_emitter, index, 1, |emitter| {
            emitter.add_marker(call, CallbackData { discard, data, size })
        })
    }
}

unsafe extern "C-unwind" fn flush(raw_emitter: *mut RawEmitter, count: usize) -> bool {
    // SAFETY: the plugin passes its emitter, and pointers that are valid as `EmitterTable`
    // requires.
    unsafe {
        with_emitter(raw_emitter, |emitter| {
            EmitterHandle::from_raw(raw_emitter).run_unbound(|| emitter.flush(count))
        })
    }
    .is_some()
}

unsafe extern "C-unwind" fn add_completion(
    raw_emitter: *mut RawEmitter,
    index: usize,
    call: CompletionFn,
    discard: DiscardFn,
    data: *const c_void,
    size: usize,
    before_resume: bool,
) -> bool {
    // SAFETY: the plugin passes its emitter, and pointers that are valid as `EmitterTable`
    // requires.
    unsafe {
        edit_packet(raw_emitter, index, 1, |emitter| {
            let call = if before_resume {
                CompletionFunction::BeforeResume(call)
            } else {
                CompletionFunction::OnComplete(call)
            };
            emitter.add_completion(call, CallbackData { discard, data, size })
        })
    }
}

unsafe extern "C-unwind" fn add_gate(
    raw_emitter: *mut RawEmitter,
    index: usize,
    call: GateFn,
    discard: DiscardFn,
    data: *const c_void,
    size: usize,
) -> bool {
    // SAFETY: the plugin passes its emitter, and pointers that are valid as `EmitterTable`
    // requires.
    unsafe {
        edit_packet(raw_emitter, index, 1, |emitter| {
            emitter.add_completion(
                CompletionFunction::Gate(call),
                CallbackData { discard, data, size },
            )
        })
    }
}

unsafe extern "C-unwind" fn add_buffer(
    raw_emitter: *mut RawEmitter,
    index: usize,
    size: usize,
) -> *mut c_void {
    // SAFETY: the plugin passes its emitter, and pointers that are valid as `EmitterTable`
    // requires.
    unsafe {
        with_emitter(raw_emitter, |emitter| {
            emitter.begin_edit(index, 1).and_then(|()| emitter.add_buffer(size))
        })
    }
    .unwrap_or_default()
}

unsafe extern "C-unwind" fn swap_kernel(
    raw_emitter: *mut RawEmitter,
    index: usize,
    swap: *mut RawSwap,
) -> bool {
    // SAFETY: the plugin passes its emitter, and pointers that are valid as `EmitterTable`
    // requires.
    unsafe {
        with_emitter(raw_emitter, |emitter| {
            emitter.swap_kernel(
                index,
                swap.as_mut().ok_or(EditError::NullPointer { parameter: "swap" })?,
            )
        })
    }
    .is_some()
}

unsafe extern "C-unwind" fn add_side_kernel(
    raw_emitter: *mut RawEmitter,
    index: usize,
    launch: *const RawSideKernel,
    is_epilogue: bool,
) -> bool {
    // SAFETY: the plugin passes its emitter, and pointers that are valid as `EmitterTable`
    // requires.
    unsafe {
        edit_packet(raw_emitter, index, 2, |emitter| {
            emitter.add_side_kernel(
                launch.as_ref().ok_or(EditError::NullPointer { parameter: "launch" })?,
                is_epilogue,
            )
        })
    }
}

unsafe extern "C-unwind" fn read_kernargs(
    raw_emitter: *mut RawEmitter,
    index: usize,
    destination: *mut c_void,
    size: usize,
) -> bool {
    // SAFETY: `raw_emitter` is the rewriter's emitter, and `destination` has room for `size` bytes.
    unsafe {
        let bytes = if size == 0 {
            &mut []
        } else {
            std::slice::from_raw_parts_mut(destination.cast(), size)
        };
        with_emitter(raw_emitter, |emitter| emitter.read_kernargs(index, bytes)).unwrap_or(false)
    }
}
