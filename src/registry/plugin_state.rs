//! The plugin that a stage or a callback belongs to, shared by all queues.

use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use crossbeam_utils::CachePadded;

use crate::abi::{DiscardFn, Failure};
use crate::sync::atomic::{AtomicU8, Ordering};
use crate::sync::{CellGuard, Condvar, Mutex, ignore_poison, thread_cell};

const PAUSED: u8 = 1;
const REMOVED: u8 = 2;
/// The plugin has failed or finished, and none of its functions is called again.
const ENDED: u8 = 4;

thread_cell! {
    fn get_in_plugin_flag() -> bool = false;
}

/// Whether this thread has locked some plugin's state, and so must not wait for it.
pub fn is_in_plugin_call() -> bool {
    get_in_plugin_flag().get()
}

/// Identifies a running thread. A signal handler may read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PthreadId(pub usize);

impl PthreadId {
    #[inline]
    pub fn current() -> Self {
        if cfg!(aqlhook_loom) {
            return Self(std::ptr::from_ref(get_in_plugin_flag()).addr());
        }
        // SAFETY: `pthread_self` has no preconditions.
        Self(unsafe { libc::pthread_self() } as usize)
    }
}

/// One use of a plugin's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PluginCall {
    pub thread: PthreadId,
    sequence_number: u64,
}

static FINDING_LISTENER: OnceLock<fn()> = OnceLock::new();

/// Has `listener` called whenever a plugin fails or counts a finding. Later calls do nothing.
pub fn set_finding_listener(listener: fn()) {
    let _ = FINDING_LISTENER.set(listener);
}

/// Counts a finding for `--error-exitcode` that belongs to no plugin.
pub fn notify_finding_listener() {
    if let Some(listener) = FINDING_LISTENER.get() {
        listener();
    }
}

/// The plugins of all stages that a queue has had. They outlive its callbacks.
pub type PluginKeepAliveList = Arc<std::sync::Mutex<Vec<Arc<PluginState>>>>;

pub struct PluginState {
    name: CString,
    /// Its `NEEDS_` constants.
    pub needs: u64,
    /// Relaxed ordering is sufficient: a drain acquires the header of each packet published after a
    /// change.
    status: AtomicU8,
    failure: OnceLock<String>,
    /// Apart, since the worker locks it while launching threads read `status`.
    state_lock: CachePadded<Mutex<StateLock>>,
    /// Notified when the state has been unlocked, or the plugin has ended.
    state_lock_changed: Condvar,
    pub weak_self: Weak<Self>,
    /// How many of its stages have not been dropped.
    pub stage_count: AtomicUsize,
    finding_count: AtomicUsize,
}

/// Grants the state to one call at a time. The mutex is unlocked during the call, which may never
/// return.
#[derive(Default)]
struct StateLock {
    user_data: PluginUserData,
    holder: Option<PthreadId>,
    call_count: u64,
    waiter_count: usize,
}

/// Unlocks the state, even if the call unwinds.
struct StateGuard<'a> {
    plugin: &'a PluginState,
    user_data: *mut c_void,
    _in_plugin_guard: CellGuard<'static, bool>,
}

impl Drop for StateGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        let mut lock = self.plugin.state_lock.lock();
        lock.holder = None;
        if lock.waiter_count > 0 {
            self.plugin.state_lock_changed.notify_all();
        }
    }
}

/// A plugin's process-wide state. It is destroyed with the last stage or callback that might use
/// it.
#[derive(Default)]
pub struct PluginUserData {
    pointer: *mut c_void,
    destroy: DiscardFn,
    /// What the plugin may use until it is destroyed.
    _host: Option<Arc<dyn Send + Sync>>,
}

impl PluginUserData {
    /// # Safety
    /// `destroy` may be called once with `pointer`.
    pub unsafe fn new(
        pointer: *mut c_void,
        destroy: DiscardFn,
        host: Arc<dyn Send + Sync>,
    ) -> Self {
        Self { pointer, destroy, _host: Some(host) }
    }
}

// SAFETY: the plugin interface lets any thread use the state, one at a time.
unsafe impl Send for PluginUserData {}

impl PluginState {
    pub fn new(name: &str, needs: u64) -> Arc<Self> {
        Arc::new_cyclic(|weak_self| Self {
            weak_self: weak_self.clone(),
            name: aqlhook_abi::text::to_c_string(name),
            needs,
            finding_count: AtomicUsize::new(0),
            status: AtomicU8::new(0),
            failure: OnceLock::new(),
            state_lock: CachePadded::default(),
            state_lock_changed: Condvar::default(),
            stage_count: AtomicUsize::new(0),
        })
    }

    pub fn name(&self) -> &str {
        self.name.to_str().expect("it was made from a string")
    }

    pub fn c_name(&self) -> *const c_char {
        self.name.as_ptr()
    }

    pub fn record_finding(&self) {
        self.finding_count.fetch_add(1, Ordering::Relaxed);
        notify_finding_listener();
    }

    pub fn finding_count(&self) -> usize {
        self.finding_count.load(Ordering::Relaxed)
    }

