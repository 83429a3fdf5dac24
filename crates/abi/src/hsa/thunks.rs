//! The wrapper functions that catch the panics of a plugin's detours.
//!
//! The API table gets an entry's `enter` thunk, and a detour forwards through the `next` thunk,
//! which records the result. After a panic, `enter` therefore knows whether the call has been made.
//! Each plugin library has its own copy of the statics here.
//!
//! Only the SDK uses this module. It is in this crate because each [`Function`](super::Function)
//! constant contains thunks that are monomorphized for its entry.

use std::any::Any;
use std::cell::Cell;
use std::ffi::c_void;
use std::mem::{DropGuard, transmute_copy};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

#[cfg(target_arch = "x86_64")]
use super::unwind::catch_own_panic;
use super::{Status, TableOffset};

#[cfg(not(target_arch = "x86_64"))]
fn catch_own_panic(closure: impl FnMut()) -> Result<(), Box<dyn Any + Send>> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(closure))
}

/// An upper bound on the number of entries in either table.
const ENTRIES_PER_TABLE: usize = 256;

static ENTRY_STATES: [EntryState; 2 * ENTRIES_PER_TABLE] = [const { EntryState::new() }; _];

thread_local! {
    /// The [`DetourFrame`] of the detour that is running, with the index of its entry. `None` while
    /// that detour forwards. It has no destructor, so it is usable at any time.
    static CURRENT_FRAME: Cell<Option<(usize, *const c_void)>> = const { Cell::new(None) };
}

pub(super) const fn get_entry_index(table_offset: TableOffset) -> usize {
    let (table, offset) = match table_offset {
        TableOffset::Core(offset) => (0, offset),
        TableOffset::Amd(offset) => (1, offset),
        TableOffset::Tools(_) => panic!("an entry of the tools table cannot be detoured"),
    };
    assert!(offset / size_of::<usize>() < ENTRIES_PER_TABLE);
    table * ENTRIES_PER_TABLE + offset / size_of::<usize>()
}

#[doc(hidden)]
pub struct EntryState {
    /// The function that `enter` replaced in the API table. The host sets it.
    pub next: AtomicPtr<c_void>,
    /// The entry's function from before aqlhook was loaded.
    pub real: AtomicPtr<c_void>,
    first_hook: OnceLock<&'static DetourHook>,
}

impl EntryState {
    const fn new() -> Self {
        let (next, real) = (AtomicPtr::new(ptr::null_mut()), AtomicPtr::new(ptr::null_mut()));
        Self { next, real, first_hook: OnceLock::new() }
    }

    pub fn has_hooks(&self) -> bool {
        self.first_hook.get().is_some()
    }

    /// `function` has the entry's signature. It runs after the hooks that were added earlier.
    pub fn append_hook(&self, function: *const c_void, on_panic: PanicHandler) {
        let (has_panicked, next_hook) = Default::default();
        let hook = DetourHook {
            function: function.expose_provenance(),
            on_panic,
            has_panicked,
            next_hook,
        };
        let (hook, mut link) = (&*Box::leak(Box::new(hook)), &self.first_hook);
        while link.set(hook).is_err() {
            link = &link.wait().next_hook;
        }
    }
}

type PanicHandler = Box<dyn Fn(Box<dyn Any + Send>) + Send + Sync>;

struct DetourHook {
    function: usize,
    on_panic: PanicHandler,
    has_panicked: AtomicBool,
    next_hook: OnceLock<&'static DetourHook>,
}

/// One call of a detour.
struct DetourFrame<A, R> {
    hook: &'static DetourHook,
    arguments: A,
    /// The value to return if the detour panics. `None` until the call has been forwarded.
    result: Cell<Option<R>>,
}

/// The thunks of one entry, each with its signature `F`.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct Thunks<F> {
    index: usize,
    pub enter: F,
    pub next: F,
    pub real: F,
}

impl<F> Thunks<F> {
    pub fn get_state(&self) -> &'static EntryState {
        &ENTRY_STATES[self.index]
    }
}

/// The return type of an entry.
pub(super) trait ReturnValue: Copy {
    /// The result of a forwarded call that a panic has unwound.
    const AFTER_PANIC: Self;
}

macro_rules! impl_return_value {
    ($($type:ty = $value:expr),*) => {
        $(impl ReturnValue for $type {
            const AFTER_PANIC: Self = $value;
        })*
    };
}
impl_return_value!(Status = Status::ERROR, () = (), i64 = 0, u32 = 0, u64 = 0);

/// The function pointer type of an entry.
pub(super) trait HsaSignature: Copy {
    type Arguments: Copy + PartialEq;
    type Output: ReturnValue;

    /// # Safety
    /// `arguments` meet the function's contract.
    unsafe fn call(self, arguments: Self::Arguments) -> Self::Output;
}

pub(super) trait HasThunks<const INDEX: usize>: HsaSignature {
    const THUNKS: Thunks<Self>;
}

