//! The detours in the ICD dispatch table. Every argument and result in that table is an integer or
//! a pointer, so one generic function handles all entries, and treats the values as words.

use std::ffi::CStr;
use std::mem::{offset_of, transmute_copy};
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use aqlhook::abi::{
    self, NEEDS_OPENCL_CALLS, NEEDS_OPENCL_EVENTS, NEEDS_OPENCL_OBJECTS, OPENCL_KERNEL,
    OPENCL_MEMORY, OPENCL_PROGRAM, OPENCL_SAMPLER,
};
use aqlhook::host::opencl::Observer;
use aqlhook::host::opencl::event_queue::EventDetail;
use aqlhook::registry::is_in_plugin_call;
use aqlhook::sync::{CellGuard, thread_cell};
use opencl_sys::{
    CL_COMMAND_USER, CL_KERNEL_FUNCTION_NAME, CL_KERNEL_PROGRAM, CL_MEM_SIZE,
    CL_PROFILING_INFO_NOT_AVAILABLE,
};

use super::agent::{GetInfoFn, OpenclAgent, query_word};
use super::interface::{DISPATCH_TABLE_BYTES, Table};

const SLOT_COUNT: usize = DISPATCH_TABLE_BYTES / size_of::<usize>();

/// The previous function of each entry, so that earlier agents receive every application call.
static NEXT_FUNCTIONS: [AtomicUsize; SLOT_COUNT] = [const { AtomicUsize::new(0) }; SLOT_COUNT];
/// Whether calls reach the detour, possibly through an agent that did not restore the table.
static IS_DETOURED: [AtomicBool; SLOT_COUNT] = [const { AtomicBool::new(false) }; SLOT_COUNT];

thread_cell! {
    /// The kernel of the `clEnqueueTask` that this thread is in.
    fn current_task_kernel() -> usize = 0;
}

/// What an entry does, and where its arguments are.
#[derive(Clone, Copy, PartialEq, Eq)]
enum EntryKind {
    /// Only the call is of interest.
    CallOnly,
    /// The first argument is a command queue.
    QueueOperation,
    /// The first argument is a command queue, and an optional pointer receives the command's event.
    Enqueue,
    /// An `Enqueue` whose second argument is a kernel.
    EnqueueKernel,
    /// An `EnqueueKernel` that AMD's runtime implements by calling `clEnqueueNDRangeKernel` through
    /// the table.
    EnqueueTask,
    Create(u32),
    CreateKernels,
    CreateUserEvent,
    BuildProgram,
    LinkProgram,
    Retain(u32),
    Release(u32),
    SetArgument,
    SetPointerArgument,
    GetProfilingInfo,
}

impl EntryKind {
    /// The needs that require this detour. Calls report kernel names, so they also track kernels.
    const fn get_needs(self) -> u64 {
        match self {
            Self::CallOnly
            | Self::QueueOperation
            | Self::Enqueue
            | Self::EnqueueKernel
            | Self::EnqueueTask => NEEDS_OPENCL_CALLS,
            Self::CreateUserEvent | Self::GetProfilingInfo => {
                NEEDS_OPENCL_CALLS | NEEDS_OPENCL_EVENTS
            }
            Self::Retain(OPENCL_KERNEL) | Self::Release(OPENCL_KERNEL) => {
                NEEDS_OPENCL_CALLS | NEEDS_OPENCL_OBJECTS
            }
            Self::Create(_) | Self::CreateKernels | Self::BuildProgram | Self::LinkProgram => {
                NEEDS_OPENCL_CALLS | NEEDS_OPENCL_OBJECTS
            }
            Self::Retain(_) | Self::Release(_) | Self::SetArgument | Self::SetPointerArgument => {
                NEEDS_OPENCL_OBJECTS
            }
        }
    }
}

trait DispatchEntry {
    const NAME: &'static CStr;
    const SLOT_INDEX: usize;
    const KIND: EntryKind;
}

/// The type of an entry of the table.
trait EntrySignature {
    /// The address of the detour for `E`, which is an entry of this type.
    fn get_detour_address<E: DispatchEntry>(&self) -> usize;
    /// The size of the result, and of each argument.
    fn get_type_sizes(&self) -> &'static [usize];
}

