//! Process-wide state: the backend and the plugins. Plugins outlive `hsa_shut_down`, because a
//! program may initialize ROCr again, and [`shutdown`] finishes them when the process ends.

pub mod shutdown;

use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};

use aqlhook::aql::HsaQueue;
use aqlhook::host::control::{self, PluginEntry};
use aqlhook::host::{
    Configuration, Definition, Error, PluginSet, Spec, launcher_status, parse_flag,
};
use aqlhook::queue::ShadowQueue;
use aqlhook::registry::notify_finding_listener;
use aqlhook::sync::Mutex;

use crate::api::detours;
use crate::backend::RocrBackend;
use shutdown::ShutdownCoordinator;

/// Never freed. A forked child that initializes ROCr stores a new context here.
static PROCESS_CONTEXT: AtomicPtr<ProcessContext> = AtomicPtr::new(std::ptr::null_mut());

/// Queries on the current `RocrSession`, which is built on this module and may be reopened.
#[derive(Clone, Copy)]
pub(crate) struct SessionQueries {
    pub is_open: fn() -> bool,
    /// Returns no queues while no session is open.
    pub list_shadow_queues: fn() -> Vec<Arc<ShadowQueue>>,
    /// Whether clr, the runtime of HIP and OpenCL, created the given shadow queue.
    pub is_clr_queue: fn(*const HsaQueue) -> bool,
}

pub(crate) struct ProcessContext {
    pub backend: Arc<RocrBackend>,
    pub plugins: PluginSet,
    /// The `NEEDS_` constants of all plugins; `None` if there are no plugins.
    pub needs: Option<u64>,
    pending_plugins: Mutex<Vec<(String, Result<Configuration, String>)>>,
    session: SessionQueries,
    shutdown: ShutdownCoordinator,
    /// 0 in a forked child.
    process_id: AtomicU32,
}

/// A plugin that cannot start is reported and skipped; the application runs in any case.
fn report_if_error<T>(result: Result<T, Error>) -> Result<T, String> {
    result.map_err(|error| {
        tracing::error!("AQLHOOK_PLUGINS: {error}");
        notify_finding_listener();
        error.to_string()
    })
}

impl ProcessContext {
    /// On the first call in a process, resolves the plugins that `AQLHOOK_PLUGINS` names.
    pub fn get_or_init(builtin_plugins: &[Definition], session: SessionQueries) -> &'static Self {
        static INIT_LOCK: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let _init_guard = INIT_LOCK.lock();
        Self::get_for_current_process().unwrap_or_else(|| {
            let list = std::env::var_os("AQLHOOK_PLUGINS").unwrap_or_default();
            let specs =
                report_if_error(Spec::parse_list(&list.to_string_lossy())).unwrap_or_default();
            let configure = |spec: &Spec| {
                let plugin = report_if_error(Configuration::resolve(spec, builtin_plugins));
                let name = plugin
                    .as_ref()
                    .map_or(&*spec.plugin, |configuration| configuration.definition().name());
                (name.to_owned(), plugin)
            };
            let plugins: Vec<_> = specs.iter().map(configure).collect();
            let needs = plugins.iter().flat_map(|(_, plugin)| plugin).map(Configuration::needs);
            let backend = Arc::new(RocrBackend::new(session.is_clr_queue));
            let process = Box::leak(Box::new(Self {
                plugins: PluginSet::new(backend.clone()),
                backend,
                needs: needs.reduce(|combined, needs| combined | needs),
                pending_plugins: Mutex::new(plugins),
                session,
                shutdown: ShutdownCoordinator::default(),
                process_id: std::process::id().into(),
            }));
            PROCESS_CONTEXT.store(process, Ordering::Release);
            process
        })
    }

    /// For hooks, which are installed only after `get_or_init`.
    pub fn get() -> &'static Self {
        Self::try_get().expect("OnLoad has configured the process")
    }

    fn try_get() -> Option<&'static Self> {
        // SAFETY: the pointer is null or a leaked `ProcessContext`, which is only accessed by
        // shared reference.
        unsafe { PROCESS_CONTEXT.load(Ordering::Acquire).as_ref() }
    }

    /// Returns `None` in a child process, including a child of `vfork`. Async-signal-safe.
    pub fn get_for_current_process() -> Option<&'static Self> {
        Self::try_get()
            .filter(|process| process.process_id.load(Ordering::Relaxed) == std::process::id())
    }

    /// Must be called in a forked child.
    pub fn mark_inherited(&self) {
        self.process_id.store(0, Ordering::Relaxed);
    }

    /// Whether this is a forked child's copy of its parent's context. Makes no system call.
    pub fn is_inherited(&self) -> bool {
        self.process_id.load(Ordering::Relaxed) == 0
    }

    /// See [`ShutdownCoordinator::is_current_thread_exiting`].
    pub fn is_current_thread_exiting(&self) -> bool {
        self.shutdown.is_current_thread_exiting()
    }

    pub fn has_need(&self, need: u64) -> bool {
        self.needs.is_some_and(|needs| needs & need != 0)
    }

    /// Starts the plugins on the first call.
    pub fn start_plugins(&'static self) {
        let configurations = std::mem::take(&mut *self.pending_plugins.lock());
        if configurations.is_empty() {
            return launcher_status::send_started_status(std::iter::empty());
        }
        let outputs = std::env::var("AQLHOOK_OUTPUTS").unwrap_or_default();
        let is_enabled = !read_environment_flag("AQLHOOK_PAUSED");
        let thread_result =
            self.backend.workers.start().and_then(|()| self.shutdown.start_threads(self));
        let start = |configuration: Configuration| {
            let plugin = configuration.definition().name().into();
            let to_thread_error =
                |cause| Error::Start { plugin, cause: format!("no thread: {cause}") };
            report_if_error(thread_result.as_ref().map_err(to_thread_error))?;
            let run_start = configuration.get_run_start(&outputs);
            let plugin = report_if_error(detours::roll_back_on_error(|| {
                self.plugins.start_plugin(configuration, run_start)
            }));
            if let Ok(plugin) = &plugin {
                plugin.plugin_state.set_enabled(is_enabled);
            }
            plugin
        };
        let create_entry = |(name, plugin): (_, Result<_, _>)| PluginEntry {
            name,
            plugin: plugin.and_then(start),
        };
        let entries: Vec<PluginEntry> = configurations.into_iter().map(create_entry).collect();
        launcher_status::send_started_status(
            entries.iter().filter(|entry| entry.plugin.is_err()).map(|entry| &*entry.name),
        );
        if let Err(error) = control::start_server(entries) {
            tracing::warn!(
                "`aqlhook ctl` cannot reach this process, whose control socket needs a thread and a writable TMPDIR: {error}"
            );
        }
        self.shutdown.register_exit_handlers(!read_environment_flag("AQLHOOK_ONLY_AT_EXIT"));
    }
}

pub(crate) fn read_environment_flag(name: &str) -> bool {
    let value = std::env::var_os(name).unwrap_or_default().to_string_lossy().trim().to_lowercase();
    !value.is_empty()
        && parse_flag(&value).unwrap_or_else(|| {
            tracing::error!("{name} is {value:?}; expected 1 or 0, using 0");
            false
        })
}