macro_rules! impl_hsa_signature {
    ($($type:ident)*) => {
        #[allow(non_snake_case)]
        const _: () = {
            type Pointer<R, $($type),*> = unsafe extern "C-unwind" fn($($type),*) -> R;

            impl<R: ReturnValue, $($type: Copy + PartialEq),*> HsaSignature for Pointer<R, $($type),*> {
                type Arguments = ($($type,)*);
                type Output = R;

                #[inline]
                unsafe fn call(self, ($($type,)*): Self::Arguments) -> R {
                    // SAFETY: the arguments meet the function's contract.
                    unsafe { self($($type),*) }
                }
            }

            unsafe extern "C-unwind" fn thunk<
                const INDEX: usize,
                const KIND: u8,
                R: ReturnValue,
                $($type: Copy + PartialEq),*
            >($($type: $type),*) -> R {
                // SAFETY: `THUNKS` instantiates this with the signature of entry `INDEX`, and the
                // arguments are those of a call of that entry.
                unsafe { run_thunk::<Pointer<R, $($type),*>>(INDEX, KIND, ($($type,)*)) }
            }

            impl<const INDEX: usize, R: ReturnValue, $($type: Copy + PartialEq),*> HasThunks<INDEX>
                for Pointer<R, $($type),*>
            {
                const THUNKS: Thunks<Self> = Thunks {
                    index: INDEX,
                    enter: thunk::<INDEX, THUNK_ENTER, R, $($type),*>,
                    next: thunk::<INDEX, THUNK_NEXT, R, $($type),*>,
                    real: thunk::<INDEX, THUNK_REAL, R, $($type),*>,
                };
            }
        };
        impl_hsa_signature!(@shorter $($type)*);
    };
    (@shorter) => {};
    (@shorter $first:ident $($rest:ident)*) => { impl_hsa_signature!($($rest)*); };
}
impl_hsa_signature!(A B C D E F G H I J K L);

const THUNK_ENTER: u8 = 0;
const THUNK_NEXT: u8 = 1;
const THUNK_REAL: u8 = 2;

/// # Safety
/// `F` is the signature of entry `index`, and `arguments` meet its contract.
#[inline]
unsafe fn run_thunk<F: HsaSignature>(index: usize, kind: u8, arguments: F::Arguments) -> F::Output {
    let (entry, outer) = (&ENTRY_STATES[index], CURRENT_FRAME.take());
    let _restore = DropGuard::new(outer, |outer| CURRENT_FRAME.set(outer));
    let frame = outer.filter(|&(outer_index, _)| outer_index == index).map(|(_, frame)| {
        // SAFETY: a current frame is on this thread's stack, and its entry determines its type.
        unsafe { &*frame.cast::<DetourFrame<F::Arguments, F::Output>>() }
    });
    // A call of `real` counts as forwarding only if it has the detour's arguments.
    let forwarding_frame = frame
        .filter(|frame| kind == THUNK_NEXT || (kind == THUNK_REAL && frame.arguments == arguments));
    if let Some(frame) = forwarding_frame {
        frame.result.set(Some(F::Output::AFTER_PANIC));
    }
    // SAFETY: the hooks, `next` and `real` of this entry all have the signature `F`.
    let result = unsafe {
        match kind {
            THUNK_ENTER => run_hooks::<F>(index, entry.first_hook.get().copied(), arguments),
            THUNK_NEXT => {
                let later_hook = frame.and_then(|frame| frame.hook.next_hook.get().copied());
                run_hooks::<F>(index, later_hook, arguments)
            }
            _ => transmute_copy::<_, F>(&entry.real.load(Ordering::Relaxed)).call(arguments),
        }
    };
    if let Some(frame) = forwarding_frame {
        frame.result.set(Some(result));
    }
    result
}

/// Runs the first hook from `hook` on that has never panicked, or else the entry's `next`.
///
/// # Safety
/// As for [`run_thunk`].
unsafe fn run_hooks<F: HsaSignature>(
    index: usize,
    hook: Option<&'static DetourHook>,
    arguments: F::Arguments,
) -> F::Output {
    let hooks = std::iter::successors(hook, |hook| hook.next_hook.get().copied());
    for hook in hooks.filter(|hook| !hook.has_panicked.load(Ordering::Relaxed)) {
        let frame = DetourFrame { hook, arguments, result: Cell::new(None) };
        CURRENT_FRAME.set(Some((index, ptr::from_ref(&frame).cast())));
        let hook_result = catch_own_panic(|| {
            // SAFETY: the hook has the signature `F`, and gets the caller's arguments.
            let result = unsafe { transmute_copy::<_, F>(&hook.function).call(arguments) };
            frame.result.set(Some(result));
        });
        CURRENT_FRAME.set(None);
        if let Err(payload) = hook_result {
            hook.has_panicked.store(true, Ordering::Relaxed);
            (hook.on_panic)(payload);
        }
        if let Some(result) = frame.result.get() {
            return result;
        }
    }
    // SAFETY: the host set `next` to a function of this entry before any thunk could run.
    unsafe {
        transmute_copy::<_, F>(&ENTRY_STATES[index].next.load(Ordering::Relaxed)).call(arguments)
    }
}
