//! A plugin's access to ROCr's API tables.

use std::ffi::c_void;
use std::mem::transmute_copy;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::abi::{Failure, RawHsaTables};
use crate::hsa::Function;
use crate::panic_guard::{catch_panic, convert_panic_to_failure};
use crate::text::borrow_c_string;
use crate::{Host, Result};

/// Every entry of ROCr's core and AMD extension tables, by its constant in [`hsa`](crate::hsa).
///
/// A returned function is valid until `hsa_shut_down`, so store this handle rather than the
/// function. The result is `None` for an entry that this runtime lacks, and for every entry while
/// the runtime is shut down.
#[derive(Clone)]
pub struct HsaTables {
    host: Host,
    raw: &'static RawHsaTables,
}

impl Host {
    /// The runtime's API tables.
    ///
    /// # Errors
    /// On the simulator (`aqlhook::sim`), which has none.
    pub fn hsa_tables(&self) -> Result<HsaTables> {
        // SAFETY: `self` retains the host, and the tables that it returns are static.
        let raw = unsafe { (self.table().hsa_tables)(self.raw()).as_ref() };
        let raw = raw.ok_or("the simulator has no HSA tables")?;
        Ok(HsaTables { host: self.clone(), raw })
    }
}

impl HsaTables {
    /// The entry's function from before aqlhook was loaded. Use it for the plugin's own calls,
    /// because it bypasses detours and the tools that are listed later.
    ///
    /// The function also bypasses aqlhook, so use [`next`](Self::next) for the application's queues
    /// and to load kernels.
    pub fn real<F: Copy>(&self, entry: Function<F>) -> Option<F> {
        // SAFETY: `self.host` retains the host, and the name is a C string.
        let real = unsafe { (self.raw.real)(self.host.raw(), entry.name.as_ptr()) };
        let state = entry.thunks.get_state();
        if !real.is_null() && state.has_hooks() {
            state.real.store(real.cast_mut(), Ordering::Relaxed);
            return Some(entry.thunks.real);
        }
        // SAFETY: the entry of that name is an `F`.
        unsafe { cast_function(real) }
    }

    /// The function that this plugin's detour of `entry` replaced. Without a detour, the entry's
    /// function including aqlhook's hook.
    pub fn next<F: Copy>(&self, entry: Function<F>) -> Option<F> {
        // SAFETY: `self.host` retains the host, and the entry of that name is an `F`.
        let next = unsafe { cast_function((self.raw.next)(self.host.raw(), entry.name.as_ptr())) }?;
        Some(if entry.thunks.get_state().has_hooks() { entry.thunks.next } else { next })
    }

    /// Redirects the application's calls of an entry to the detour's function, for the rest of the
    /// process and through each later `hsa_init`.
    ///
    /// A panic in the function disables the plugin. The call is then forwarded, unless the function
    /// had done that, and later calls bypass the function.
    ///
    /// # Errors
    /// If this runtime lacks the entry.
    ///
    /// # Safety
    /// The function upholds the entry's contract, on any thread.
    pub unsafe fn detour<F: Copy>(&self, detour: &'static Detour<F>) -> Result {
        let Function { name, thunks, .. } = detour.entry;
        let state = thunks.get_state();
        // SAFETY: the thunk has the entry's signature, and forwards through the static
        // `state.next`.
        let failure = unsafe {
            let (enter, next) = (transmute_copy(&thunks.enter), state.next.as_ptr().cast());
            (self.raw.detour)(self.host.raw(), name.as_ptr(), enter, next)
        };
        if !failure.is_null() {
            // SAFETY: a failure is a static C string.
            let cause = unsafe { borrow_c_string(failure) };
            return Err(format!("cannot detour {}: {cause}", name.to_string_lossy()).into());
        }
        if detour.tables.set(self.clone()).is_ok() {
            let tables = self.clone();
            let on_panic = move |payload| tables.disable_plugin(convert_panic_to_failure(payload));
            // SAFETY: `F` is a function pointer type.
            state.append_hook(unsafe { transmute_copy(&detour.function) }, Box::new(on_panic));
        }
        Ok(())
    }

    fn disable_plugin(&self, failure: Failure) {
        // SAFETY: `self.host` retains the host, and `panic_guard` created `failure` as a C string.
        unsafe { (self.raw.fail)(self.host.raw(), failure) };
    }
}

/// A function that replaces an entry of the API tables. Store it in a `static`.
///
/// ```
/// use std::ffi::c_void;
/// use aqlhook::Detour;
/// use aqlhook::hsa::{Status, hsa_amd_memory_pool_free};
///
/// static FREE: Detour<hsa_amd_memory_pool_free> = Detour::new(hsa_amd_memory_pool_free, free);
///
/// unsafe extern "C-unwind" fn free(memory: *mut c_void) -> Status {
///     eprintln!("freeing {memory:?}");
///     unsafe { FREE.next()(memory) }
/// }
///
/// fn start(host: &aqlhook::Host) -> aqlhook::Result {
///     unsafe { host.hsa_tables()?.detour(&FREE) }
/// }
/// ```
pub struct Detour<F> {
    entry: Function<F>,
    function: F,
    tables: OnceLock<HsaTables>,
    has_panicked: AtomicBool,
}

impl<F: Copy> Detour<F> {
    /// Creates a detour, which takes effect with [`HsaTables::detour`].
    pub const fn new(entry: Function<F>, function: F) -> Self {
        Self { entry, function, tables: OnceLock::new(), has_panicked: AtomicBool::new(false) }
    }

    /// Runs `work` and catches its panic, for a detour that must continue afterwards. The panic
    /// disables the plugin, and later calls return `None` without running `work`.
    pub fn guard<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        if self.has_panicked.load(Ordering::Relaxed) {
            return None;
        }
        let mut result = None;
        let failure = catch_panic(|| result = Some(work()));
        if let Some(tables) = self.tables.get().filter(|_| !failure.is_null()) {
            self.has_panicked.store(true, Ordering::Relaxed);
            tables.disable_plugin(failure);
        }
        result
    }

    /// The function to forward to.
    ///
    /// # Panics
    /// Before [`HsaTables::detour`] has installed this detour.
    #[inline]
    pub fn next(&self) -> F {
        let is_installed = !self.entry.thunks.get_state().next.load(Ordering::Relaxed).is_null();
        assert!(is_installed, "`Detour::next` was called before `HsaTables::detour`");
        self.entry.thunks.next
    }
}

/// # Safety
/// `function` is null or an `F`, which is a function pointer type.
#[inline]
unsafe fn cast_function<F: Copy>(function: *const c_void) -> Option<F> {
    // SAFETY: `function` is not null here, so it is an `F`.
    (!function.is_null()).then(|| unsafe { transmute_copy(&function) })
}