/// # Safety
/// `T` is an integer or a pointer.
#[inline(always)]
unsafe fn to_word<T>(value: &T) -> usize {
    const { assert!(size_of::<T>() == 4 || size_of::<T>() == 8) };
    // SAFETY: `T` is an integer or a pointer of the size that each branch copies.
    unsafe {
        if size_of::<T>() == 4 {
            transmute_copy::<T, u32>(value) as usize
        } else {
            transmute_copy(value)
        }
    }
}

macro_rules! impl_entry_signatures {
    () => {};
    ($first:ident $($other:ident)*) => {
        impl_entry_signatures!(@one $first $($other)*);
        impl_entry_signatures!($($other)*);
    };
    (@one $($argument:ident)*) => {
        impl<R, $($argument),*> EntrySignature for Option<unsafe extern "C" fn($($argument),*) -> R> {
            fn get_detour_address<E: DispatchEntry>(&self) -> usize {
                // The application's callbacks run within some calls, and may throw.
                #[allow(non_snake_case)]
                unsafe extern "C-unwind" fn detour<E: DispatchEntry, R, $($argument),*>($($argument: $argument),*) -> R {
                    // SAFETY: the slot held a function of this type, and receives the application's
                    // arguments. Words are little-endian, so a narrower value is the word's first
                    // bytes.
                    unsafe {
                        let next: unsafe extern "C-unwind" fn($($argument),*) -> R =
                            transmute_copy(&NEXT_FUNCTIONS[E::SLOT_INDEX].load(Ordering::Relaxed));
                        let forward = |[$($argument),*]: [usize; _]| to_word(&next($(transmute_copy(&$argument)),*));
                        transmute_copy(&intercept_call::<E, _>([$(to_word(&$argument)),*], size_of::<R>() == 8, forward))
                    }
                }
                detour::<E, R, $($argument),*> as *const () as usize
            }

            fn get_type_sizes(&self) -> &'static [usize] {
                const { &[size_of::<R>(), $(size_of::<$argument>()),*] }
            }
        }
    };
}
impl_entry_signatures!(A B C D F G H I J K L M N O);

/// The constants of a [`DispatchEntry`], as a run-time value.
struct DispatchEntryInfo {
    name: &'static CStr,
    slot_index: usize,
    kind: EntryKind,
    detour_address: usize,
    type_sizes: &'static [usize],
}