    /// Nothing else of the plugin runs meanwhile; and if `create` fails, nothing ever does.
    pub fn create_state<E>(
        &self,
        create: impl FnOnce() -> Result<PluginUserData, E>,
    ) -> Result<(), E> {
        let _guard = self.lock_state();
        let state = create().inspect_err(|_| self.mark_ended())?;
        self.state_lock.lock().user_data = state;
        Ok(())
    }

    /// Waits for sole use of the state. `None` once the plugin has ended.
    #[inline]
    fn lock_state(&self) -> Option<StateGuard<'_>> {
        let mut lock = self.state_lock.lock();
        while !self.has_ended() {
            if lock.holder.is_none() {
                lock.holder = Some(PthreadId::current());
                lock.call_count += 1;
                let in_plugin_guard = CellGuard::new(get_in_plugin_flag(), true);
                return Some(StateGuard {
                    plugin: self,
                    user_data: lock.user_data.pointer,
                    _in_plugin_guard: in_plugin_guard,
                });
            }
            lock.waiter_count += 1;
            lock = ignore_poison(self.state_lock_changed.wait(lock));
            lock.waiter_count -= 1;
        }
        None
    }

    /// The call that has the state now.
    pub fn get_active_call(&self) -> Option<PluginCall> {
        let lock = self.state_lock.lock();
        lock.holder.map(|thread| PluginCall { thread, sequence_number: lock.call_count })
    }

    /// The CPU time of the thread that has the state now.
    pub fn get_caller_cpu_time(&self) -> Option<Duration> {
        let lock = self.state_lock.lock();
        let thread = lock.holder?.0 as libc::pthread_t;
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: `thread` is running, because it needs the lock that we hold to leave its call.
        let is_read = unsafe {
            libc::pthread_getcpuclockid(thread, &mut clock) == 0
                && libc::clock_gettime(clock, &mut time) == 0
        };
        is_read.then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
    }

    /// Calls one of the plugin's functions with sole use of its state, unless it has ended. True if
    /// the call succeeded.
    ///
    /// # Safety
    /// `call` returns null or a C string.
    pub unsafe fn call_with_state(&self, call: impl FnOnce(*mut c_void) -> Failure) -> bool {
        // SAFETY: `call` returns null or a C string.
        self.lock_state().is_some_and(|guard| unsafe { self.check_failure(call(guard.user_data)) })
    }

    /// Whether the plugin's rewriters get packets.
    #[inline(always)]
    pub fn is_active(&self) -> bool {
        self.status.load(Ordering::Relaxed) == 0
    }

    pub fn is_paused(&self) -> bool {
        self.status.load(Ordering::Relaxed) & PAUSED != 0
    }

    pub fn is_removed(&self) -> bool {
        self.status.load(Ordering::Relaxed) & REMOVED != 0
    }

    pub fn has_ended(&self) -> bool {
        self.status.load(Ordering::Relaxed) & ENDED != 0
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }

    pub fn set_enabled(&self, enabled: bool) {
        if enabled {
            if self.status.fetch_and(!PAUSED, Ordering::Relaxed) & PAUSED != 0 {
                tracing::debug!(plugin = self.name(), "plugin enabled");
            }
        } else if self.status.fetch_or(PAUSED, Ordering::Relaxed) & PAUSED == 0 {
            tracing::debug!(plugin = self.name(), "plugin disabled");
        }
    }

    pub fn mark_removed(&self) {
        if self.status.fetch_or(REMOVED, Ordering::Relaxed) & REMOVED == 0 {
            tracing::debug!(plugin = self.name(), "plugin removed");
        }
    }

    pub fn mark_ended(&self) {
        self.status.fetch_or(ENDED, Ordering::Relaxed);
        // Under the lock, so that a thread that has not seen the bit is waiting by now.
        if self.state_lock.lock().waiter_count > 0 {
            self.state_lock_changed.notify_all();
        }
    }

    /// Disables the plugin on every queue, permanently (rule 11).
    #[cold]
    pub fn disable_with_error(&self, cause: &str) {
        let is_first = self.failure.set(cause.into()).is_ok();
        self.mark_ended();
        if is_first {
            tracing::error!("plugin {} was disabled after an error: {cause}", self.name());
            notify_finding_listener();
        }
    }

    /// Acts on what one of the plugin's callbacks returned. True if it succeeded.
    ///
    /// # Safety
    /// `failure` is null or a C string.
    #[inline(always)]
    pub unsafe fn check_failure(&self, failure: Failure) -> bool {
        if !failure.is_null() {
            // SAFETY: `failure` is not null, so it is a C string.
            self.disable_with_error(&unsafe { CStr::from_ptr(failure) }.to_string_lossy());
        }
        failure.is_null()
    }
}

impl Drop for PluginState {
    fn drop(&mut self) {
        let state = std::mem::take(&mut self.state_lock.lock().user_data);
        if let Some(destroy) = state.destroy {
            // SAFETY: the contract of `PluginUserData::new` allows this call.
            unsafe { self.check_failure(destroy(state.pointer)) };
        }
    }
}
