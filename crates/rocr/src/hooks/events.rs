//! Translates ROCr's callbacks into plugin events: memory faults, GPU resets and scratch memory.

use std::ffi::c_void;
use std::ptr;

use aqlhook::abi;
use aqlhook::host::OwnedEvent;

use crate::api::entries::REGISTER_SYSTEM_EVENT_HANDLER;
use crate::api::tables::{ApiTables, TableEntry, TableOffset};
use crate::api::types::{
    EVENT_TYPE_HW_EXCEPTION, EVENT_TYPE_MEMORY_FAULT, HwExceptionEvent, MemoryFaultEvent,
    ScratchEvent, Status,
};
use crate::process::ProcessContext;
use crate::session::RocrSession;

/// Must be called in each `OnLoad`, if there are plugins.
pub(crate) fn register_system_event_handler() {
    // SAFETY: the callback does not use its data.
    let _ = unsafe { REGISTER_SYSTEM_EVENT_HANDLER.next()(Some(on_system_event), ptr::null_mut()) };
}

unsafe extern "C-unwind" fn on_system_event(event: *const c_void, _: *mut c_void) -> Status {
    let process = ProcessContext::get();
    // SAFETY: ROCr passes an `hsa_amd_event_t`.
    if let Some(plugin_event) = unsafe { translate_system_event(process, event) } {
        process.plugins.broadcast_event(plugin_event);
    }
    // Any of these events may end the process.
    process.plugins.flush_callbacks();
    // Report the event as unhandled, so that ROCr applies its default action.
    Status::ERROR
}

/// `None` for a type of event that plugins do not receive.
///
/// # Safety
/// `event` points at an `hsa_amd_event_t`.
unsafe fn translate_system_event(
    process: &ProcessContext,
    event: *const c_void,
) -> Option<OwnedEvent> {
    // SAFETY: the event starts with its type, and ROCr has initialized the fields of that type.
    let (kind, agent, address, code) = unsafe {
        match *event.cast::<u32>() {
            EVENT_TYPE_MEMORY_FAULT => {
                let fault = &*event.cast::<MemoryFaultEvent>();
                (abi::EVENT_MEMORY_FAULT, fault.agent, fault.address, fault.fault_reason_mask)
            }
            EVENT_TYPE_HW_EXCEPTION => {
                let reset = &*event.cast::<HwExceptionEvent>();
                (abi::EVENT_GPU_RESET, reset.agent, 0, reset.reset_cause)
            }
            _ => return None,
        }
    };
    let mut plugin_event = OwnedEvent::for_agent(kind, process.backend.find_agent(agent)?);
    (plugin_event.raw.address, plugin_event.raw.code) = (address, code);
    Some(plugin_event)
}

type ScratchHandlerFn = unsafe extern "C-unwind" fn(*mut ScratchEvent) -> Status;

const fn create_scratch_entry(index: usize) -> TableEntry<ScratchHandlerFn> {
    TableEntry::new(TableOffset::Tools(16 + 8 * index))
}

/// The start and the end of an allocation, of a free and of a reclaim.
static SCRATCH_ENTRIES: [TableEntry<ScratchHandlerFn>; 6] = [
    create_scratch_entry(0),
    create_scratch_entry(1),
    create_scratch_entry(2),
    create_scratch_entry(3),
    create_scratch_entry(4),
    create_scratch_entry(5),
];

/// Hooks the scratch events in front of other tools, because ROCr passes the hardware queue and
/// those tools know only the shadow queue. Must be called once, after all tools have been loaded.
pub(crate) fn install_scratch_hooks(tables: &ApiTables) {
    let hooks: [ScratchHandlerFn; 6] = [
        on_scratch_event::<0>,
        on_scratch_event::<1>,
        on_scratch_event::<2>,
        on_scratch_event::<3>,
        on_scratch_event::<4>,
        on_scratch_event::<5>,
    ];
    for (entry, listener) in SCRATCH_ENTRIES.iter().zip(hooks) {
        entry.save_original(tables);
        entry.install_hook(tables, listener);
    }
}

unsafe extern "C-unwind" fn on_scratch_event<const INDEX: usize>(
    event: *mut ScratchEvent,
) -> Status {
    // SAFETY: `event` is writable, and has the fields that are read for its kind. It is modified in
    // place, because its size depends on the release.
    unsafe {
        let backing_handle = (*event).queue;
        if let Some(shadow) = RocrSession::get_current()
            .and_then(|session| session.find_shadow_by_backing_queue(backing_handle))
        {
            let mut plugin_event =
                OwnedEvent::for_queue(abi::EVENT_SCRATCH_ALLOC_START + INDEX as u32, &shadow);
            plugin_event.raw.code = (*event).flags;
            plugin_event.raw.packet_id = if INDEX <= 1 { (*event).dispatch_id } else { 0 };
            plugin_event.raw.bytes = if INDEX == 1 { (*event).bytes } else { 0 };
            ProcessContext::get().plugins.broadcast_event(plugin_event);
            (*event).queue = shadow.handle;
        }
        let status =
            SCRATCH_ENTRIES[INDEX].try_next().map_or(Status::SUCCESS, |listener| listener(event));
        (*event).queue = backing_handle;
        status
    }
}