fn list_entries() -> Vec<DispatchEntryInfo> {
    // SAFETY: every entry may be null. Only their types are used.
    let table: Table = unsafe { std::mem::zeroed() };
    macro_rules! describe_entries {
        ($($kind:expr => $($name:ident)*;)*) => {vec![$($({
            struct Entry;
            impl DispatchEntry for Entry {
                const NAME: &'static CStr = match CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()) {
                    Ok(name) => name,
                    Err(_) => unreachable!(),
                };
                const SLOT_INDEX: usize = offset_of!(Table, $name) / size_of::<usize>();
                const KIND: EntryKind = $kind;
            }
            let (detour, sizes) = (table.$name.get_detour_address::<Entry>(), table.$name.get_type_sizes());
            DispatchEntryInfo { name: Entry::NAME, slot_index: Entry::SLOT_INDEX, kind: Entry::KIND, detour_address: detour, type_sizes: sizes }
        },)*)*]};
    }
    describe_entries! {
        EntryKind::CallOnly => clCreateContext clCreateContextFromType clCreateCommandQueue
            clCreateCommandQueueWithProperties clWaitForEvents clSetUserEventStatus;
        EntryKind::QueueOperation => clFlush clFinish clEnqueueBarrier clEnqueueWaitForEvents;
        EntryKind::Enqueue => clEnqueueReadBuffer clEnqueueWriteBuffer clEnqueueCopyBuffer
            clEnqueueReadBufferRect clEnqueueWriteBufferRect clEnqueueCopyBufferRect clEnqueueFillBuffer
            clEnqueueReadImage clEnqueueWriteImage clEnqueueCopyImage clEnqueueFillImage
            clEnqueueCopyImageToBuffer clEnqueueCopyBufferToImage clEnqueueMapBuffer clEnqueueMapImage
            clEnqueueUnmapMemObject clEnqueueMigrateMemObjects clEnqueueNativeKernel clEnqueueMarker
            clEnqueueMarkerWithWaitList clEnqueueBarrierWithWaitList
            clEnqueueAcquireGLObjects clEnqueueReleaseGLObjects clEnqueueSVMFree
            clEnqueueSVMMemcpy clEnqueueSVMMemFill clEnqueueSVMMap clEnqueueSVMUnmap clEnqueueSVMMigrateMem;
        EntryKind::EnqueueKernel => clEnqueueNDRangeKernel;
        EntryKind::EnqueueTask => clEnqueueTask;
        EntryKind::Create(OPENCL_MEMORY) => clCreateBuffer clCreateSubBuffer clCreateImage clCreateImage2D
            clCreateImage3D clCreatePipe clCreateFromGLBuffer clCreateFromGLTexture
            clCreateFromGLTexture2D clCreateFromGLTexture3D clCreateFromGLRenderbuffer;
        EntryKind::Create(OPENCL_SAMPLER) => clCreateSampler clCreateSamplerWithProperties;
        EntryKind::Create(OPENCL_PROGRAM) => clCreateProgramWithSource clCreateProgramWithBinary
            clCreateProgramWithBuiltInKernels clCreateProgramWithIL;
        EntryKind::Create(OPENCL_KERNEL) => clCreateKernel clCloneKernel;
        EntryKind::CreateKernels => clCreateKernelsInProgram;
        EntryKind::CreateUserEvent => clCreateUserEvent;
        EntryKind::BuildProgram => clBuildProgram clCompileProgram;
        EntryKind::LinkProgram => clLinkProgram;
        EntryKind::Retain(OPENCL_MEMORY) => clRetainMemObject;
        EntryKind::Retain(OPENCL_SAMPLER) => clRetainSampler;
        EntryKind::Retain(OPENCL_PROGRAM) => clRetainProgram;
        EntryKind::Retain(OPENCL_KERNEL) => clRetainKernel;
        EntryKind::Release(OPENCL_MEMORY) => clReleaseMemObject;
        EntryKind::Release(OPENCL_SAMPLER) => clReleaseSampler;
        EntryKind::Release(OPENCL_PROGRAM) => clReleaseProgram;
        EntryKind::Release(OPENCL_KERNEL) => clReleaseKernel;
        EntryKind::SetArgument => clSetKernelArg;
        EntryKind::SetPointerArgument => clSetKernelArgSVMPointer;
        EntryKind::GetProfilingInfo => clGetEventProfilingInfo;
    }
}

/// For a test against OpenCL's headers: each entry's name, its offset, and the sizes of its result
/// and its arguments.
pub fn iter_detoured_entries() -> impl Iterator<Item = (&'static CStr, usize, &'static [usize])> {
    list_entries()
        .into_iter()
        .map(|entry| (entry.name, entry.slot_index * size_of::<usize>(), entry.type_sizes))
}

/// Returns a copy of `table` in which each supported entry is replaced by `change(slot_index, kind,
/// detour_address, current_address)`.
fn map_entries(table: &Table, change: impl Fn(usize, EntryKind, usize, usize) -> usize) -> Table {
    let mut copy = *table;
    for DispatchEntryInfo { slot_index, kind, detour_address: detour, .. } in list_entries() {
        // SAFETY: the slot is a function pointer, and `change` gives one of the same type.
        let word = unsafe { &mut *ptr::from_mut(&mut copy).cast::<usize>().add(slot_index) };
        *word = change(slot_index, kind, detour, *word);
    }
    copy
}

/// Returns a copy of `next` with the detours that the plugins need.
pub(super) fn install_detours(next: &Table, observer: &Observer) -> Table {
    map_entries(next, |slot_index, kind, detour, next| {
        if next == 0
            || !observer.has_need(kind.get_needs())
            || IS_DETOURED[slot_index].swap(true, Ordering::Relaxed)
        {
            return next;
        }
        NEXT_FUNCTIONS[slot_index].store(next, Ordering::Relaxed);
        detour
    })
}

/// Returns a copy of `table` without the detours, except those that a later agent has replaced.
pub(super) fn remove_detours(table: &Table) -> Table {
    map_entries(table, |slot_index, _, detour, current| {
        if current != detour {
            return current;
        }
        IS_DETOURED[slot_index].store(false, Ordering::Relaxed);
        NEXT_FUNCTIONS[slot_index].load(Ordering::Relaxed)
    })
}

/// Forwards and records one call. An entry that returns a pointer has a status output last.
///
/// # Safety
/// `words` are the application's arguments for `E`, and `forward` calls the next function with
/// them.
#[inline(always)]
unsafe fn intercept_call<E: DispatchEntry, const N: usize>(
    mut words: [usize; N],
    returns_pointer: bool,
    forward: impl FnOnce([usize; N]) -> usize,
) -> usize {
    let original_words = words;
    let word = |index: usize| original_words.get(index).copied().unwrap_or(0);
    let is_nested_in_task = E::KIND == EntryKind::EnqueueKernel
        && current_task_kernel().get() != 0
        && current_task_kernel().replace(0) == word(1);
    // A plugin's own calls are not reported, because that could recurse without bound.
    let agent = OpenclAgent::get_current().filter(|_| !is_nested_in_task && !is_in_plugin_call());
    let Some(agent @ OpenclAgent { observer, .. }) = agent else { return forward(words) };

    let subjects = match E::KIND {
        EntryKind::Retain(_)
        | EntryKind::Release(_)
        | EntryKind::SetArgument
        | EntryKind::SetPointerArgument => {
            // SAFETY: `word` returns the application's arguments for `E`.
            return unsafe { track_object_update(observer, E::KIND, word, || forward(words)) };
        }
        // SAFETY: `clGetEventProfilingInfo` requires a live event.
        EntryKind::GetProfilingInfo if unsafe { agent.is_profiling_forced(word(0)) } => {
            return CL_PROFILING_INFO_NOT_AVAILABLE as usize;
        }
        EntryKind::GetProfilingInfo => return forward(words),
        EntryKind::QueueOperation | EntryKind::Enqueue => [word(0), 0],
        EntryKind::EnqueueKernel | EntryKind::EnqueueTask => [word(0), word(1)],
        _ => [0; 2],
    };
    let _task_guard =
        (E::KIND == EntryKind::EnqueueTask).then(|| CellGuard::new(current_task_kernel(), word(1)));
    // The last argument is an optional output for a status or a count. Supply one if it is null.
    let mut local_output = 0i32;
    if (returns_pointer || E::KIND == EntryKind::CreateKernels && word(2) != 0) && words[N - 1] == 0
    {
        words[N - 1] = (&raw mut local_output).expose_provenance();
    }
    // SAFETY: called only after the call has returned, for entries whose last argument is that
    // output.
    let read_last_output = || unsafe { *ptr::with_exposed_provenance::<i32>(words[N - 1]) };

    let event_address = match E::KIND {
        EntryKind::Enqueue | EntryKind::EnqueueKernel | EntryKind::EnqueueTask => {
            word(N - 1 - usize::from(returns_pointer))
        }
        _ => 0,
    };
    // Read before the call, which may turn the event callbacks off.
    let is_profiled = event_address != 0 && agent.is_forcing_profiling();

    let call = || {
        let result = forward(words);
        let status = if returns_pointer { read_last_output() } else { result as i32 };
        match E::KIND {
            // SAFETY: the call has succeeded, so its queue is live and it has stored the event.
            _ if event_address != 0 && status == 0 => unsafe {
                let is_forced = is_profiled && agent.is_profiling_disabled(word(0));
                let event = *ptr::with_exposed_provenance(event_address);
                agent.forced_profiling.set_forced(event, is_forced.then_some(word(0)));
            },
            EntryKind::Create(kind) if result != 0 => record_created_object(agent, kind, result),
            EntryKind::CreateKernels if status == 0 && word(2) != 0 => {
                // SAFETY: the runtime has written `read_last_output()` kernel handles to argument
                // 2.
                let kernels = unsafe {
                    std::slice::from_raw_parts(word(2) as *const usize, read_last_output() as usize)
                };
                for &kernel in kernels {
                    record_created_object(agent, OPENCL_KERNEL, kernel);
                }
            }
            EntryKind::CreateUserEvent if result != 0 && agent.is_reporting_events() => {
                observer.on_event_created(result, CL_COMMAND_USER);
            }
            EntryKind::BuildProgram => observer.on_object_changed(
                word(0),
                abi::EVENT_OPENCL_PROGRAM_BUILT,
                status,
                EventDetail::default,
            ),
            EntryKind::LinkProgram if result != 0 => {
                record_created_object(agent, OPENCL_PROGRAM, result);
                observer.on_object_changed(
                    result,
                    abi::EVENT_OPENCL_PROGRAM_BUILT,
                    status,
                    EventDetail::default,
                );
            }
            _ => {}
        }
        (result, status)
    };
    observer.trace_call(E::NAME, subjects, call).0
}

/// Tracks the entries that are too frequent and too short to report as calls.
///
/// # Safety
/// As for [`intercept_call`].
unsafe fn track_object_update(
    observer: &Observer,
    kind: EntryKind,
    word: impl Fn(usize) -> usize,
    forward: impl FnOnce() -> usize,
) -> usize {
    if let EntryKind::Release(_) = kind {
        observer.on_object_released(word(0));
    }
    let status = forward();
    let report_argument = |bytes: usize, value: Option<&[u8]>| {
        let (bytes, argument, value) = (bytes as u64, word(1) as u32, value.map(Vec::from));
        let detail =
            || EventDetail { bytes, argument_index: argument, value, ..EventDetail::default() };
        observer.on_object_changed(word(0), abi::EVENT_OPENCL_ARGUMENT_SET, 0, detail);
    };
    match kind {
        _ if status != 0 => {}
        EntryKind::Retain(_) => observer.on_object_retained(word(0)),
        EntryKind::SetArgument => {
            // SAFETY: the call succeeded, so argument 3 points to as many bytes as argument 2
            // specifies.
            let value = || unsafe { std::slice::from_raw_parts(word(3) as *const u8, word(2)) };
            report_argument(word(2), (word(3) != 0).then(value));
        }
        EntryKind::SetPointerArgument => {
            report_argument(size_of::<usize>(), Some(&word(2).to_ne_bytes()))
        }
        _ => {}
    }
    status
}

fn record_created_object(agent: &OpenclAgent, kind: u32, handle: usize) {
    let OpenclAgent { observer, runtime_functions, .. } = agent;
    // Without the release detour, the object's record would never be removed.
    if !observer.has_need(EntryKind::Release(kind).get_needs()) {
        return;
    }
    // SAFETY: the runtime has just created the object, so the application has not released it.
    let query = |get_info, name| unsafe { query_word(get_info, handle, name) }.unwrap_or(0);
    observer.on_object_created(kind, handle, || match kind {
        OPENCL_MEMORY => EventDetail {
            bytes: query(runtime_functions.get_memory_info, CL_MEM_SIZE) as u64,
            ..EventDetail::default()
        },
        OPENCL_KERNEL => EventDetail {
            program: observer
                .get_object_id(query(runtime_functions.get_kernel_info, CL_KERNEL_PROGRAM)),
            name: [
                query_bytes(runtime_functions.get_kernel_info, handle, CL_KERNEL_FUNCTION_NAME),
                vec![0],
            ]
            .concat(),
            ..EventDetail::default()
        },
        _ => EventDetail::default(),
    });
}

/// Queries a variable-size parameter of a new object. Returns no bytes if the query fails.
fn query_bytes(get_info: GetInfoFn, handle: usize, name: u32) -> Vec<u8> {
    let (Some(get_info), mut size) = (get_info, 0) else { return Vec::new() };
    // SAFETY: the application cannot have released the object, and the buffer has the size given.
    unsafe {
        get_info(handle as _, name, 0, ptr::null_mut(), &mut size);
        let mut bytes = vec![0; size];
        let status = get_info(handle as _, name, size, bytes.as_mut_ptr().cast(), ptr::null_mut());
        if status == 0 { bytes } else { Vec::new() }
    }
}
